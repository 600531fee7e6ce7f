//! Divides a quota among a namespace's workloads without reserving anything.
//!
//! Every pod under a VPA may grow by the same amount, up to what it wants: the largest amount at
//! which all their replicas, and a rollout's surge, still fit beside the other pods. The answer
//! does not depend on how many of those replicas exist yet, so simultaneous admissions agree.

use std::{collections::BTreeMap, sync::Arc};

use super::{Sizer, quota::Meter, search::largest};
use crate::model::{Name, Owner, Pod, PodSpec};

/// Who holds and who wants what in one namespace.
#[derive(Default)]
pub struct Ledger {
    unmanaged: Specs,
    claims: BTreeMap<Owner, Claim>,
}

/// The pod that is being sized.
pub struct Applicant<'a> {
    pub workload: Option<&'a Owner>,
    pub written: &'a PodSpec,
    pub wanted: &'a PodSpec,
    /// It is being created, and so comes on top of the pods that exist.
    pub is_new: bool,
}

#[derive(Default)]
struct Claim {
    /// Replicas plus surge.
    places: usize,
    live: Specs,
    /// Written and wanted specs: the template's, and a live pod's for what admission injects.
    shapes: Vec<(PodSpec, PodSpec)>,
}

/// Specs with their counts. Replicas share theirs, so the list stays short.
#[derive(Default)]
struct Specs(Vec<(Arc<PodSpec>, usize)>);

/// A claim as one meter sees it, in thousandths.
struct Demand {
    live: Vec<(i128, usize)>,
    vacant: usize,
    written: i128,
    wanted: i128,
}

impl Ledger {
    pub fn new(sizer: &Sizer, namespace: &Name) -> Self {
        let cluster = sizer.cluster;
        let mut ledger = Self::default();
        let governed =
            |pod| cluster.vpa_for(pod).filter(|vpa| vpa.acts()).zip(cluster.replicating_controller(pod));
        for pod in cluster.pods_in(namespace).filter(|pod| !pod.is_finished()) {
            match governed(pod) {
                None => ledger.unmanaged.add(pod),
                // Its successor has its place, and "free now" covers the overlap.
                Some(_) if pod.terminating => {}
                Some((vpa, workload)) => {
                    let claim = ledger.claims.entry(workload.clone()).or_default();
                    if claim.shapes.is_empty() {
                        claim.shapes.push(sizer.written_and_wanted(vpa, pod));
                    }
                    claim.live.add(pod);
                }
            }
        }
        for workload in cluster.workloads_in(namespace) {
            if let Some((vpa, _)) = governed(&workload.template).filter(|(_, top)| **top == workload.id) {
                let claim = ledger.claims.entry(workload.id.clone()).or_default();
                claim.places = workload.replicas as usize + workload.surge as usize;
                claim.shapes.push(sizer.written_and_wanted(vpa, &workload.template));
            }
        }
        ledger
    }

    /// The most that each pod of the applicant's workload may be charged, and how many pods share.
    pub fn share(&self, meter: &Meter, applicant: &Applicant) -> (i128, usize) {
        let is_own = |workload: &Owner| Some(workload) == applicant.workload;
        let mut own = self
            .claims
            .iter()
            .find(|(workload, _)| is_own(workload))
            .map_or_else(|| Claim::default().demand(meter), |(_, claim)| claim.demand(meter));
        own.vacant = own.vacant.max(applicant.is_new.into());
        (own.written, own.wanted) = (meter.charge(applicant.written), meter.charge(applicant.wanted));
        let written = own.written;

        let others = self
            .claims
            .iter()
            .filter(|(workload, _)| !is_own(workload))
            .map(|(_, claim)| claim.demand(meter));
        let demands: Vec<_> = others.chain([own]).collect();
        let unmanaged = weighted(self.unmanaged.charges(meter));
        let growth = largest(0, i64::MAX, |growth| {
            let managed = demands.iter().map(|demand| demand.total(growth.into()));
            managed.fold(unmanaged, i128::saturating_add) <= meter.hard.millis_down()
        });
        let sharing = demands.iter().filter(|demand| demand.wanted > 0);
        let pods =
            sharing.map(|demand| demand.vacant + demand.live.iter().map(|(_, count)| count).sum::<usize>());
        (written + i128::from(growth), pods.sum())
    }
}

impl Claim {
    fn demand(&self, meter: &Meter) -> Demand {
        Demand {
            live: self.live.charges(meter).collect(),
            vacant: self.places.saturating_sub(self.live.0.iter().map(|(_, count)| count).sum()),
            written: self.shapes.iter().map(|(written, _)| meter.charge(written)).max().unwrap_or(0),
            wanted: self.shapes.iter().map(|(_, wanted)| meter.charge(wanted)).max().unwrap_or(0),
        }
    }
}

impl Demand {
    /// A live pod may be replaced or may stay, so it counts at the larger of the two sizes.
    fn total(&self, growth: i128) -> i128 {
        let next = self.wanted.min(self.written + growth);
        weighted(
            self.live.iter().map(|&(charge, count)| (charge.max(next), count)).chain([(next, self.vacant)]),
        )
    }
}

impl Specs {
    fn add(&mut self, pod: &Pod) {
        match self.0.last_mut() {
            Some((spec, count)) if Arc::ptr_eq(spec, &pod.spec) => *count += 1,
            _ => self.0.push((pod.spec.clone(), 1)),
        }
    }

    fn charges(&self, meter: &Meter) -> impl Iterator<Item = (i128, usize)> {
        self.0.iter().map(|(spec, count)| (meter.charge(spec), *count))
    }
}

fn weighted(charges: impl Iterator<Item = (i128, usize)>) -> i128 {
    charges.map(|(charge, count)| charge.saturating_mul(count as i128)).fold(0, i128::saturating_add)
}
