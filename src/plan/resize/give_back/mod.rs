//! When a quota refuses a pod, running pods give back enough of their growth to admit it.
//!
//! Resizes without a restart come first. Each of those pods gives back the same share of its growth, so that no pod is
//! left at its written size while another keeps all its growth. After that, as few pods as possible are disrupted.

mod overcharged_pod;

use std::collections::BTreeMap;

use self::overcharged_pod::OverchargedPod;
use super::{Action, PlanContext, SkipReason, UpdateReason};
use crate::{
    gate::{Gate, QuotaRefusal},
    model::{Key, Name, Pod, ResourceName, ResourceQuota},
    sizing::{QuotaEntry, quota_charge},
};

/// The give-back of each pod. `Err` means that the updater has to measure the pod's memory first.
pub type GiveBacks = BTreeMap<Key, Result<Action, SkipReason>>;

/// One entry of one ResourceQuota, such as `requests.cpu`. Amounts are in thousandths.
struct Entry<'a> {
    quota: &'a ResourceQuota,
    /// `None` if the entry counts something that plimsoll does not size, such as pods.
    quota_entry: Option<QuotaEntry<'a>>,
    free: i128,
    /// By refused controller, what one of its missing pods is charged.
    charges: Vec<i128>,
    overcharged_pods: Vec<OverchargedPod<'a>>,
}

pub fn plan(context: &PlanContext) -> GiveBacks {
    let (mut give_backs, mut gate) = (GiveBacks::new(), None);
    for (namespace, refusals) in context.quota_refusals() {
        make_room(context, gate.get_or_insert_with(|| context.gate()), namespace, refusals, &mut give_backs);
    }
    give_backs
}

fn make_room(
    context: &PlanContext,
    gate: &mut Gate,
    namespace: &Name,
    refusals: &[QuotaRefusal],
    give_backs: &mut GiveBacks,
) {
    let names = context
        .cluster
        .quotas_in(namespace)
        .flat_map(|quota| quota.hard.iter().map(move |(name, _)| (quota, name)));
    let mut entries: Vec<_> =
        names.map(|(quota, name)| Entry::new(context, gate, quota, name, refusals)).collect();
    let missing: Vec<_> = refusals.iter().map(|refusal| refusal.missing_pods).collect();
    let mut admitted = pods_that_would_fit(&entries, &missing);
    // An evicted pod's replacement competes with the missing pods, so there must be room for all of them.
    if admitted != missing {
        entries
            .iter_mut()
            .for_each(|entry| entry.overcharged_pods.retain(|overcharged| !overcharged.is_evicted()));
        admitted = pods_that_would_fit(&entries, &missing);
    }
    for entry in &entries {
        let demands: Vec<_> =
            entry.charges.iter().zip(&admitted).map(|(charge, pods)| charge * pods).collect();
        let first = refusals.iter().zip(&demands).find(|(_, demand)| **demand > 0);
        let Some((quota_entry, (refusal, _))) = entry.quota_entry.as_ref().zip(first) else { continue };
        let (quota, refused) = (entry.quota.key.name.clone(), refusal.controller.to_string().into());
        let needed = demands.iter().sum::<i128>() - free_after(context, quota_entry, give_backs);
        choose_give_backs(
            context,
            &entry.overcharged_pods,
            needed,
            &UpdateReason::GivesBack { quota, refused },
            give_backs,
        );
    }
}

impl<'a> Entry<'a> {
    fn new(
        context: &PlanContext<'a>,
        gate: &mut Gate,
        quota: &'a ResourceQuota,
        name: &'a ResourceName,
        refusals: &[QuotaRefusal],
    ) -> Self {
        let charges: Vec<_> = refusals
            .iter()
            .map(|refusal| refusal.charge(context.cluster, &context.at_admission, quota, name))
            .collect();
        let quota_entry = QuotaEntry::all(quota).find(|quota_entry| quota_entry.entry == name);
        let Some(sized) = quota_entry else {
            let [hard, used] = [&quota.hard, &quota.used].map(|it| it.get(name.clone()).unwrap_or_default());
            let leaving = context
                .cluster
                .pods_in(&quota.key.namespace)
                .filter(|pod| pod.is_terminating() && !pod.is_finished() && quota.covers(&pod.spec));
            let returned: i128 = leaving.map(|pod| quota_charge(name, &pod.spec).millis()).sum();
            let free = hard.millis_down() - used.millis() + returned;
            return Self { quota, quota_entry, free, charges, overcharged_pods: Vec::new() };
        };
        let free = free_after(context, &sized, &GiveBacks::new());
        let demand: i128 =
            charges.iter().zip(refusals).map(|(charge, refusal)| charge * refusal.missing_pods).sum();
        let pods = context.cluster.pods_in(&quota.key.namespace).filter(|pod| demand > free && pod.is_live());
        let mut overcharged_pods: Vec<_> =
            pods.filter_map(|pod| OverchargedPod::of(context, gate, sized, pod)).collect();
        overcharged_pods.sort_by_key(|overcharged| -overcharged.max_freed);
        Self { quota, quota_entry, free, charges, overcharged_pods }
    }
}

/// For each refused controller, how many of its missing pods every entry would admit once all growth is given back.
fn pods_that_would_fit(entries: &[Entry], missing: &[i128]) -> Vec<i128> {
    let room = |entry: &Entry| {
        entry.free + entry.overcharged_pods.iter().map(|overcharged| overcharged.max_freed).sum::<i128>()
    };
    let mut rooms: Vec<_> = entries.iter().map(room).collect();
    let admit = |(at, missing): (usize, &i128)| {
        let charges = || entries.iter().map(|entry| entry.charges[at]);
        let limits = charges().zip(&rooms).filter_map(|(charge, room)| (*room).max(0).checked_div(charge));
        let pods = limits.fold(*missing, i128::min);
        charges().zip(&mut rooms).for_each(|(charge, room)| *room -= charge * pods);
        pods
    };
    missing.iter().enumerate().map(admit).collect()
}

/// Computes the free quota from the live pods' specs. The quota's own status lags, and still includes what terminating
/// and shrinking pods are about to free.
fn free_after(context: &PlanContext, quota_entry: &QuotaEntry, give_backs: &GiveBacks) -> i128 {
    let charge = |pod: &Pod| match give_backs.get(&pod.key) {
        Some(Ok(action)) => match action.patch() {
            Some(patch) => quota_entry.charge(&patch.spec),
            None => quota_entry.charge(&context.at_admission.admitted_spec(pod)),
        },
        _ => quota_entry.charge(&pod.spec),
    };
    let live = context.cluster.pods_in(&quota_entry.quota.key.namespace).filter(|pod| pod.is_live());
    quota_entry.hard.millis_down() - live.map(|pod| charge(pod)).sum::<i128>()
}

fn choose_give_backs(
    context: &PlanContext,
    overcharged_pods: &[OverchargedPod],
    mut needed: i128,
    update_reason: &UpdateReason,
    give_backs: &mut GiveBacks,
) {
    let (disrupted, undisturbed): (Vec<_>, Vec<_>) =
        overcharged_pods.iter().partition(|overcharged| overcharged.is_disrupted());
    let growth: i128 = undisturbed.iter().map(|overcharged| overcharged.max_freed).sum();
    let quarters = (4 * needed + growth - 1).checked_div(growth).unwrap_or(4);
    let shares =
        undisturbed.into_iter().map(|pod| (pod, quarters)).chain(disrupted.into_iter().map(|pod| (pod, 4)));
    for (overcharged, quarters) in shares {
        if needed <= 0 {
            return;
        }
        let key = &overcharged.pod.key;
        if give_backs.contains_key(key) {
            // The pod gives back for another entry now, and for this entry in the next pass.
            needed -= overcharged.max_freed;
        } else if let Some(give_back) = overcharged.give_back(context, quarters, update_reason) {
            needed -= give_back.freed;
            give_backs.insert(key.clone(), give_back.outcome);
        }
    }
}
