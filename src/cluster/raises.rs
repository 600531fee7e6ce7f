//! Notices when someone raises a request or a limit in a workload's template.
//!
//! The first pod of the new template is admitted before the leader can publish the raise. So every replica remembers
//! the raise, until the VPA's limit evidence shows it.

use super::Cluster;
use crate::{
    api::Vpa,
    model::{Field, Name, Owner, OwnerKind, PodSpec, Resource, Workload},
};

#[derive(Clone, Debug, PartialEq)]
pub struct RaisedValue {
    pub container: Name,
    pub resource: Resource,
    pub field: Field,
    /// In millicores or bytes.
    pub value: i64,
}

impl RaisedValue {
    /// A request that is added counts as raised. A limit that is added does not.
    pub fn between(earlier: &PodSpec, later: &PodSpec) -> Vec<Self> {
        let mut raised = Vec::new();
        for (before, after) in
            later.running().filter_map(|after| Some((earlier.container(&after.name)?, after)))
        {
            for (resource, field) in
                Resource::ALL.into_iter().flat_map(|resource| Field::ALL.map(|field| (resource, field)))
            {
                let from = before.amount(field, resource).or((field == Field::Request).then_some(0));
                let value = after.amount(field, resource).filter(|to| from.is_some_and(|from| *to > from));
                raised.extend(value.map(|value| Self {
                    container: after.name.clone(),
                    resource,
                    field,
                    value,
                }));
            }
        }
        raised
    }
}

impl Cluster {
    pub fn unpublished_raises(&self, target: &Owner) -> &[RaisedValue] {
        self.unpublished_raises.get(target).map_or(&[], Vec::as_slice)
    }

    /// A new ReplicaSet is compared with the one that it takes over from, because it may arrive before the edit of its
    /// Deployment, and because a custom controller's template is not watched.
    pub(super) fn note_raises(&mut self, earlier: Option<&Workload>, workload: &Workload) {
        let (target, earlier) = match (earlier, &workload.controller) {
            (Some(earlier), _) => (&workload.id, Some(earlier)),
            (None, Some(controller)) if workload.id.kind == OwnerKind::ReplicaSet => {
                let active =
                    self.workloads_of(controller).filter(|set| set.id != workload.id && set.replicas > 0);
                let older = active.filter(|set| set.created <= workload.created);
                (controller, older.max_by_key(|set| set.created).map(|set| &**set))
            }
            (None, _) => return,
        };
        let Some(earlier) = earlier.filter(|_| self.vpas_by_target.get(target).next().is_some()) else {
            return;
        };
        let raised = RaisedValue::between(&earlier.template.spec, &workload.template.spec);
        if raised.is_empty() {
            return;
        }
        let known = self.unpublished_raises.entry(target.clone()).or_default();
        known.retain(|old| {
            let is_replaced = |new: &RaisedValue| *old == RaisedValue { value: old.value, ..new.clone() };
            !raised.iter().any(is_replaced) && workload.template.spec.container(&old.container).is_some()
        });
        known.extend(raised);
        let vpas: Vec<_> = self.vpas_by_target.get(target).cloned().collect();
        for vpa in vpas {
            self.forget_published_raises(&vpa);
            self.dirty_vpas.note(vpa.key.clone());
        }
    }

    pub(super) fn forget_published_raises(&mut self, vpa: &Vpa) {
        let Some(mut raised) = self.unpublished_raises.remove(&vpa.target) else { return };
        raised.retain(|RaisedValue { container, resource, field, value }| {
            let mut published = vpa.limit_evidence.raises(container).iter();
            !published.any(|raise| (raise.resource, raise.field, raise.value) == (*resource, *field, *value))
        });
        if !raised.is_empty() {
            self.unpublished_raises.insert(vpa.target.clone(), raised);
        }
    }
}
