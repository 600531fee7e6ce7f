//! Turns the kubelets' signals into limit evidence: peaks that no sample saw, and throttling.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{Histories, classic::scale, finding::Finding, limit_evidence::Entry, tuning::tuned};
use crate::{
    api::{Throttling, Vpa},
    cluster::{Cluster, Observation, Originals},
    config::Settings,
    model::{Container, Field, Key, Name, PerResource, Pod, Resource},
};

/// When a container's signals were read. This is kept only for containers whose limits can fall.
#[derive(Clone, Copy, Default)]
pub(super) struct SignalsSeen {
    /// The first and the last time that there was a peak, for memory, or a count of throttled periods, for CPU.
    pub times: PerResource<Option<(Timestamp, Timestamp)>>,
    /// When a Ready pod last showed a peak that page cache does not explain.
    peak_without_cache: Option<Timestamp>,
}

impl Histories {
    /// Returns the VPAs that should be published soon, because a container of theirs is starved of CPU.
    pub fn observe_signals(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        observations: &[Observation],
        now: Timestamp,
    ) -> BTreeSet<Key> {
        let mut urgent = BTreeSet::new();
        for observation @ Observation { container: name, at, .. } in observations {
            let Some(pod) = cluster.pod(&observation.pod) else { continue };
            let written_spec = Originals::of(cluster, pod).restore(&pod.spec);
            let Some((written, applied)) = written_spec.container(name).zip(pod.applied().container(name))
            else {
                continue;
            };
            for vpa in cluster.vpas_claiming(pod).filter(|vpa| settings.namespaces.covers(&vpa.key.namespace))
            {
                let limits_can_fall = |resource| {
                    written_spec.is_guaranteed_by_containers() || settings.lowers_limits(vpa, resource)
                };
                let evidence = &mut self.entry(&vpa.key, now).limit_evidence;
                let tuned = tuned(&settings.recommender, vpa, name);
                let entry = evidence.entry(name);
                if Resource::ALL.into_iter().any(limits_can_fall) {
                    entry.signals_seen.get_or_insert_default().note(observation, pod);
                }
                if let Some((limit, percent)) = observation.throttling {
                    let least = if limits_can_fall(Resource::Cpu) {
                        Throttling::NOTABLE_PERCENT
                    } else {
                        Throttling::HEAVY_PERCENT
                    };
                    let throttling =
                        Throttling { at: *at, percent, limit, least_limit: limit, least_request: None };
                    if observation.is_starved {
                        entry.note_throttling(relieved(throttling, vpa, written));
                        urgent.insert(vpa.key.clone());
                    } else if percent >= least {
                        entry.note_throttling(throttling);
                    }
                }
                let Some((peak, limit)) = observation.peak.zip(applied.limit(Resource::Memory)) else {
                    continue;
                };
                if !observation.has_large_cache {
                    evidence.note_usage(cluster, &tuned, pod, name, *at, peak);
                } else if entry
                    .signals_seen
                    .as_ref()
                    .is_some_and(|seen| !seen.knows_a_peak_without_cache(*at, tuned.retention_seconds()))
                {
                    // The need is unknown, but is at most this peak. So the peak keeps a limit up, and never raises one.
                    let most = written.limit(Resource::Memory).unwrap_or(limit).min(limit);
                    entry.note_peak_of(*at, scale(peak, 1.0 + tuned.limit_margin()).min(most));
                }
            }
        }
        urgent
    }
}

impl SignalsSeen {
    fn note(&mut self, observation: &Observation, pod: &Pod) {
        let is_reported =
            PerResource { cpu: observation.reports_throttling, memory: observation.peak.is_some() };
        for resource in Resource::ALL.into_iter().filter(|resource| is_reported[*resource]) {
            self.times[resource] =
                Some((self.times[resource].map_or(observation.at, |(first, _)| first), observation.at));
        }
        if pod.ready && is_reported.memory && !observation.has_large_cache {
            self.peak_without_cache = Some(observation.at);
        }
    }

    fn knows_a_peak_without_cache(&self, now: Timestamp, retention_seconds: i64) -> bool {
        self.peak_without_cache.is_some_and(|at| now.duration_since(at).as_secs() < retention_seconds)
    }
}

impl Entry {
    pub fn note_throttling(&mut self, throttling: Throttling) {
        let rank = |it: &Throttling| (it.least_limit, it.at);
        if self.evidence.throttling.as_deref().is_none_or(|known| rank(known) < rank(&throttling)) {
            self.evidence.throttling = Some(throttling.into());
        }
    }
}

/// A starved container's need cannot be measured, so its limit is raised in steps, to at most three times at once.
fn relieved(throttling: Throttling, vpa: &Vpa, written: &Container) -> Throttling {
    let Throttling { limit, percent, .. } = throttling;
    let written_limit = written.limit(Resource::Cpu).unwrap_or(limit);
    let most = match vpa.policy(&written.name).max(Resource::Cpu) {
        _ if limit < written_limit => written_limit,
        Some(_) => i64::MAX,
        None => written_limit.saturating_mul(MOST_GROWTH).max(limit),
    };
    let least_limit = scale(limit, 1.0 + f64::from(percent) / 50.0).min(most);
    let share = written
        .amount(Field::Request, Resource::Cpu)
        .map_or(1.0, |request| request as f64 / written_limit as f64);
    Throttling { least_limit, least_request: Some(scale(least_limit, share)), ..throttling }
}

/// The working set includes active page cache, with which a container that rereads files fills any limit. So that cache
/// counts only up to the written request.
pub(super) fn without_excess_cache(
    cluster: &Cluster,
    pod: &Pod,
    container: &Name,
    at: Timestamp,
    working_set: i64,
) -> i64 {
    let signals =
        cluster.signals_of(pod, container).filter(|signals| at.duration_since(signals.at) < MAX_CACHE_AGE);
    let Some(cache) = signals.and_then(|signals| signals.active_cache()) else { return working_set };
    let written = Originals::of(cluster, pod).restore(&pod.spec);
    let request = written.container(container).and_then(|it| it.amount(Field::Request, Resource::Memory));
    working_set.saturating_sub(cache).max(working_set.min(request.unwrap_or(0)))
}

/// `Err` if no node of the pods has been asked yet. One node that answers is enough, since the replicas are alike.
pub(super) fn finding(
    cluster: &Cluster,
    settings: &Settings,
    vpa: &Vpa,
    live: &[&Pod],
) -> Result<Option<Finding>, NotAsked> {
    let has_a_limit =
        |pod: &&&Pod| pod.spec.running().any(|it| it.has_a_limit() && !vpa.policy(&it.name).is_off());
    let (mut failed, mut is_any_unasked) = (None, false);
    for (pod, node) in live.iter().filter(has_a_limit).filter_map(|pod| Some((pod, pod.node.as_ref()?))) {
        match (cluster.signals_failure(settings, pod), cluster.node_signals(node)) {
            (Some(failure), _) => {
                failed = failed.filter(|(first, _)| *first < node).or(Some((node, failure)))
            }
            (None, Some(_)) => return Ok(None),
            (None, None) => is_any_unasked = true,
        }
    }
    match failed {
        None if is_any_unasked => Err(NotAsked),
        failed => {
            Ok(failed.map(|(node, failure)| Finding::SignalsUnavailable(node.clone(), failure.clone())))
        }
    }
}

pub(super) struct NotAsked;

/// Without a `maxAllowed`, throttling raises a limit to at most this many times the written one.
const MOST_GROWTH: i64 = 8;
/// Longer than a round of reads of all nodes takes at the default interval.
const MAX_CACHE_AGE: SignedDuration = SignedDuration::from_mins(30);
