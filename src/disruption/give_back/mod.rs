//! When a quota refuses a pod, running pods give back enough of their growth to admit it.
//!
//! Each gives the same share of its growth, so that no pod is left at its written size while another
//! keeps all of its own. Like a start-up boost, growth is taken back in place in every mode that acts.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Action, Hold, Means, Motive, Scene, choice, controls, in_place, keep, refusals::Refusals};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::Cluster,
    model::{Container, Field, Key, Owner, OwnerKind, Phase, Pod, PodSpec, Resource, refusing_quota},
    sizing::{self, Meter},
};

/// By pod. `Err` is a pod that the updater has to measure first.
pub type GiveBacks = BTreeMap<Key, Result<Action, Hold>>;

/// A running pod that is charged more than as written.
struct Grown<'a> {
    pod: &'a Pod,
    vpa: &'a Vpa,
    written: PodSpec,
    growth: i128,
}

pub fn plan(scene: &Scene) -> GiveBacks {
    let mut give_backs = GiveBacks::new();
    for (key, refused) in refused_controllers(scene.cluster) {
        let quota = scene.cluster.quotas_in(&key.namespace).find(|quota| quota.key == key);
        for meter in quota.into_iter().flat_map(|quota| Meter::all(quota)) {
            make_room(scene, &meter, &refused, &mut give_backs);
        }
    }
    give_backs
}

/// By quota. A ReplicaSet says in its status that its pods are refused, and every controller in events.
pub fn refused_controllers(cluster: &Cluster) -> BTreeMap<Key, BTreeSet<&Owner>> {
    let sets = [OwnerKind::ReplicaSet, OwnerKind::ReplicationController];
    let standing = sets.into_iter().flat_map(|kind| cluster.workloads(kind));
    let standing = standing.filter_map(|set| Some((&set.id, set.refusal.as_ref()?)));
    // An event outlives the refusal, but not a pod that was created after it.
    let events = cluster
        .failed_creates()
        .filter(|event| cluster.pods_of(&event.controller).iter().all(|pod| pod.created <= event.at));
    let mut by_quota = BTreeMap::<_, BTreeSet<_>>::new();
    for (controller, words) in standing.chain(events.map(|event| (&event.controller, &event.message))) {
        if let Some(quota) = refusing_quota(words) {
            by_quota.entry(Key::new(controller.key.namespace.clone(), quota)).or_default().insert(controller);
        }
    }
    by_quota
}

fn make_room(scene: &Scene, meter: &Meter, refused: &BTreeSet<&Owner>, give_backs: &mut GiveBacks) {
    let (cluster, namespace) = (scene.cluster, &meter.quota.key.namespace);
    let mut missing: Vec<_> = refused.iter().filter_map(|it| missing_pods(scene, meter, it)).collect();
    missing.sort();
    let Some(&(.., first)) = missing.first() else { return };
    // The quota's own count lags, and includes what terminating and shrinking pods are about to free.
    let live = || cluster.pods_in(namespace).filter(|pod| pod.is_live());
    let spec_of = |pod: &'_ Pod| match give_backs.get(&pod.key) {
        Some(Ok(action)) => {
            action.patch().map_or_else(|| scene.at_admission.admitted_spec(pod), |it| it.spec.clone())
        }
        _ => pod.spec.clone(),
    };
    let free = meter.hard.millis_down() - live().map(|pod| meter.charge(&spec_of(pod))).sum::<i128>();
    let mut grown: Vec<_> = live()
        .filter(|pod| !give_backs.contains_key(&pod.key))
        .filter_map(|pod| Grown::of(scene, meter, pod))
        .collect();
    grown.sort_by_key(|it| -it.growth);
    let growth: i128 = grown.iter().map(|it| it.growth).sum();

    // Only the pods that would fit without any growth are made room for.
    let (mut room, mut all_fit) = (free + growth, true);
    for (charge, count, _) in missing {
        let fitting = count.min(room.max(0) / charge);
        room -= fitting * charge;
        all_fit &= fitting == count;
    }
    let mut needed = growth - room.max(0);
    if needed <= 0 || room == free + growth {
        return;
    }
    let motive = Motive::GivesBack { quota: meter.quota.key.name.clone(), refused: first.to_string().into() };
    let quarters = (4 * needed + growth - 1) / growth;
    // An evicted pod's replacement competes with the missing pods, so there must be room for all of them.
    for may_evict in [false, true].into_iter().take(1 + usize::from(all_fit)) {
        for it in &grown {
            if needed <= 0 || give_backs.contains_key(&it.pod.key) {
                continue;
            }
            let outcome = if may_evict {
                it.eviction(scene, meter, &motive)
            } else {
                it.resize(scene, meter, quarters, &motive)
            };
            let Some(outcome) = outcome else { continue };
            needed -= outcome.as_ref().map_or(it.growth * quarters / 4, |(_, freed)| *freed);
            give_backs.insert(it.pod.key.clone(), outcome.map(|(action, _)| action));
        }
    }
}

/// The charge for each pod that a controller lacks, and their number.
fn missing_pods<'a>(scene: &Scene, meter: &Meter, controller: &'a Owner) -> Option<(i128, i128, &'a Owner)> {
    let Scene { cluster, at_admission, .. } = scene;
    let live = cluster.pods_of(controller).iter().filter(|pod| pod.is_live()).count() as i128;
    let count = cluster.workload(controller).map_or(1, |workload| i128::from(workload.replicas) - live);
    let example = cluster.example_pod(controller)?;
    let charge =
        meter.charge(&at_admission.admitted_spec(example)).min(meter.charge(&at_admission.written(example)));
    (count > 0 && charge > 0).then_some((charge, count, controller))
}

impl<'a> Grown<'a> {
    fn of(scene: &Scene<'a>, meter: &Meter, pod: &'a Pod) -> Option<Self> {
        let vpa = scene.cluster.vpa_for(pod).filter(|vpa| vpa.mode() != UpdateMode::Off)?;
        let is_ours = scene.settings.namespaces.covers(&pod.key.namespace)
            && controls::check_annotations(scene.cluster, Some(vpa), pod).is_ok();
        let written = scene.in_place.written(pod);
        let growth = meter.charge(&pod.spec) - meter.charge(&written);
        (is_ours && growth > 0).then_some(Self { pod, vpa, written, growth })
    }

    /// The resize that gives back so many quarters of the growth, and the charge that it frees.
    fn resize(
        &self,
        scene: &Scene,
        meter: &Meter,
        quarters: i128,
        motive: &Motive,
    ) -> Option<Result<(Action, i128), Hold>> {
        let Self { pod, vpa, .. } = *self;
        if pod.phase != Phase::Running || pod.resize.is_some() {
            return None;
        }
        // The other field follows only where the API server would refuse one alone.
        let fields = [&[meter.field][..], &Field::ALL];
        let mut sizes = fields.into_iter().map(|fields| self.lowered(fields, meter.resource, quarters));
        let mut next = sizes.find(|next| is_valid(scene, pod, next, meter.resource))?;
        keep::limits(scene, pod, &mut next, |container, resource| {
            container.program.reads_limit[resource]
                || (resource == Resource::Memory && vpa.limit_evidence.has_kill())
        });
        if let Err(hold) = keep::memory_limits(scene, pod, &mut next, &Refusals::recorded(pod, scene.now)) {
            return Some(Err(hold));
        }
        let freed = Some(meter.charge(&pod.spec) - meter.charge(&next)).filter(|freed| *freed > 0)?;
        let is_still_valid = is_valid(scene, pod, &next, meter.resource);
        let action = in_place::action(scene, pod, next, motive.clone(), |_| {}).ok()?;
        let restarts_needlessly = action.disrupts() && vpa.mode() == UpdateMode::Initial;
        let is_allowed =
            is_still_valid && !restarts_needlessly && controls::check(scene, vpa, pod, &action).is_ok();
        is_allowed.then_some(Ok((action, freed)))
    }

    /// The eviction whose replacement is charged less, and the charge that it frees.
    fn eviction(
        &self,
        scene: &Scene,
        meter: &Meter,
        motive: &Motive,
    ) -> Option<Result<(Action, i128), Hold>> {
        let Self { pod, vpa, .. } = *self;
        let would_be_killed = meter.resource == Resource::Memory && vpa.limit_evidence.has_kill();
        if matches!(vpa.mode(), UpdateMode::Initial | UpdateMode::InPlace)
            || pod.resize.is_some()
            || would_be_killed
        {
            return None;
        }
        let next = scene.at_admission.admitted_spec(pod);
        let freed = Some(meter.charge(&pod.spec) - meter.charge(&next)).filter(|freed| *freed > 0)?;
        let changes = sizing::changes(&pod.spec, &next);
        let lead =
            changes.iter().find(|it| (it.field, it.resource) == (meter.field, meter.resource)).cloned();
        let action = Action {
            motive: motive.clone(),
            lead,
            changes: changes.into(),
            difference: 0.0,
            means: Means::Evict(None),
        };
        match keep::check_replacement(scene, pod, &next) {
            _ if !choice::is_allowed(scene, vpa, pod, &action) => None,
            Ok(()) => Some(Ok((action, freed))),
            Err(hold @ Hold::Unmeasured(_)) => Some(Err(hold)),
            Err(_) => None,
        }
    }

    fn lowered(&self, fields: &[Field], resource: Resource, quarters: i128) -> Arc<PodSpec> {
        let mut next = PodSpec::clone(&self.pod.spec);
        for (container, written) in next.containers.iter_mut().zip(&self.written.containers) {
            for &field in fields {
                let values = container.resources[field]
                    .amount(resource)
                    .zip(written.resources[field].amount(resource));
                if let Some((now, written)) = values.filter(|(now, written)| now > written) {
                    let kept = i128::from(now - written) * (4 - quarters) / 4;
                    let lowered = resource.quantity(written + kept as i64);
                    container.resources[field].set(resource, lowered);
                }
            }
        }
        next.into()
    }
}

fn is_valid(scene: &Scene, pod: &Pod, next: &PodSpec, resource: Resource) -> bool {
    let is_within_limit = |it: &Container| {
        it.limit(resource).is_none_or(|limit| it.resources.requests.amount(resource) <= Some(limit))
    };
    next.containers.iter().all(is_within_limit)
        && next.qos() == pod.spec.qos()
        && scene.in_place.range_against(pod, next).is_none()
}
