//! What the leader's actors decided in their latest passes. The dashboard shows this, and makes no plan of its own.

use std::{collections::BTreeMap, iter, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

use super::planner::SharedPlanner;
use crate::{
    capacity::Bill,
    model::{Name, Pod, Price},
    plan::{resize::PodVerdict, scale_down::NodeVerdict, scale_up},
};

#[derive(Clone, Default)]
pub struct Decisions(watch::Sender<Decided>);

#[derive(Clone, Default)]
pub struct Decided {
    pub planner: Option<SharedPlanner>,
    pub pods: Option<Arc<PodDecisions>>,
    /// `None` without a provider, and before the first pass.
    pub growth: Option<Arc<scale_up::Plan>>,
    pub growth_at: Option<Timestamp>,
    pub nodes: Arc<BTreeMap<Name, NodeVerdict>>,
    /// Each change of the bill, oldest first.
    pub bills: Vec<PastBill>,
}

/// The verdicts of one pass over all pods. Replicas mostly get the same verdict, which is kept once.
pub struct PodDecisions {
    pub at: Timestamp,
    pods: Vec<Arc<Pod>>,
    /// Each verdict, with how many pods in a row it holds for.
    verdicts: Vec<(PodVerdict, usize)>,
}

#[derive(Clone, Copy)]
pub struct PastBill {
    pub at: Timestamp,
    pub cost: Price,
    pub bound: Price,
}

impl Decisions {
    pub fn latest(&self) -> Decided {
        self.0.borrow().clone()
    }

    pub fn record(&self, change: impl FnOnce(&mut Decided)) {
        self.0.send_modify(change);
    }

    pub fn record_pods(&self, verdicts: Vec<PodVerdict>) {
        let is_alike = |a: &PodVerdict, b: &PodVerdict| {
            Arc::ptr_eq(&a.vpa, &b.vpa) && (&a.decision, &a.postponed) == (&b.decision, &b.postponed)
        };
        let mut runs: Vec<_> = verdicts.chunk_by(is_alike).map(|run| (run[0].clone(), run.len())).collect();
        runs.shrink_to_fit();
        let mut pods: Vec<_> = verdicts.into_iter().map(|verdict| verdict.pod).collect();
        pods.shrink_to_fit();
        self.record(|decided| {
            decided.pods = Some(Arc::new(PodDecisions { at: Timestamp::now(), pods, verdicts: runs }))
        });
    }

    pub fn record_bill(&self, Bill { cost, bound, .. }: &Bill) {
        let latest = PastBill { at: Timestamp::now(), cost: *cost, bound: *bound };
        self.record(|Decided { bills, .. }| {
            bills.extend(
                bills.last().is_none_or(|last| (last.cost, last.bound) != (*cost, *bound)).then_some(latest),
            );
            let expired = bills
                .iter()
                .skip(1)
                .take_while(|next| latest.at.duration_since(next.at) > BILL_RETENTION)
                .count();
            bills.drain(..expired);
            // The shortest-lived bill is the least missed.
            let shortest =
                (1..bills.len() - 1).min_by_key(|at| bills[at + 1].at.duration_since(bills[*at].at));
            if let Some(at) = shortest.filter(|_| bills.len() > MAX_BILLS) {
                bills.remove(at);
            }
        });
    }
}

impl PodDecisions {
    pub fn verdicts(&self) -> impl Iterator<Item = PodVerdict> {
        let verdicts = self.verdicts.iter().flat_map(|(verdict, count)| iter::repeat_n(verdict, *count));
        iter::zip(&self.pods, verdicts)
            .map(|(pod, verdict)| PodVerdict { pod: pod.clone(), ..verdict.clone() })
    }
}

const BILL_RETENTION: SignedDuration = SignedDuration::from_hours(8 * 24);
const MAX_BILLS: usize = 500;
