//! Facts that the planner needs and the cache does not hold. Finding them out takes API calls, so the planner asks for
//! a fact only when a decision depends on it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    PodEffect, StrayPod,
    resize::{PodVerdict, SkipReason},
    scale_down::DrainedPod,
};
use crate::{
    cluster::Cluster,
    config::Settings,
    model::{Key, Name, PodUsage, ResizeSupport},
};

/// The default is the best case, in which the planner asks for no checks.
pub struct Facts {
    /// How far the API server supports resizing pods in place.
    pub resizing: ResizeSupport,
    pub webhook: WebhookProbe,
    /// Bytes, by pod and container. `None` if the metrics API has not been asked.
    pub memory_in_use: Option<BTreeMap<(Key, Name), i64>>,
    /// Whether the watches were just confirmed to work. A watch that hangs looks like a quiet cluster.
    pub are_watches_checked: bool,
}

#[derive(Clone, PartialEq)]
pub enum WebhookProbe {
    NotMade,
    Passed,
    /// Holds the reason why the API server cannot call the webhook.
    Failed(Name),
}

/// The facts that the caller must find out before a step may act.
#[derive(Default, PartialEq)]
pub struct MissingFacts {
    /// The namespaces whose memory usage must be read before a memory limit is lowered.
    pub usage: BTreeSet<Name>,
    pub watches: bool,
    pub webhook: bool,
}

impl Default for Facts {
    fn default() -> Self {
        Self {
            resizing: ResizeSupport::Full,
            webhook: WebhookProbe::Passed,
            memory_in_use: Some(BTreeMap::new()),
            are_watches_checked: true,
        }
    }
}

impl Facts {
    /// The facts that an actor starts each pass with.
    pub fn unchecked() -> Self {
        Self {
            webhook: WebhookProbe::NotMade,
            memory_in_use: None,
            are_watches_checked: false,
            ..Self::default()
        }
    }

    /// Sets `memory_in_use` from the samples that are not stale.
    pub fn measure(&mut self, samples: &[PodUsage], now: Timestamp) {
        let recent = samples.iter().filter(|sample| !sample.is_stale(now));
        let containers = recent.flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)));
        let used = containers.filter_map(|(pod, container)| {
            Some(((pod.pod.clone(), container.name.clone()), container.usage.memory?))
        });
        self.memory_in_use = Some(used.collect());
    }
}

impl MissingFacts {
    pub(super) const WATCHES: Self = Self { usage: BTreeSet::new(), watches: true, webhook: false };

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn before_changing_pods(
        facts: &Facts,
        settings: &Settings,
        cluster: &Cluster,
        verdicts: &[PodVerdict],
        drained: &[DrainedPod],
        surge_effects: &[PodEffect],
    ) -> Self {
        let unmeasured =
            verdicts.iter().filter(|verdict| matches!(verdict.decision, Err(SkipReason::Unmeasured(_))));
        let unmeasured = unmeasured.filter(|_| facts.memory_in_use.is_none());
        let ends_a_surge = surge_effects.iter().any(|effect| {
            matches!(effect, PodEffect::EndSurge(..) | PodEffect::UndoSurge(_, StrayPod::Evict, _))
        });
        let changes_pods =
            ends_a_surge || !drained.is_empty() || verdicts.iter().any(|it| it.decision.is_ok());
        // Without the webhook, a replacement gets its written size. So the webhook must work before a pod is evicted,
        // and also before a node is ordered for a replacement.
        let will_be_replaced = |verdict: &PodVerdict| {
            verdict.decision.as_ref().map_or_else(SkipReason::needs_a_node, |action| action.patch().is_none())
        };
        let needs_webhook = || {
            verdicts.iter().any(will_be_replaced)
                || drained.iter().any(|drained| cluster.vpa_for(&drained.pod).is_some())
        };
        Self {
            usage: unmeasured.map(|verdict| verdict.pod.key.namespace.clone()).collect(),
            watches: changes_pods && !facts.are_watches_checked && !settings.dry_run,
            webhook: facts.webhook == WebhookProbe::NotMade && needs_webhook(),
        }
    }
}
