//! Why a pod is to be changed, and how the gate's checks differ by that cause.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The pod should have another size.
    Update,
    /// The pod still serves, but was OOM-killed soon after a start.
    OomKill,
    /// The pod serves nobody because of its size, so there is nothing to lose.
    Rescue,
    /// A ResourceQuota refuses another pod until this pod gives its growth back.
    GiveBack,
    /// A resize that the kubelet has not applied is taken back.
    CancelResize,
    EndBoost,
    /// The pod's node is being removed.
    Drain,
}

#[derive(Clone, Copy)]
pub(super) struct CauseRules {
    /// The budgets are `evictionTolerance` and `maxDisruptions`, and for a restart the PodDisruptionBudget.
    pub spends_budget: bool,
    pub unready_pods_spend_budget: bool,
    /// Whether replicas that a quota refuses count as down.
    pub counts_refused_replicas: bool,
    pub min_replicas: Option<MinReplicas>,
    pub during_rollouts: DuringRollouts,
    pub waits_for_a_window: bool,
    /// A quota need hold only what the replacement adds, so it may refuse that pod until the evicted one is gone.
    pub charges_only_growth: bool,
    /// Whether `plimsoll.dev/paused` and `plimsoll.dev/protected` forbid even a resize without a restart.
    pub pause_forbids_resizes: bool,
    /// Whether `safe-to-evict: "true"` lets a Job's pod go, as it does under cluster-autoscaler.
    pub honours_safe_to_evict: bool,
    /// The eviction is pointless unless the webhook sizes the replacement.
    pub is_for_a_new_size: bool,
}

/// The setting that says how many replicas a workload needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinReplicas {
    OfUpdater,
    OfScaleDown,
}

#[derive(Clone, Copy)]
pub(super) enum DuringRollouts {
    Waits,
    WaitsUnlessStalled,
    GoesAhead,
}

impl Cause {
    pub(super) fn rules(self) -> CauseRules {
        const UPDATE: CauseRules = CauseRules {
            spends_budget: true,
            unready_pods_spend_budget: true,
            counts_refused_replicas: true,
            min_replicas: Some(MinReplicas::OfUpdater),
            during_rollouts: DuringRollouts::Waits,
            waits_for_a_window: true,
            charges_only_growth: false,
            pause_forbids_resizes: true,
            honours_safe_to_evict: false,
            is_for_a_new_size: true,
        };
        // Undoing plimsoll's own change cannot wait for a rollout, which that change may be holding up.
        const UNDO: CauseRules = CauseRules { during_rollouts: DuringRollouts::GoesAhead, ..UPDATE };
        match self {
            Self::Update => UPDATE,
            Self::OomKill => CauseRules { waits_for_a_window: false, ..UPDATE },
            Self::Rescue => CauseRules {
                spends_budget: false,
                min_replicas: None,
                waits_for_a_window: false,
                charges_only_growth: true,
                ..UNDO
            },
            // The quota is full, and the refused replicas cannot come before this pod has given back.
            Self::GiveBack => {
                CauseRules { counts_refused_replicas: false, charges_only_growth: true, ..UNDO }
            }
            Self::CancelResize => UNDO,
            // Admission goes on boosting the pods of a paused workload, so boosts must go on ending too.
            Self::EndBoost => CauseRules { pause_forbids_resizes: false, ..UNDO },
            // An unready pod or a stalled rollout would otherwise keep its node for ever.
            Self::Drain => CauseRules {
                unready_pods_spend_budget: false,
                min_replicas: Some(MinReplicas::OfScaleDown),
                during_rollouts: DuringRollouts::WaitsUnlessStalled,
                honours_safe_to_evict: true,
                is_for_a_new_size: false,
                ..UPDATE
            },
        }
    }
}
