//! Reads the present usage when a memory limit is waiting to be lowered. Only the pods in question wait for it.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::timeout;

use crate::{
    actors::{Context, background::Background},
    cluster::Cluster,
    config::Settings,
    model::{Name, PodUsage},
    plan::resize::{Hold, Verdict},
    usage,
};

#[derive(Default)]
pub struct Measurements(pub(super) Background<Measurement>);

pub(super) struct Measurement {
    namespaces: BTreeSet<Name>,
    samples: Vec<PodUsage>,
}

impl Measurements {
    /// `None` if no verdict waits for usage, or if the metrics API has yet to answer.
    pub async fn needed_by<'a>(
        &mut self,
        context: &Context,
        cluster: &Cluster,
        settings: &Settings,
        verdicts: impl IntoIterator<Item = &'a Verdict>,
    ) -> Option<Vec<PodUsage>> {
        let unmeasured = verdicts.into_iter().filter(|it| matches!(it.decision, Err(Hold::Unmeasured(_))));
        let namespaces: BTreeSet<_> = unmeasured.map(|it| it.pod.key.namespace.clone()).collect();
        let earlier = self.0.collect().await;
        namespaces.first()?;
        if let Some(earlier) = earlier.filter(|it| it.namespaces.is_superset(&namespaces)) {
            return Some(earlier.samples);
        }
        let (client, cluster, settings) = (context.client.clone(), cluster.clone(), settings.clone());
        let read = async move {
            let only = Some(&namespaces).filter(|it| it.len() <= FEW_NAMESPACES);
            let samples = usage::read(&client, &cluster, &settings, only).await.samples;
            Measurement { namespaces, samples }
        };
        self.0.start(read).await;
        Some(self.0.collect().await?.samples)
    }

    /// The answer to a call that is still under way, if that comes in time.
    pub async fn late_answer(&mut self, longest: Duration) -> Option<Vec<PodUsage>> {
        self.0.has_call().then_some(())?;
        timeout(longest, self.0.until_finished()).await.ok()?;
        Some(self.0.collect().await?.samples)
    }
}

/// For more, one call about all is cheaper.
const FEW_NAMESPACES: usize = 8;
