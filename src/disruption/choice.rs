//! What should be done for one pod, were it the only one.

use super::{
    Action, Hold, Means, Motive, Scene, Standing, boost,
    in_place::{self, Failure, NotInPlace},
    motive,
};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::Originals,
    model::{Field, Pod, Resize, ResizeState},
    sizing::{self, Untouched},
};

pub fn choose(scene: &Scene, vpa: &Vpa, pod: &Pod) -> Result<Action, Hold> {
    if pod.node.is_none() {
        return rescue(scene, vpa, pod);
    }
    match boost::take_back(scene, vpa, pod) {
        None => change_size(scene, vpa, pod),
        Some(Ok(action)) => Ok(action),
        Some(Err(Hold::Boosted)) if motive::quick_kills(scene, vpa, pod).next().is_none() => {
            Err(Hold::Boosted)
        }
        Some(Err(about_boost)) => change_size(scene, vpa, pod)
            .map_err(|hold| if hold.standing() == Standing::Content { about_boost } else { hold }),
    }
}

fn change_size(scene: &Scene, vpa: &Vpa, pod: &Pod) -> Result<Action, Hold> {
    let mode = vpa.mode();
    if matches!(mode, UpdateMode::Off | UpdateMode::Initial) {
        return Err(Hold::Mode(mode));
    }
    if let Some(resize) = pod.resize.as_deref().filter(|resize| !is_blocked(scene, vpa, pod, resize)) {
        return Err(Hold::Resizing(resize.state));
    }
    let mut cause = None::<NotInPlace>;
    if matches!(mode, UpdateMode::InPlace | UpdateMode::InPlaceOrRecreate) {
        match in_place::resize(scene, vpa, pod) {
            Ok(action) => return Ok(action),
            Err(Failure::Hold(hold)) => return Err(hold),
            Err(Failure::Impossible(why)) if mode == UpdateMode::InPlace => {
                return Err(Hold::NotInPlace(why));
            }
            Err(Failure::Impossible(why)) => cause = Some(why),
        }
    }
    let replacement = scene.once_started.size(pod).map_err(Hold::Untouched)?;
    let action = motive::assess(scene, vpa, pod, &boost::kept(pod, &replacement.spec), &replacement.caps)?;
    Ok(Action { means: Means::Evict(cause), ..action })
}

/// Whether waiting for the kubelet has lost its point.
fn is_blocked(scene: &Scene, vpa: &Vpa, pod: &Pod, resize: &Resize) -> bool {
    let timeouts = &scene.settings.updater.resize_timeouts;
    let patience = match resize.state {
        ResizeState::Infeasible => return true,
        ResizeState::Deferred if !pod.ready && motive::quick_kills(scene, vpa, pod).next().is_some() => {
            return true;
        }
        ResizeState::Deferred | ResizeState::Failing => timeouts.deferred,
        ResizeState::Asked | ResizeState::InProgress => timeouts.in_progress,
    };
    resize.since.is_some_and(|since| scene.now.duration_since(since) >= patience.0)
}

/// Nothing of such a pod has ever run, so even the modes that never evict have it recreated.
fn rescue(scene: &Scene, vpa: &Vpa, pod: &Pod) -> Result<Action, Hold> {
    if vpa.mode() == UpdateMode::Off {
        return Err(Hold::Mode(UpdateMode::Off));
    }
    if pod.unschedulable.is_none() || Originals::of(scene.cluster, pod) == Originals::default() {
        return Err(Hold::Unscheduled);
    }
    let next = match scene.at_admission.size(pod) {
        Ok(sized) => sized.spec,
        Err(Untouched::NoRecommendation) => scene.at_admission.written(pod).into(),
        Err(cause) => return Err(Hold::Untouched(cause)),
    };
    let changes = sizing::changes(&pod.spec, &next);
    let lead =
        changes.iter().find(|it| it.field == Field::Request && it.to < it.from).ok_or(Hold::Unscheduled)?;
    Ok(Action {
        motive: Motive::Stranded,
        lead: Some(lead.clone()),
        changes,
        difference: 0.0,
        means: Means::Evict(None),
    })
}
