//! ResourceQuotas: what a pod is charged, and how far it may grow under them.

use super::{
    cap::CapSource,
    rules::Bound,
    share::{EntryCharges, PodToSize, Share},
};
use crate::model::{Field, OwnerKind, Pod, PodSpec, Quantity, Resource, ResourceName, ResourceQuota};

/// One entry of one quota that counts requests or limits of CPU or memory.
#[derive(Clone, Copy)]
pub struct QuotaEntry<'a> {
    pub quota: &'a ResourceQuota,
    /// The entry's key in `hard`, such as `limits.memory`.
    pub entry: &'a ResourceName,
    pub field: Field,
    pub resource: Resource,
    pub hard: Quantity,
}

/// How much of its share of a quota a pod may use.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum QuotaRoom {
    /// A pod gets as much of its share as other pods leave free.
    FreeNow,
    /// A pod gets its whole share, even if other pods are using part of it now.
    WholeShare,
}

impl<'a> QuotaEntry<'a> {
    pub fn all(quota: &'a ResourceQuota) -> impl Iterator<Item = Self> {
        quota.hard.iter().filter_map(move |(entry, hard)| {
            let (field, name) = parse_entry(entry);
            let resource = Resource::ALL.into_iter().find(|resource| resource.name() == name)?;
            Some(Self { quota, entry, field, resource, hard })
        })
    }

    /// The pod's charge in thousandths, or zero if the quota's scopes exclude the pod.
    pub fn charge(&self, spec: &PodSpec) -> i128 {
        if self.quota.covers(spec) { charge(spec, self.field, &self.resource.into()).millis() } else { 0 }
    }

    /// `hard` minus `used` in the quota's status, in thousandths.
    pub fn free(&self) -> i128 {
        self.hard.millis_down() - self.quota.used.get(self.entry.clone()).unwrap_or_default().millis()
    }

    /// The most that the pod may be charged. A quota limits only growth: a pod that does not fit as written must
    /// wait for room, and is not shrunk to fit.
    pub(super) fn allowance(
        &self,
        room: QuotaRoom,
        charges: &mut EntryCharges,
        pod_to_size: &PodToSize,
    ) -> Bound {
        let (name, entry, hard) = (self.quota.key.name.clone(), self.entry.clone(), self.hard);
        let used = self.quota.used.get(entry.clone()).unwrap_or_default();
        let Share { per_pod, pods, hpa_headroom, existing, reserved } = charges.share(self, pod_to_size);
        let (written, most) = (self.charge(&pod_to_size.sizes.written), hard.millis_down());
        if room == QuotaRoom::WholeShare {
            return Bound {
                millis: per_pod.min(most).max(written),
                source: CapSource::QuotaShare { name, entry, hard, pods, hpa_headroom },
            };
        }

        // A ReplicaSet creates a replacement while the old pod is still charged, unless the quota refuses the
        // replacement until the old pod is gone. StatefulSets and DaemonSets always wait for the old pod to go.
        let frees_its_charge_first = |pod: &&Pod| {
            let kind = pod.controller.as_ref().map(|owner| &owner.kind);
            pod_to_size.is_in_place
                || matches!(kind, Some(OwnerKind::StatefulSet | OwnerKind::DaemonSet))
                || most - used.millis() < written
        };
        let freed =
            pod_to_size.replaces.filter(frees_its_charge_first).map_or(0, |pod| self.charge(&pod.spec));
        let free = most - used.millis() + freed;
        let share = per_pod.min((most + freed).saturating_sub(existing).saturating_sub(reserved));
        let source = match free <= share {
            true => CapSource::QuotaFree { name, entry, hard, used, is_stale: used.millis() > existing },
            false => CapSource::QuotaShare { name, entry, hard, pods, hpa_headroom },
        };
        Bound { millis: free.min(share).max(written), source }
    }
}

/// Why a quota that covers the pod only once it is sized would refuse the pod. Giving a BestEffort pod requests can
/// bring it into a quota's scope. That quota then counts the pod in all its entries, not only CPU and memory, and
/// requires every container to set the CPU and memory values that it tracks.
pub fn refusal_on_entering_scope(
    quota: &ResourceQuota,
    written: &PodSpec,
    sized: &PodSpec,
) -> Option<CapSource> {
    if quota.covers(written) || !quota.covers(sized) {
        return None;
    }
    let (entry, _) = quota.hard.iter().find(|&(entry, hard)| {
        let (field, name) = parse_entry(entry);
        let name = ResourceName::named(name);
        let amount = quota_charge(entry, sized);
        let is_unstated = matches!(name, ResourceName::Cpu | ResourceName::Memory)
            && !sized.has_pod_level_resources()
            && sized
                .containers
                .iter()
                .any(|container| container.resources[field].get(name.clone()).is_none());
        is_unstated
            || quota.used.get(entry.clone()).is_none_or(|used| amount.is_positive() && used + amount > hard)
    })?;
    Some(CapSource::QuotaScope { name: quota.key.name.clone(), entry: entry.clone() })
}

/// The amount that a quota's entry charges a pod, assuming that the quota's scopes cover the pod.
pub fn quota_charge(entry: &ResourceName, spec: &PodSpec) -> Quantity {
    match parse_entry(entry) {
        (_, "pods" | "count/pods") => Quantity::from_count(1),
        (field, name) => charge(spec, field, &ResourceName::named(name)),
    }
}

fn parse_entry(entry: &ResourceName) -> (Field, &str) {
    match entry.as_str().split_once('.') {
        Some(("limits", name)) => (Field::Limit, name),
        Some(("requests", name)) => (Field::Request, name),
        _ => (Field::Request, entry.as_str()),
    }
}

fn charge(spec: &PodSpec, field: Field, name: &ResourceName) -> Quantity {
    let total = spec.total(field, name.clone()).unwrap_or_default();
    // Overhead is added to a limit only if the pod has a limit.
    let has_overhead = field == Field::Request || total.is_positive();
    total + spec.overhead.get(name.clone()).filter(|_| has_overhead).unwrap_or_default()
}
