//! Judges plimsoll by what happens in the model.
//!
//! Of plimsoll's own data, the referee reads only what a user could read: each VPA's recommendation and, at the end of
//! a run, the reason reported for each pod. Neither can excuse a disruption. Every exemption from a rule is written
//! next to that rule, with its reason and its bound.

mod consolidations;
mod disruptions;
mod end;
mod nodes;
mod replacements;
mod shrinks;

use std::collections::{BTreeMap, BTreeSet};

pub use self::disruptions::Change;
use self::{
    consolidations::Consolidations, disruptions::DisruptedPods, nodes::Purchases, replacements::Replacement,
    shrinks::Shrinks,
};
use crate::run::Simulation;

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumIter)]
pub enum Rule {
    NothingMovesUnderASteadyLoad,
    EvictionToleranceHolds,
    MinReplicasHolds,
    PodDisruptionBudgetHolds,
    MaxDisruptionsHolds,
    RolloutsAreLeftAlone,
    InPlaceNeverEvicts,

    OldPodServesUntilNewPodIsReady,
    NoPodStaysReleased,
    ResizesAreAdmitted,
    LimitsStayAboveUsage,
    WrittenLimitsAreKept,
    KubeletCanApplyTheResize,
    OnePodShrinksFirst,
    NewPodsGetProvenLimits,
    HarmIsPutBack,
    HarmfulCutsAreNotRetried,
    OnlyTaintedNodesAreDrained,
    OnlyEmptyNodesAreRemoved,
    RemovedNodesAreNotBoughtBack,
    NoNodeIsOrderedTwice,
    EachOrderedNodeHasAPod,
    PurchasesLowerTheBill,
    PodsAreNotMovedAgainAndAgain,
    NewPodsAreAdmitted,
    ReplacementsHaveANode,
    AllReplicasExistInTheEnd,
    PodsEndOnTarget,
    PodsOnTargetAreReportedAsFine,
}

#[derive(Default)]
pub struct Referee {
    pub faults: Vec<(Rule, String)>,
    /// The disrupted pods of each app, by the app's index.
    disrupted: BTreeMap<usize, DisruptedPods>,
    /// The replacements of evicted pods that have no node yet.
    replacements: Vec<Replacement>,
    purchases: Purchases,
    consolidations: Consolidations,
    /// The apps, by index, whose only pod has had its one late change.
    trimmed: BTreeSet<usize>,
    /// By the app's index.
    shrinks: BTreeMap<usize, Shrinks>,
}

impl Simulation {
    /// Records a fault unless `holds`. Only the first fault of each rule is kept.
    fn require(&mut self, rule: Rule, holds: bool, fault: impl FnOnce() -> String) {
        if !holds && self.referee.faults.iter().all(|(broken, _)| *broken != rule) {
            let fault = fault();
            self.log_event("FAULT", format!("{rule:?}: {fault}"));
            self.referee.faults.push((rule, fault));
        }
    }
}
