//! Divides one entry of a quota among a namespace's workloads.
//!
//! Every pod under a VPA may grow by the same amount, up to what it wants: the largest amount at which
//! every workload's replicas, its rollout's surge and the replicas that an HPA may add still fit. The
//! answer does not depend on how many of those pods exist yet, so simultaneous admissions agree.
//!
//! Charges are in thousandths.

use std::collections::BTreeMap;

use super::{changes, curve::Curve, quota::QuotaEntry};
use crate::model::{Field, Owner, Pod, PodSpec};

/// The claims on one entry, with their running totals.
#[derive(Default)]
pub struct EntryCharges {
    claims: BTreeMap<Owner, WorkloadCharges>,
    /// The total charge, by how far each pod grows from its written size toward the size that it needs.
    toward_needed: Curve,
    /// The same, from there toward the size that it wants.
    toward_wanted: Curve,
    totals: ChargeTotals,
}

#[derive(Clone, Copy, Default)]
struct ChargeTotals {
    live: i128,
    terminating: i128,
    owed: i128,
    pods: i128,
    spare: i128,
}

/// What one workload is charged, and will be.
#[derive(Clone, Default, PartialEq)]
pub struct WorkloadCharges {
    /// Each charge, with the number of pods that have it.
    pub live: Vec<(i128, usize)>,
    /// Successors have these pods' places, so they count only against what is free now.
    pub terminating: i128,
    /// The replicas and surge that have yet to be created.
    pub vacant: usize,
    /// The further replicas that an HPA may add.
    pub spare: usize,
    pub sizes: ChargeBySize,
}

/// The pod that is being sized.
pub struct PodToSize<'a> {
    pub workload: Option<&'a Owner>,
    pub shape: ThreeSizes,
    /// The live pod whose replacement is being predicted. Without one, a pod is being created.
    pub replaces: Option<&'a Pod>,
    /// That pod is to be resized instead.
    pub is_in_place: bool,
    /// Its workload has had an OOM kill, so a limit near the written one would kill it again.
    pub is_at_risk: bool,
}

/// One pod's spec at three sizes.
pub struct ThreeSizes {
    pub written: PodSpec,
    /// As wanted, but with each limit that would move brought down to its request.
    needed: PodSpec,
    wanted: PodSpec,
}

/// What one pod is charged at each size of its [`ThreeSizes`].
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ChargeBySize {
    written: i128,
    needed: i128,
    wanted: i128,
}

/// What a quota holds for the applicant.
pub struct Share {
    /// The most that each pod of its workload may be charged.
    pub each: i128,
    /// How many pods the quota was divided among.
    pub pods: usize,
    /// How many more replicas HPAs may add.
    pub spare: usize,
    /// The charge for all the pods that exist.
    pub held: i128,
    /// The written size of the other replicas that have yet to be created.
    pub owed: i128,
}

impl EntryCharges {
    pub fn replace(&mut self, holder: &Owner, claim: WorkloadCharges) {
        self.count(&claim, 1);
        let earlier = match claim == WorkloadCharges::default() {
            true => self.claims.remove(holder),
            false => self.claims.insert(holder.clone(), claim),
        };
        self.count(&earlier.unwrap_or_default(), -1);
    }

    /// The written size of all the replicas that have yet to be created.
    pub fn owed(&self) -> i128 {
        self.totals.owed
    }

    pub fn share(&mut self, quota_entry: &QuotaEntry, pod_to_size: &PodToSize) -> Share {
        let stored =
            pod_to_size.workload.and_then(|holder| self.claims.get(holder)).cloned().unwrap_or_default();
        let own = stored.as_seen_by(pod_to_size, quota_entry);
        self.count(&own, 1);
        self.count(&stored, -1);

        // Every pod gets what it needs before any gets a limit beyond that.
        let (ChargeBySize { written, needed, .. }, hard) = (own.sizes, quota_entry.hard.millis_down());
        let each = match self.toward_needed.last_within(hard) {
            Some(growth) => (written + growth).min(written.max(needed)),
            None => {
                self.toward_wanted.last_within(hard).map_or(i128::MAX, |growth| written.max(needed) + growth)
            }
        };
        let ChargeTotals { live, terminating, owed, pods, spare } = self.totals;
        self.count(&stored, 1);
        self.count(&own, -1);

        let owed = owed - if pod_to_size.is_in_place { 0 } else { written };
        Share {
            each,
            pods: pods as usize,
            spare: spare as usize,
            held: live + terminating,
            // Rather than kill this pod, later ones wait for the room that terminating pods are about to free.
            owed: if pod_to_size.is_at_risk { (owed - terminating).max(0).min(owed) } else { owed },
        }
    }

    /// Adds a claim to the totals, or with a `sign` of -1 takes it out.
    fn count(&mut self, claim: &WorkloadCharges, sign: i128) {
        let ChargeBySize { written, needed, wanted } = claim.sizes;
        let [vacant, spare] = [claim.vacant, claim.spare].map(|count| sign * count as i128);
        let live = || claim.live.iter().map(|&(charge, count)| (charge, sign * count as i128));
        let enough = written.max(needed);
        for (curve, from, to) in
            [(&mut self.toward_needed, written, enough), (&mut self.toward_wanted, enough, wanted)]
        {
            let to = to.min(wanted);
            curve.add_constant(spare * written);
            // A live pod may be replaced or may stay, so it counts at the larger of its two sizes.
            for (charge, count) in live().chain([(0, vacant)]) {
                let start = charge.max(from.min(to));
                curve.add_constant(count * start);
                if to > start && count != 0 {
                    curve.add_ramp(start - from, to - from, count);
                }
            }
        }
        self.totals.live += live().map(|(charge, count)| charge * count).sum::<i128>();
        self.totals.terminating += sign * claim.terminating;
        self.totals.owed += vacant * written.min(wanted) + spare * written;
        if wanted > 0 {
            self.totals.pods += vacant + live().map(|(_, count)| count).sum::<i128>();
            self.totals.spare += spare;
        }
    }
}

impl WorkloadCharges {
    /// A prediction must see what admission will: the pod terminating, and its place vacant.
    fn as_seen_by(&self, pod_to_size: &PodToSize, quota_entry: &QuotaEntry) -> Self {
        let mut claim = Self { sizes: pod_to_size.shape.charges(quota_entry), ..self.clone() };
        if !pod_to_size.is_in_place {
            let leaving =
                pod_to_size.replaces.filter(|pod| pod.is_live()).map(|pod| quota_entry.charge(&pod.spec));
            if let Some((charge, count)) = claim.live.iter_mut().find(|(charge, _)| Some(*charge) == leaving)
            {
                *count -= 1;
                claim.terminating += *charge;
                claim.vacant += 1;
            }
            claim.vacant = claim.vacant.max(1);
        }
        claim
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
