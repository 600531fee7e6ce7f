//! Why a pod is to be changed, and how the gate's checks differ by that cause.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The pod should have another size.
    Update,
    /// The pod still serves, but was OOM-killed soon after a start.
    OomKill,
    /// The pod is down because of its size, so disrupting it loses nothing.
    Rescue,
    /// A ResourceQuota refuses another pod until this pod gives its growth back.
    GiveBack,
    /// A resize that the kubelet has not applied is reverted.
    CancelResize,
    /// The pod's start-up CPU boost is over.
    EndBoost,
    /// A shrink did harm, and the pod gets its earlier size back.
    PutBack,
    /// The user has asked for the pod's written size.
    Restore,
    /// A restore of a pod that is down under a limit which plimsoll has lowered.
    RestoreAsRescue,
    /// The pod's node is being removed.
    Drain,
    /// The pod is the old pod of a surge, whose new pod is available. The other checks were made when the surge began.
    EndSurge,
}

#[derive(Clone, Copy)]
pub(super) struct CauseRules {
    /// Whether the change counts against `evictionTolerance` and `maxDisruptions`, and for a restart also against
    /// the PodDisruptionBudget.
    pub spends_budget: bool,
    pub unready_pods_spend_budget: bool,
    /// Whether replicas that a quota refuses count as down.
    pub counts_refused_replicas: bool,
    pub min_replicas: Option<MinReplicas>,
    /// Whether a workload's only pod is replaced by a surge.
    pub may_surge: bool,
    pub during_rollouts: DuringRollouts,
    pub waits_for_a_window: bool,
    /// Whether a quota needs room only for the replacement's growth. The quota may then refuse the replacement
    /// until the evicted pod is gone.
    pub charges_only_growth: bool,
    /// Whether a pause, `plimsoll.dev/protected` and `updater.windowsCoverResizes` can forbid even a resize without a
    /// restart.
    pub pause_forbids_resizes: bool,
    /// Whether `safe-to-evict: "true"` allows evicting a Job's pod, as it does under cluster-autoscaler.
    pub honours_safe_to_evict: bool,
    /// Whether the purpose of the eviction is a new size.
    pub is_for_a_new_size: bool,
    pub newer_template: NewerTemplate,
    /// Whether a replacement would get the wrong size without the webhook.
    pub needs_webhook: bool,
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
    /// A rollout is at rest if it is paused, has stalled, or has long made no step.
    WaitsUnlessAtRest,
    GoesAhead,
}

/// Whether a pod may be evicted although its replacement would come from a newer template.
#[derive(Clone, Copy)]
pub(super) enum NewerTemplate {
    Refused,
    /// Only if the controller means to replace the pod too, which is not so under `OnDelete`.
    AcceptedInARollout,
    Accepted,
}

impl Cause {
    /// Whether a size that did harm, or that the user no longer wants, is taken back from a pod that still serves.
    pub fn is_undo(self) -> bool {
        matches!(self, Self::PutBack | Self::Restore)
    }

    pub(super) fn rules(self) -> CauseRules {
        const UPDATE: CauseRules = CauseRules {
            spends_budget: true,
            unready_pods_spend_budget: true,
            counts_refused_replicas: true,
            min_replicas: Some(MinReplicas::OfUpdater),
            may_surge: true,
            during_rollouts: DuringRollouts::Waits,
            waits_for_a_window: true,
            charges_only_growth: false,
            pause_forbids_resizes: true,
            honours_safe_to_evict: false,
            is_for_a_new_size: true,
            newer_template: NewerTemplate::Refused,
            needs_webhook: true,
        };
        // Undoing plimsoll's own change cannot wait for a rollout, which that change may be holding up.
        const IGNORES_ROLLOUTS: CauseRules =
            CauseRules { during_rollouts: DuringRollouts::GoesAhead, ..UPDATE };
        // The size that is to be undone may be why pods are unready.
        const UNDO: CauseRules =
            CauseRules { waits_for_a_window: false, unready_pods_spend_budget: false, ..IGNORES_ROLLOUTS };
        match self {
            Self::Update => UPDATE,
            Self::PutBack => UNDO,
            Self::Restore => CauseRules { needs_webhook: false, ..UNDO },
            Self::RestoreAsRescue => CauseRules { needs_webhook: false, ..Self::Rescue.rules() },
            Self::OomKill => CauseRules { waits_for_a_window: false, ..UPDATE },
            Self::Rescue => CauseRules {
                spends_budget: false,
                min_replicas: None,
                may_surge: false,
                waits_for_a_window: false,
                charges_only_growth: true,
                // A StatefulSet's rollout waits for ever for a pod that is down.
                newer_template: NewerTemplate::AcceptedInARollout,
                ..IGNORES_ROLLOUTS
            },
            // The quota is full, so the refused replicas cannot be created until this pod has shrunk.
            Self::GiveBack => CauseRules {
                counts_refused_replicas: false,
                may_surge: false,
                charges_only_growth: true,
                ..IGNORES_ROLLOUTS
            },
            Self::CancelResize => IGNORES_ROLLOUTS,
            Self::EndSurge => CauseRules {
                is_for_a_new_size: false,
                newer_template: NewerTemplate::Accepted,
                needs_webhook: false,
                ..Self::Rescue.rules()
            },
            // Admission still boosts the new pods of a paused workload, so those boosts must still end.
            Self::EndBoost => CauseRules { pause_forbids_resizes: false, ..IGNORES_ROLLOUTS },
            // Without these exceptions, an unready pod or a rollout at rest would block the node's removal for
            // ever.
            Self::Drain => CauseRules {
                unready_pods_spend_budget: false,
                min_replicas: Some(MinReplicas::OfScaleDown),
                during_rollouts: DuringRollouts::WaitsUnlessAtRest,
                honours_safe_to_evict: true,
                is_for_a_new_size: false,
                newer_template: NewerTemplate::Accepted,
                ..UPDATE
            },
        }
    }
}
