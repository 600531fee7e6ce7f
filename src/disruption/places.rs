//! Finds each replacement a node, and keeps that room from the next.

use std::sync::Arc;

use super::Hold;
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    fit::{Guest, Layout, Search, Unmodelled},
    model::{Pod, PodSpec},
};

pub struct Places<'a> {
    cluster: &'a Cluster,
    settings: &'a NodeSettings,
    /// Most passes evict nothing, and need none.
    layout: Option<Layout<'a>>,
}

impl<'a> Places<'a> {
    pub fn new(cluster: &'a Cluster, settings: &'a NodeSettings) -> Self {
        Self { cluster, settings, layout: None }
    }

    pub fn reserve(&mut self, pod: &Arc<Pod>, replacement: Arc<PodSpec>) -> Result<(), Hold> {
        let layout = self.layout.get_or_insert_with(|| Layout::whole(self.cluster));
        let guest = Guest::like(self.cluster, pod, replacement);
        let own = pod.node.as_ref().and_then(|name| layout.find(name));
        let lifted = own.map(|own| (own, layout.lift(own, pod)));

        let judge = layout.judge(&guest);
        let obstacles = own.map(|own| judge.obstacles(own)).unwrap_or_default();
        // Rules that `fit` cannot judge are known to be met only where the pod already runs.
        let unmodelled = Unmodelled::of(&pod.spec.placement, self.settings);
        let elsewhere = || unmodelled.is_none().then(|| judge.first_fit(&mut Search::default())).flatten();
        let Some(place) = own.filter(|_| obstacles.is_empty()).or_else(elsewhere) else {
            lifted.into_iter().for_each(|(own, resident)| layout.place(own, &resident));
            return Err(Hold::NoPlace { node: pod.node.clone().unwrap_or_default(), obstacles, unmodelled });
        };
        layout.place(place, &guest);
        // The pod holds its own room until it has gone, so that is not promised to another.
        lifted
            .into_iter()
            .filter(|(own, _)| *own != place)
            .for_each(|(own, resident)| layout.place(own, &resident));
        Ok(())
    }
}
