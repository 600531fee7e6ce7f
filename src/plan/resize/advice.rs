//! What happens to a pod next and when, or what a person can do about it.

use super::{Hold, Standing, Verdict, not_in_place::NotInPlace};
use crate::{
    api::{UpdateMode, Vpa},
    config::{Period, Settings},
    gate::{Blocked, controls::PROTECTED},
    model::{ResizeState, rough_duration},
    sizing::Source,
};

impl Verdict {
    /// `None` if there is nothing to add to its reason.
    pub fn advice(&self, settings: &Settings) -> Option<String> {
        let next_pass = rough_duration(settings.updater.interval.duration().try_into().ok()?);
        let mut hold = match &self.decision {
            Ok(_) if settings.dry_run => {
                return Some("It is only reported until dryRun is turned off.".into());
            }
            Ok(_) => return Some(format!("That is done at the updater's next pass, within {next_pass}.")),
            Err(hold) => hold,
        };
        if let Hold::Lasting(cause, _) = hold {
            hold = cause;
        }
        match (hold, &self.postponed) {
            (Hold::Young { min_age: Period(age), .. }, _) => {
                let due = self.pod.started?.checked_add(*age).ok()?;
                Some(format!("It is old enough at {due:.0}."))
            }
            (Hold::Mode(_), _) if self.vpa.is_stand_in() => {
                Some("Give its workload one to have it sized.".into())
            }
            (Hold::Gate(Blocked::Paused(_)), _) => Some(format!("Remove {} to let it change.", Vpa::PAUSED)),
            (Hold::Gate(Blocked::Protected), _) => {
                Some(format!("Remove {PROTECTED}, or use an in-place mode, to let it change."))
            }
            (Hold::Gate(Blocked::Marked(mark)), _) => Some(format!(
                "Remove {}, or delete the pod, to let it change. Only a resize without a restart is made meanwhile.",
                mark.key
            )),
            (Hold::InDoubt(doubt), _) => {
                Some(format!("It may shrink once the VPA's condition {} has gone.", doubt.condition()))
            }
            (_, Some(_)) if settings.dry_run => {
                Some("Even then it is only reported, because dryRun is on.".into())
            }
            (_, Some(action)) if hold.standing() == Standing::Waiting => {
                let verb = if action.patch().is_some() { "resized" } else { "evicted" };
                Some(format!(
                    "Then it is {verb}, because {}; that is checked every {next_pass}.",
                    action.motive
                ))
            }
            _ => remedy(hold).map(Into::into),
        }
    }
}

fn remedy(hold: &Hold) -> Option<&'static str> {
    Some(match hold {
        Hold::Mode(UpdateMode::Off) => {
            "Set updateMode to InPlaceOrRecreate, Recreate or Initial to apply the recommendation."
        }
        Hold::Mode(_) => "It gets the new size when it is next created.",
        Hold::Unsized(_) => "Delete the pod to have its replacement sized now.",
        Hold::RightSize | Hold::SmallChange { .. } => "It changes once the recommendation has moved further.",
        Hold::Capped(cap) if matches!(cap.source, Source::Guaranteed { .. }) => {
            "To let it shrink, lower its size in the pod template, or write a request that is below its limit."
        }
        Hold::Capped(cap) if matches!(cap.source, Source::Doubt(_)) => "It may shrink once that has passed.",
        Hold::Capped(cap) if matches!(cap.source, Source::SizesItself) => {
            "Raise its memory limit in the pod template, or declare a fixed heap, to give it more."
        }
        Hold::Guaranteed | Hold::OnlyLowerLimit | Hold::ShrinkRefused(_) => {
            "It gets the new size when it is next created."
        }
        Hold::NotInPlace(NotInPlace::ContainerDown(_) | NotInPlace::Blocked(ResizeState::DidNotHelp, _)) => {
            "Delete the pod, or set updateMode to InPlaceOrRecreate. Its replacement gets more memory."
        }
        Hold::Capped(_) | Hold::WouldStarve { .. } => {
            "To let the pod reach its target, change the rule that the reason names."
        }
        Hold::Boosted => "The boost is taken back once it has been Ready for the boost's durationSeconds.",
        Hold::BoostStuck(_) => "Delete the pod, or remove the startupBoost, to be rid of it.",
        Hold::NotInPlace(_) => "Set updateMode to InPlaceOrRecreate to let it be evicted instead.",
        Hold::Unmeasured(_) => "Check that `kubectl top pod` shows it.",
        Hold::MemoryInUse { .. } => {
            "It is resized once its use has fallen, or gets the new size when it is next created."
        }
        Hold::EvictionRequirements => "Relax those, or use an in-place mode, to let it change.",
        Hold::Gate(blocked) => return remedy_at_the_gate(blocked),
        Hold::NoPlace { .. } | Hold::NoNodeCanCome(_) => {
            "It changes once a node has room for it; a lower maxAllowed would take less."
        }
        _ => return None,
    })
}

fn remedy_at_the_gate(blocked: &Blocked) -> Option<&'static str> {
    Some(match blocked {
        Blocked::Stalled(wait, _) => return remedy_at_the_gate(wait),
        Blocked::OutdatedRevision => "Finish the rollout, or delete the pod, to give it the new size.",
        Blocked::OutsideWindow(_) => "Until then only a change that restarts nothing is made.",
        Blocked::Rollout => "It is looked at again when the rollout has ended; see `kubectl rollout status`.",
        Blocked::Pdb { is_passing: false, .. } => "Add a replica, or loosen that budget, to let it go.",
        Blocked::SeveralPdbs(_) => "Narrow their selectors until only one selects it.",
        Blocked::QuotaFull(_) => "Raise that quota, or free some of it, to let it change.",
        _ => return None,
    })
}
