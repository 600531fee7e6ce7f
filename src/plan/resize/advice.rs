//! Tells the user what will happen to a pod next and when, or what they can do about it.

use super::{PodVerdict, Severity, SkipReason, not_in_place::NotInPlace};
use crate::{
    api::UpdateMode,
    config::{Period, Settings},
    gate::{Blocked, controls::PROTECTED},
    model::{ResizeState, rough_duration},
    sizing::{CapSource, Untouched},
};

impl PodVerdict {
    /// `None` if there is nothing to add to the verdict's reason.
    pub fn advice(&self, settings: &Settings) -> Option<String> {
        let next_pass = rough_duration(settings.updater.interval.duration().try_into().ok()?);
        let mut skip_reason = match &self.decision {
            Ok(_) if settings.dry_run => {
                return Some("It is only reported until dryRun is turned off.".into());
            }
            Ok(_) => return Some(format!("That is done at the updater's next pass, within {next_pass}.")),
            Err(skip_reason) => skip_reason,
        };
        if let SkipReason::Lasting(cause, _) = skip_reason {
            skip_reason = cause;
        }
        match (skip_reason, &self.postponed) {
            (SkipReason::Young { min_age: Period(age), .. }, _) => {
                let due = self.pod.started?.checked_add(*age).ok()?;
                Some(format!("It is old enough at {due:.0}."))
            }
            (SkipReason::Mode(_), _) if self.vpa.is_stand_in() => {
                Some("Create a VPA for its workload to have it sized.".into())
            }
            (SkipReason::Mode(UpdateMode::Off), _) if self.vpa.is_generated() => Some(
                "To apply the recommendation, give its workload the label plimsoll.dev/mode=InPlaceOrRecreate.".into(),
            ),
            (SkipReason::Gate(Blocked::Paused(by)) | SkipReason::Untouched(Untouched::Restored(by)), _) => {
                Some(format!("{} to let it change.", by.remedy()))
            }
            (SkipReason::Gate(Blocked::OutsideWindow(_)), _) if settings.updater.windows_cover_resizes => {
                None
            }
            (SkipReason::Gate(Blocked::Protected), _) => {
                Some(format!("Remove {PROTECTED}, or use an in-place mode, to let it change."))
            }
            (SkipReason::Gate(Blocked::Marked(mark)), _) => Some(format!(
                "Remove {}, or delete the pod, to let it change. Only a resize without a restart is made meanwhile.",
                mark.key
            )),
            (SkipReason::LowConfidence(low_confidence), _) => Some(format!(
                "It may shrink once the VPA's condition {} has gone.",
                low_confidence.condition()
            )),
            (_, Some(_)) if settings.dry_run => {
                Some("Even then it is only reported, because dryRun is on.".into())
            }
            (_, Some(action)) if skip_reason.severity() == Severity::Waiting => {
                let verb = if action.patch().is_some() { "resized" } else { "evicted" };
                Some(format!(
                    "Then it is {verb}, because {}; that is checked every {next_pass}.",
                    action.update_reason
                ))
            }
            _ => remedy(skip_reason).map(Into::into),
        }
    }
}

fn remedy(skip_reason: &SkipReason) -> Option<&'static str> {
    Some(match skip_reason {
        SkipReason::Unscheduled => "If the proposed size is smaller, delete the pod to get one of that size.",
        SkipReason::Mode(UpdateMode::Off) => {
            "Set updateMode to InPlaceOrRecreate, Recreate or Initial to apply the recommendation."
        }
        SkipReason::Mode(_) => "It gets the new size when it is next created.",
        SkipReason::Unsized(_) => "Delete the pod to have its replacement sized now.",
        SkipReason::RightSize | SkipReason::SmallChange { .. } => {
            "It changes once the recommendation has moved further."
        }
        SkipReason::Capped(cap) if matches!(cap.source, CapSource::Guaranteed(_)) => {
            "To let it shrink sooner, lower its size in the pod template, or write a request that is below its limit."
        }
        SkipReason::Capped(cap) if matches!(cap.source, CapSource::LowConfidence(_)) => {
            "It may shrink once the recommendation has enough evidence behind it."
        }
        SkipReason::Capped(cap) if matches!(cap.source, CapSource::SizedFromLimit) => {
            "Raise its memory limit in the pod template, or declare a fixed heap, to give it more."
        }
        SkipReason::Guaranteed | SkipReason::OnlyLowerLimit | SkipReason::ShrinkRefused(_) => {
            "It gets the new size when it is next created."
        }
        SkipReason::NotInPlace(
            NotInPlace::ContainerDown(_) | NotInPlace::Blocked(ResizeState::DidNotHelp, _),
        ) => "Delete the pod, or set updateMode to InPlaceOrRecreate. Its replacement gets more memory.",
        // The user has asked for these.
        SkipReason::Capped(cap) if matches!(cap.source, CapSource::MinAllowed | CapSource::MaxAllowed) => {
            return None;
        }
        SkipReason::Capped(cap) if cap.source.ends_by_itself() => {
            "It may shrink further once that no longer holds."
        }
        SkipReason::Capped(_) | SkipReason::WouldStarve { .. } => {
            "To let the pod reach its target, change what holds it back."
        }
        SkipReason::Throttled(_) => {
            "Raise its CPU limit in the pod template, or remove that limit, to end the throttling."
        }
        SkipReason::NotRestored(_) => "Delete the pod. Its replacement gets the written size.",
        SkipReason::SignalsUnavailable => "The VPA's condition SignalsUnavailable says how to get them.",
        SkipReason::Boosted => "The boost ends once the pod has been Ready for the boost's durationSeconds.",
        SkipReason::BoostStuck(_) => "Delete the pod, or remove the startupBoost, to end the boost.",
        SkipReason::NotInPlace(_) => "Set updateMode to InPlaceOrRecreate to let it be evicted instead.",
        SkipReason::Unmeasured(_) => "Check that `kubectl top pod` shows the pod.",
        SkipReason::MemoryInUse { .. } => {
            "It is resized once its use has fallen, or gets the new size when it is next created."
        }
        SkipReason::EvictionRequirements => {
            "Relax the evictionRequirements, or use an in-place mode, to let it change."
        }
        SkipReason::NoRoomToSurge => {
            "It changes once a node has room for a second pod. To accept downtime instead, set the VPA's updatePolicy.minReplicas to 1."
        }
        SkipReason::Gate(blocked) => return remedy_for_gate(blocked),
        SkipReason::NoPlace { .. } | SkipReason::NoNodeCanCome(_) => {
            "It changes once a node can take it. If it grows toward its target, a lower maxAllowed would help."
        }
        _ => return None,
    })
}

fn remedy_for_gate(blocked: &Blocked) -> Option<&'static str> {
    Some(match blocked {
        Blocked::Stalled(wait, _) => return remedy_for_gate(wait),
        Blocked::OutdatedRevision => "Finish the rollout, or delete the pod, to give it the new size.",
        Blocked::OutsideWindow(_) => "Until then only a change that restarts nothing is made.",
        Blocked::Rollout => "It is looked at again when the rollout has ended; see `kubectl rollout status`.",
        Blocked::Pdb { is_temporary: false, .. } => {
            "Add a replica, or loosen that budget, to allow the eviction."
        }
        Blocked::SeveralPdbs(_) => "Narrow the budgets' selectors until only one budget selects the pod.",
        Blocked::QuotaFull(_) => "Raise that quota, or free some of it, to let it change.",
        _ => return None,
    })
}
