//! Decides which VPAs to generate for the workloads that a label or a rule selects, and which to delete.
//!
//! `choice` finds what is asked for one workload, and `manifest` writes that as a VPA.

mod choice;
mod manifest;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use self::{choice::Choice, manifest::Wanted};
use crate::{
    api::Vpa,
    cluster::{Cluster, Kind, Record},
    config::Settings,
    model::{Key, Owner, OwnerKind, Workload},
};

pub enum Change<'a> {
    Create(Wanted<'a>),
    Update(&'a Arc<Vpa>, Wanted<'a>),
    Delete(&'a Arc<Vpa>),
}

impl Change<'_> {
    pub fn vpa(&self) -> Key {
        match self {
            Self::Create(wanted) => Vpa::generated_key(wanted.target),
            Self::Update(vpa, _) | Self::Delete(vpa) => vpa.key.clone(),
        }
    }
}

/// The writes that would make the generated VPAs match the labels and the rules. Deletions come first.
pub fn changes<'a>(cluster: &'a Cluster, settings: &Settings) -> Vec<Change<'a>> {
    let workloads = OwnerKind::BUILT_IN.into_iter().flat_map(|kind| cluster.workloads(kind));
    let wanted = workloads.filter_map(|workload| {
        let (choice, target) = (Choice::of(cluster, settings, workload)?, workload.vpa_target());
        let is_wanted = Arc::ptr_eq(current_workload(cluster, target)?, workload)
            && written_vpa(cluster, target).is_none();
        is_wanted.then_some((target, Wanted { target, workload, choice }))
    });
    let by_target: BTreeMap<_, _> = wanted.collect();

    let generated =
        cluster.vpas().filter(|vpa| vpa.is_generated() && settings.namespaces.covers(&vpa.key.namespace));
    let unwanted = generated.filter(|vpa| !by_target.contains_key(&vpa.target));
    let mut changes: Vec<_> = unwanted.map(Change::Delete).collect();
    // A VPA that cannot be read may target any workload in its namespace.
    let unreadable = cluster.unreadable().filter(|(kind, ..)| *kind == Kind::Vpa);
    let in_doubt: BTreeSet<_> = unreadable.map(|(_, key, _)| &key.namespace).collect();
    for (target, wanted) in by_target {
        match cluster
            .vpa(&Vpa::generated_key(target))
            .filter(|vpa| vpa.is_generated() && vpa.target == *target)
        {
            Some(vpa) if wanted.is_met_by(vpa, settings) => {}
            Some(vpa) => changes.push(Change::Update(vpa, wanted)),
            None if in_doubt.contains(&target.key.namespace) => {}
            None => changes.push(Change::Create(wanted)),
        }
    }
    changes
}

/// The cluster as it will be once the generated VPAs are up to date. Files may lack the settings or a namespace, and a
/// VPA that could come from those is then left as it is.
pub fn applied_to(cluster: &Cluster, settings: &Settings, are_settings_known: bool) -> Cluster {
    let is_in_doubt = |vpa: &Vpa| {
        !(are_settings_known && cluster.namespace_labels(&vpa.key.namespace).is_some())
            && written_vpa(cluster, &vpa.target).is_none()
    };
    let (mut next, decode) =
        (cluster.clone(), |wanted: &Wanted| Vpa::decode(&wanted.object(settings).to_string()).ok());
    for change in changes(cluster, settings) {
        let vpa = match change {
            Change::Create(wanted) => decode(&wanted).filter(|new| cluster.vpa(&new.key).is_none()),
            Change::Update(vpa, _) | Change::Delete(vpa) if is_in_doubt(vpa) => None,
            Change::Update(vpa, wanted) => decode(&wanted).map(|new| vpa.regenerated_as(new)),
            Change::Delete(vpa) => {
                next.remove(Kind::Vpa, &vpa.key);
                None
            }
        };
        vpa.into_iter().for_each(|vpa| next.apply(Kind::Vpa, Record::Vpa(vpa)));
    }
    next
}

/// What the labels and the rules ask for a VPA's target, whether or not that VPA is generated.
pub fn choice_for(cluster: &Cluster, settings: &Settings, target: &Owner) -> Option<Choice> {
    Choice::of(cluster, settings, current_workload(cluster, target)?)
}

/// The target itself, or for a custom resource the ReplicaSet of its current revision.
fn current_workload<'a>(cluster: &'a Cluster, target: &Owner) -> Option<&'a Arc<Workload>> {
    let revisions = cluster.workloads_of(target).filter(|child| child.vpa_target() == target);
    cluster.workload(target).or_else(|| revisions.max_by_key(|child| (child.replicas > 0, child.created)))
}

/// A VPA that is not generated, and that claims pods of the target.
fn written_vpa<'a>(cluster: &'a Cluster, target: &'a Owner) -> Option<&'a Arc<Vpa>> {
    let children = cluster.workloads_of(target).filter(|child| child.replicas > 0);
    let by_reference =
        children.map(|child| &child.id).chain([target]).flat_map(|owner| cluster.vpas_above(owner));
    // Only a pod's labels show that a custom resource controls it through another custom resource.
    let has_custom_owner = cluster.workload(target).is_none_or(|workload| workload.controller.is_some());
    let pod = has_custom_owner.then(|| cluster.example_pod(target)).flatten();
    by_reference
        .chain(pod.into_iter().flat_map(|pod| cluster.vpas_claiming(pod)))
        .find(|vpa| !vpa.is_generated())
}
