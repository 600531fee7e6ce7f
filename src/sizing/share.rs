//! Divides one entry of a quota among a namespace's workloads.
//!
//! Every pod under a VPA may grow by the same amount, up to the size that it wants. That amount is the largest at
//! which the quota still holds every workload's replicas, the surge of its rollout, and the replicas that an HPA
//! may add. The answer does not depend on how many of those pods exist yet, so simultaneous admissions agree.
//!
//! Charges are in thousandths of a core or a byte.

use std::collections::BTreeMap;

use super::{changes, curve::Curve, quota::QuotaEntry};
use crate::model::{Field, Owner, Pod, PodSpec};

/// Every workload's charges against one entry of a quota, with their running totals.
#[derive(Default)]
pub struct EntryCharges {
    by_workload: BTreeMap<Owner, WorkloadCharges>,
    /// The total charge, as a function of how far each pod grows from its written size toward its needed size.
    toward_needed: Curve,
    /// The total charge, as a function of how far each pod grows from its needed size toward its wanted size.
    toward_wanted: Curve,
    totals: ChargeTotals,
}

#[derive(Clone, Copy, Default)]
struct ChargeTotals {
    live: i128,
    terminating: i128,
    reserved: i128,
    pods: i128,
    hpa_headroom: i128,
}

/// The charges for one workload's existing and future pods.
#[derive(Clone, Default, PartialEq)]
pub struct WorkloadCharges {
    /// Each charge, with the number of pods that have it.
    pub live: Vec<(i128, usize)>,
    /// The total charge for terminating pods. Their replacements are counted too, so this charge reduces only the
    /// room that is free now, and not the shares.
    pub terminating: i128,
    /// How many replicas, surge included, have yet to be created.
    pub uncreated: usize,
    /// How many more replicas an HPA may add.
    pub hpa_headroom: usize,
    pub sizes: ChargeBySize,
}

/// The pod that is being sized.
pub struct PodToSize<'a> {
    pub workload: Option<&'a Owner>,
    pub sizes: ThreeSizes,
    /// The existing pod whose replacement is being predicted, or `None` if a pod is being created.
    pub replaces: Option<&'a Pod>,
    /// Whether the pod in `replaces` is resized instead of replaced.
    pub is_in_place: bool,
    /// Whether the workload has had an OOM kill, so that a limit near the written one would kill the pod again.
    pub has_oom_kill: bool,
}

/// One pod's spec at three sizes.
pub struct ThreeSizes {
    pub written: PodSpec,
    /// Like `wanted`, but with each changed limit lowered to its request.
    needed: PodSpec,
    /// The size that the pod would get if no quota or node limited it.
    wanted: PodSpec,
}

/// What one pod is charged at each size of its [`ThreeSizes`].
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ChargeBySize {
    written: i128,
    needed: i128,
    wanted: i128,
}

/// The part of a quota's entry that is available to the pod that is being sized.
pub struct Share {
    /// The most that each pod of the workload may be charged.
    pub per_pod: i128,
    /// How many pods the quota was divided among.
    pub pods: usize,
    /// How many more replicas HPAs may add.
    pub hpa_headroom: usize,
    /// The charge for all the pods that exist.
    pub existing: i128,
    /// The charge, at their written size, for the other replicas that have yet to be created.
    pub reserved: i128,
}

impl EntryCharges {
    pub fn replace(&mut self, holder: &Owner, charges: WorkloadCharges) {
        self.add_to_totals(&charges, 1);
        let earlier = match charges == WorkloadCharges::default() {
            true => self.by_workload.remove(holder),
            false => self.by_workload.insert(holder.clone(), charges),
        };
        self.add_to_totals(&earlier.unwrap_or_default(), -1);
    }

    /// The charge, at their written size, for all the replicas that have yet to be created.
    pub fn reserved(&self) -> i128 {
        self.totals.reserved
    }

    /// Computes the pod's share. The totals change during the computation, and are restored before it returns.
    pub fn share(&mut self, quota_entry: &QuotaEntry, pod_to_size: &PodToSize) -> Share {
        let stored =
            pod_to_size.workload.and_then(|holder| self.by_workload.get(holder)).cloned().unwrap_or_default();
        let adjusted = stored.adjusted_for(pod_to_size, quota_entry);
        self.add_to_totals(&adjusted, 1);
        self.add_to_totals(&stored, -1);

        // Every pod gets its needed size before any pod gets a higher limit.
        let (ChargeBySize { written, needed, .. }, hard) = (adjusted.sizes, quota_entry.hard.millis_down());
        let per_pod = match self.toward_needed.last_within(hard) {
            Some(growth) => (written + growth).min(written.max(needed)),
            None => {
                self.toward_wanted.last_within(hard).map_or(i128::MAX, |growth| written.max(needed) + growth)
            }
        };
        let ChargeTotals { live, terminating, reserved, pods, hpa_headroom } = self.totals;
        self.add_to_totals(&stored, 1);
        self.add_to_totals(&adjusted, -1);

        let reserved = reserved - if pod_to_size.is_in_place { 0 } else { written };
        Share {
            per_pod,
            pods: pods as usize,
            hpa_headroom: hpa_headroom as usize,
            existing: live + terminating,
            // After an OOM kill, this pod may take reserved room so that it is not killed again. Later pods then
            // wait for the room that terminating pods are about to free.
            reserved: if pod_to_size.has_oom_kill {
                (reserved - terminating).max(0).min(reserved)
            } else {
                reserved
            },
        }
    }

    /// Adds a workload's charges to the totals, or subtracts them if `sign` is -1.
    fn add_to_totals(&mut self, charges: &WorkloadCharges, sign: i128) {
        let ChargeBySize { written, needed, wanted } = charges.sizes;
        let [uncreated, hpa_headroom] =
            [charges.uncreated, charges.hpa_headroom].map(|count| sign * count as i128);
        let live = || charges.live.iter().map(|&(charge, count)| (charge, sign * count as i128));
        let enough = written.max(needed);
        for (curve, from, to) in
            [(&mut self.toward_needed, written, enough), (&mut self.toward_wanted, enough, wanted)]
        {
            let to = to.min(wanted);
            curve.add_constant(hpa_headroom * written);
            // A live pod may be replaced or may stay, so it counts at the larger of its two sizes.
            for (charge, count) in live().chain([(0, uncreated)]) {
                let start = charge.max(from.min(to));
                curve.add_constant(count * start);
                if to > start && count != 0 {
                    curve.add_ramp(start - from, to - from, count);
                }
            }
        }
        self.totals.live += live().map(|(charge, count)| charge * count).sum::<i128>();
        self.totals.terminating += sign * charges.terminating;
        self.totals.reserved += uncreated * written.min(wanted) + hpa_headroom * written;
        if wanted > 0 {
            self.totals.pods += uncreated + live().map(|(_, count)| count).sum::<i128>();
            self.totals.hpa_headroom += hpa_headroom;
        }
    }
}

impl WorkloadCharges {
    /// The workload's charges as they will be when the pod is admitted. A prediction must match that admission, so
    /// the old pod counts as terminating and its replacement as not yet created.
    fn adjusted_for(&self, pod_to_size: &PodToSize, quota_entry: &QuotaEntry) -> Self {
        let mut charges = Self { sizes: pod_to_size.sizes.charges(quota_entry), ..self.clone() };
        if !pod_to_size.is_in_place {
            let leaving =
                pod_to_size.replaces.filter(|pod| pod.is_live()).map(|pod| quota_entry.charge(&pod.spec));
            if let Some((charge, count)) =
                charges.live.iter_mut().find(|(charge, _)| Some(*charge) == leaving)
            {
                *count -= 1;
                charges.terminating += *charge;
                charges.uncreated += 1;
            }
            charges.uncreated = charges.uncreated.max(1);
        }
        charges
    }
}

impl ThreeSizes {
    pub fn new(written: PodSpec, wanted: PodSpec) -> Self {
        let mut needed = wanted.clone();
        for change in changes(&written, &wanted).into_iter().filter(|change| change.field == Field::Limit) {
            let resources = &mut needed.containers[change.index].resources;
            resources.limits.set(change.resource, resources.requests.get(change.resource));
        }
        Self { written, needed, wanted }
    }

    pub fn charges(&self, quota_entry: &QuotaEntry) -> ChargeBySize {
        let [written, needed, wanted] =
            [&self.written, &self.needed, &self.wanted].map(|spec| quota_entry.charge(spec));
        ChargeBySize { written, needed, wanted }
    }
}

impl ChargeBySize {
    pub fn max(self, other: Self) -> Self {
        Self {
            written: self.written.max(other.written),
            needed: self.needed.max(other.needed),
            wanted: self.wanted.max(other.wanted),
        }
    }
}
