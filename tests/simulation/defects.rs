//! Ways to break plimsoll on purpose, to show that each of the referee's rules can fail.

use plimsoll::internals::Kind;

use crate::{
    model::{Pod, Size},
    referee::{Change, Rule},
    run::Simulation,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    /// A settings path and a JSON value for it. The daemon runs with that value, while the
    /// referee expects the usual value.
    WrongSetting(&'static str, &'static str),
    /// The daemon's cache lacks every object of this kind.
    Overlooks(Kind),
    /// The daemon sees a pod as Ready although a shrink has made it unready.
    OverlooksLostReadiness,
    /// The daemon sees every node at twice its real size.
    OverestimatesNodes,
    /// The daemon sees every kubelet as version 1.37.
    OverestimatesKubelets,
    /// The daemon sees a group's current number of machines as its target size.
    ForgetsOrders,
    OrdersThreeTimesTooMany,
    /// The dearer a group is, the lower the price that the daemon sees.
    MistakesDearForCheap,
    EvictsAtRandom,
    DrainsAtRandom,
    HalvesLimitsAtRandom,
    RemovesNodesAtRandom,
    /// The webhook asks for more CPU than a quota has left.
    OverrunsQuotas,
    EndsSurgesAtOnce,
    NeverEndsSurges,
    NeverUpdatesPods,
    ReportsEveryPodAsBlocked,
}

impl Defect {
    pub fn that_breaks(rule: Rule) -> Self {
        match rule {
            Rule::EvictionToleranceHolds => Self::WrongSetting("updater.evictionTolerance", "1"),
            Rule::MinReplicasHolds => Self::WrongSetting("updater.minReplicas", "1"),
            Rule::MaxDisruptionsHolds => Self::WrongSetting("updater.maxDisruptions", "0"),
            Rule::WrittenLimitsAreKept => Self::WrongSetting("sizing.limitPolicy.memory", "\"ratio\""),
            Rule::OnePodShrinksFirst | Rule::NewPodsGetProvenLimits => {
                Self::WrongSetting("updater.canaryPeriod", "0")
            }
            Rule::HarmfulCutsAreNotRetried => Self::WrongSetting("updater.retryShrinkAfter", "0"),
            Rule::HarmIsPutBack => Self::OverlooksLostReadiness,
            Rule::PodDisruptionBudgetHolds => Self::Overlooks(Kind::Pdb),
            Rule::ResizesAreAdmitted => Self::Overlooks(Kind::LimitRange),
            Rule::NewPodsAreAdmitted => Self::Overlooks(Kind::ResourceQuota),
            Rule::ReplacementsHaveANode => Self::OverestimatesNodes,
            Rule::KubeletCanApplyTheResize => Self::OverestimatesKubelets,
            Rule::NoNodeIsOrderedTwice => Self::ForgetsOrders,
            Rule::EachOrderedNodeHasAPod => Self::OrdersThreeTimesTooMany,
            Rule::NothingMovesUnderASteadyLoad | Rule::RolloutsAreLeftAlone | Rule::InPlaceNeverEvicts => {
                Self::EvictsAtRandom
            }
            Rule::PurchasesLowerTheBill => Self::MistakesDearForCheap,
            Rule::OnlyTaintedNodesAreDrained | Rule::PodsAreNotMovedAgainAndAgain => Self::DrainsAtRandom,
            Rule::LimitsStayAboveUsage => Self::HalvesLimitsAtRandom,
            Rule::OnlyEmptyNodesAreRemoved | Rule::RemovedNodesAreNotBoughtBack => Self::RemovesNodesAtRandom,
            Rule::AllReplicasExistInTheEnd => Self::OverrunsQuotas,
            Rule::OldPodServesUntilNewPodIsReady => Self::EndsSurgesAtOnce,
            Rule::NoPodStaysReleased => Self::NeverEndsSurges,
            Rule::PodsEndOnTarget => Self::NeverUpdatesPods,
            Rule::PodsOnTargetAreReportedAsFine => Self::ReportsEveryPodAsBlocked,
        }
    }
}

impl Simulation {
    pub fn has(&self, defect: Defect) -> bool {
        self.defect == Some(defect)
    }

    /// Occasionally applies a defect of the `…AtRandom` kind to a running pod or its node.
    pub fn act_on_defect(&mut self) {
        let Some(defect) = self.defect.filter(|_| self.rng.u8(..20) == 0) else { return };
        let running: Vec<&Pod> = self.model.pods.iter().filter(|pod| pod.is_ready && pod.is_live()).collect();
        let Some(pod) = self.rng.choice(running).cloned() else { return };
        match defect {
            Defect::EvictsAtRandom => self.change(&pod.name, Change::Evict),
            Defect::DrainsAtRandom => self.change(&pod.name, Change::Drain),
            Defect::HalvesLimitsAtRandom if let Some(limit) = pod.desired.memory_limit => {
                let size = Size { memory: limit / 2, memory_limit: Some(limit / 2), ..pod.desired };
                self.change(&pod.name, Change::Resize(size));
            }
            Defect::RemovesNodesAtRandom if let Some(node) = &pod.node => self.remove_node(node),
            _ => {}
        }
    }
}
