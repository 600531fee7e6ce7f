//! Reads usage in the background, so that a slow metrics API does not delay the reaction to an OOM kill or to an edited
//! VPA.

use std::{collections::BTreeSet, sync::Arc};

use tokio::time::Instant;

use super::RECHECK_INTERVAL;
use crate::{
    actors::{ActorContext, background::Background},
    cluster::Cluster,
    config::Settings,
    model::{Key, PodUsage},
    usage::{self, Reading},
};

#[derive(Default)]
pub struct Sampler {
    all: Background<Reading>,
    /// A read between two full passes, for VPAs that have no sample yet.
    early: Background<Vec<PodUsage>>,
    last_early: Option<Instant>,
}

impl Sampler {
    pub async fn until_one_finishes(&self) {
        tokio::select! {
            () = self.all.until_finished() => {}
            () = self.early.until_finished() => {}
        }
    }

    pub async fn read_all(&mut self, context: &ActorContext, settings: &Arc<Settings>) {
        let (client, cluster, settings) =
            (context.client.clone(), context.store.snapshot(), settings.clone());
        self.all.start(async move { usage::read(&client, &cluster, &settings, None).await }).await;
    }

    /// Samples only the VPAs that are `waiting` for their first sample, so that the samples of all other VPAs stay
    /// evenly spaced.
    pub async fn read_early(
        &mut self,
        context: &ActorContext,
        cluster: Cluster,
        settings: &Arc<Settings>,
        waiting: BTreeSet<Key>,
    ) {
        if waiting.is_empty() || self.last_early.is_some_and(|last| last.elapsed() < RECHECK_INTERVAL) {
            return;
        }
        self.last_early = Some(Instant::now());
        let namespaces: BTreeSet<_> = waiting.iter().map(|vpa| vpa.namespace.clone()).collect();
        let namespaces = namespaces.into_iter().take(MAX_EARLY_NAMESPACES).collect();
        let (client, settings) = (context.client.clone(), settings.clone());
        let read = async move {
            let mut samples = usage::read(&client, &cluster, &settings, Some(&namespaces)).await.samples;
            samples.retain(|sample| {
                let pod = cluster.pod(&sample.pod);
                pod.is_some_and(|pod| cluster.vpas_claiming(pod).any(|vpa| waiting.contains(&vpa.key)))
            });
            samples
        };
        self.early.start(read).await;
    }

    pub async fn collect_all(&mut self) -> Option<Reading> {
        self.all.collect().await
    }

    pub async fn collect_early(&mut self) -> Vec<PodUsage> {
        self.early.collect().await.unwrap_or_default()
    }
}

/// The most namespaces that one early read covers. The others wait for a later early read or the next full pass.
const MAX_EARLY_NAMESPACES: usize = 16;
