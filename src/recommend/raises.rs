//! Records the sizes that someone has raised in a template, so that older history does not shrink them again.

use jiff::Timestamp;

use super::{VpaHistory, limit_evidence::Entry};
use crate::{
    api::{Raise, Vpa},
    cluster::{Cluster, RaisedValue},
    model::OwnerKind,
};

impl VpaHistory {
    pub(super) fn note_raises(&mut self, cluster: &Cluster, vpa: &Vpa, now: Timestamp) {
        let seen_in_cache =
            cluster.unpublished_raises(&vpa.target).iter().map(|raised| (raised.clone(), now));
        // Old ReplicaSets also show a raise that was made while plimsoll was not running.
        let first_sample = self.containers.values().filter_map(|history| Some(history.sampled?.0));
        let history_began = first_sample.chain(vpa.created).min();
        let mut sets: Vec<_> =
            cluster.workloads_of(&vpa.target).filter(|it| it.id.kind == OwnerKind::ReplicaSet).collect();
        sets.sort_by_key(|set| set.created);
        let revisions = sets.windows(2).filter(|pair| pair[1].created > history_began.max(pair[0].created));
        let seen_in_revisions = revisions.flat_map(|pair| {
            let raised = RaisedValue::between(&pair[0].template.spec, &pair[1].template.spec);
            raised.into_iter().zip(pair[1].created.into_iter().cycle())
        });
        for (RaisedValue { container, resource, field, value }, at) in seen_in_cache.chain(seen_in_revisions)
        {
            self.limit_evidence.entry(&container).note_raise(Raise { at, resource, field, value });
        }
    }
}

impl Entry {
    /// A raise to the same value is the same raise, and keeps its time.
    pub fn note_raise(&mut self, raise: Raise) {
        let raises = &mut self.evidence.raises;
        match raises.iter_mut().find(|known| (known.resource, known.field) == (raise.resource, raise.field)) {
            Some(known) if known.value != raise.value && known.at <= raise.at => *known = raise,
            Some(_) => {}
            None => *raises = raises.iter().copied().chain([raise]).collect(),
        }
    }
}
