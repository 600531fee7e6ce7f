//! Reads current memory usage before a memory limit is lowered. The read runs in the background, so a slow metrics API
//! delays only the pods that need the answer.

use std::collections::BTreeSet;

use crate::{
    actors::{ActorContext, background::Background},
    config::Settings,
    model::{Name, PodUsage},
    usage,
};

#[derive(Default)]
pub struct Measurements {
    call: Background<Measurement>,
    /// The answer that came too late for the pass that asked.
    late: Option<Measurement>,
}

struct Measurement {
    namespaces: BTreeSet<Name>,
    samples: Vec<PodUsage>,
}

impl Measurements {
    pub async fn until_answered(&self) {
        self.call.until_finished().await;
    }

    /// Call this at the start of a pass. Returns whether a read from an earlier pass has finished.
    pub async fn collect(&mut self) -> bool {
        self.late = self.call.collect().await;
        self.late.is_some()
    }

    /// Returns `None` if the metrics API is slow to answer. The read then continues in the background.
    pub async fn read(
        &mut self,
        context: &ActorContext,
        settings: &Settings,
        namespaces: BTreeSet<Name>,
    ) -> Option<Vec<PodUsage>> {
        if let Some(late) = self.late.take().filter(|late| late.namespaces.is_superset(&namespaces)) {
            return Some(late.samples);
        }
        let (client, cluster, settings) =
            (context.client.clone(), context.store.snapshot(), settings.clone());
        let read = async move {
            let only = Some(&namespaces).filter(|namespaces| namespaces.len() <= MAX_NAMESPACED_READS);
            let samples = usage::read(&client, &cluster, &settings, only).await.samples;
            Measurement { namespaces, samples }
        };
        self.call.start(read).await;
        Some(self.call.collect().await?.samples)
    }
}

/// With more namespaces than this, one cluster-wide call is cheaper than a call for each namespace.
const MAX_NAMESPACED_READS: usize = 8;
