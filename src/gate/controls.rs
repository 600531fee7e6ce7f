//! The checks that look at one pod alone: what annotations and settings forbid, and back-offs after earlier
//! failures.

use super::{
    Blocked, Inputs, Request,
    budget::is_long_unready,
    cause::NewerTemplate,
    marks::{NoEvictionMark, SAFE_TO_EVICT},
    surge,
};
use crate::{
    api::Vpa,
    cluster::{Cluster, Originals, Switch},
    model::{OwnerKind, Pod},
    state::PauseReason,
};

pub const PROTECTED: &str = "plimsoll.dev/protected";

type Check = fn(Inputs, Request) -> Result<(), Blocked>;

/// Every reason from this module that blocks the request. The checks run lazily.
pub fn blocks(inputs: Inputs, request: Request) -> impl Iterator<Item = Blocked> {
    let checks: [Check; 9] = [
        check_pause,
        check_marks,
        check_job,
        check_replacement,
        check_window,
        check_back_offs,
        check_surges,
        check_webhook_works,
        check_node_stays,
    ];
    checks.into_iter().filter_map(move |check| check(inputs, request).err())
}

/// Fails if the pod's updates are paused, or the pod is protected.
pub fn check_not_paused(
    Inputs { cluster, settings, .. }: Inputs,
    vpa: Option<&Vpa>,
    pod: &Pod,
) -> Result<(), Blocked> {
    match cluster.switched_on(Switch::Paused, settings, vpa, pod) {
        Some(by) => Err(Blocked::Paused(by)),
        None if pod.annotations.is_set(PROTECTED) => Err(Blocked::Protected),
        None => Ok(()),
    }
}

fn check_pause(inputs: Inputs, request: Request) -> Result<(), Blocked> {
    match request.disrupts() || request.cause.rules().pause_forbids_resizes {
        true => check_not_paused(inputs, request.vpa, request.pod),
        false => Ok(()),
    }
}

fn check_marks(inputs: Inputs, request: Request) -> Result<(), Blocked> {
    let mark = request.disrupts().then(|| NoEvictionMark::on(request.pod, inputs.now)).flatten();
    mark.map_or(Ok(()), |mark| Err(Blocked::Marked(mark)))
}

fn check_job(Inputs { cluster, settings, .. }: Inputs, request: Request) -> Result<(), Blocked> {
    let is_allowed = !request.disrupts()
        || settings.updater.evict_job_pods
        || (request.cause.rules().honours_safe_to_evict
            && request.pod.annotations.get(SAFE_TO_EVICT) == Some("true"))
        || !is_job_like(cluster, request.pod);
    if is_allowed { Ok(()) } else { Err(Blocked::Job) }
}

/// Whether the pod does work that an eviction would lose: it belongs to a Job, or to a custom controller that lets it
/// run to completion.
pub(super) fn is_job_like(cluster: &Cluster, pod: &Pod) -> bool {
    let has_custom_controller = pod.controller.as_ref().is_some_and(|owner| !owner.kind.is_built_in());
    (has_custom_controller && pod.spec.runs_to_completion)
        || cluster.controllers(pod).any(|owner| owner.kind == OwnerKind::Job)
}

/// Fails if the replacement would come from a newer template, be refused, or miss the webhook. A drain or a rescue can
/// accept a newer template, unless that template's pods fail.
fn check_replacement(Inputs { cluster, now, .. }: Inputs, request: Request) -> Result<(), Blocked> {
    let pod = request.pod;
    let Some(controller) = pod.controller.as_deref().filter(|_| request.is_eviction()) else { return Ok(()) };
    if let Some(workload) = cluster.workload(controller).filter(|workload| workload.pod_is_outdated(pod)) {
        let is_failing = |pod: &Pod| is_long_unready(pod, now) || (!pod.ready && !pod.restarts.is_empty());
        let mut current =
            cluster.replicas_of(pod).filter(|sibling| sibling.is_live() && workload.pod_is_current(sibling));
        let is_accepted = match request.cause.rules().newer_template {
            NewerTemplate::Refused => false,
            NewerTemplate::AcceptedInARollout => workload.is_replacing_pods,
            NewerTemplate::Accepted => true,
        };
        if !is_accepted {
            return Err(Blocked::OutdatedRevision);
        } else if let Some(failing) = current.find(|sibling| is_failing(sibling)) {
            return Err(Blocked::NewRevisionFails(failing.key.name.clone()));
        }
    }
    let Some(vpa) = request.vpa else { return Ok(()) };
    if let Some(suspicion) =
        cluster.updates().suspicion(&vpa.key, controller).filter(|suspicion| !suspicion.words.is_empty())
    {
        return Err(Blocked::ReplacementRefused(suspicion.words.clone()));
    }
    let fault = cluster.webhook_skips(pod).or_else(|| cluster.webhook_may_skip(pod));
    let fault = fault.filter(|_| request.cause.rules().needs_webhook);
    // If a pod is only being moved and has its written size, its replacement does not need the webhook.
    let matters =
        || request.cause.rules().is_for_a_new_size || Originals::of(cluster, pod) != Originals::default();
    fault.filter(|_| matters()).map_or(Ok(()), |fault| Err(Blocked::WebhookSkips(fault)))
}

fn check_window(Inputs { settings, now, .. }: Inputs, request: Request) -> Result<(), Blocked> {
    let rules = request.cause.rules();
    let is_covered =
        request.disrupts() || (settings.updater.windows_cover_resizes && rules.pause_forbids_resizes);
    let waits = is_covered && rules.waits_for_a_window;
    let opens = waits.then(|| settings.updater.closed_until(now)).flatten();
    opens.map_or(Ok(()), |opens| Err(Blocked::OutsideWindow(Box::new(opens))))
}

fn check_back_offs(Inputs { cluster, .. }: Inputs, request: Request) -> Result<(), Blocked> {
    let pause_reasons: &[_] = match request.is_eviction() {
        false => &[PauseReason::ResizeRefused],
        true if request.cause.rules().is_for_a_new_size => {
            &[PauseReason::CameBackUnchanged, PauseReason::EvictionRefused]
        }
        // A drain has its own retries after a refused eviction, but it also relies on predicting the replacement's
        // size.
        true => &[PauseReason::CameBackUnchanged],
    };
    let Some(vpa) = request.vpa else { return Ok(()) };
    let pause = pause_reasons
        .iter()
        .find_map(|pause_reason| Some((*pause_reason, cluster.updates().pause(&vpa.key, *pause_reason)?)));
    pause.map_or(Ok(()), |(pause_reason, pause)| Err(Blocked::BackedOff(pause_reason, pause.clone())))
}

/// If a surge's new pod has failed, an eviction's replacement would fail too, and the old pod would be gone.
fn check_surges(inputs: Inputs, request @ Request { pod, cause, .. }: Request) -> Result<(), Blocked> {
    if !(request.disrupts() && cause.rules().may_surge) {
        return Ok(());
    } else if let Some(old) = surge::old_pod(inputs, pod) {
        return Err(Blocked::Surging(old.clone()));
    }
    let undone = surge::back_off(inputs, request)
        .filter(|undone| request.is_eviction() && pod.ready && undone.blocks_evictions());
    undone.map_or(Ok(()), |undone| Err(Blocked::SurgeUndone(undone.clone().into())))
}

fn check_webhook_works(inputs: Inputs, request: Request) -> Result<(), Blocked> {
    let matters = request.is_eviction() && request.vpa.is_some() && request.cause.rules().needs_webhook;
    let failure = inputs.webhook_failure.filter(|_| matters);
    failure.map_or(Ok(()), |failure| Err(Blocked::WebhookDown(failure.into())))
}

/// A pod that is about to be drained is not worth a resize.
fn check_node_stays(Inputs { cluster, .. }: Inputs, request: Request) -> Result<(), Blocked> {
    let node =
        request.pod.node.as_ref().filter(|_| !request.is_eviction()).and_then(|name| cluster.node(name));
    let leaving = node.filter(|node| node.has_drain_taint());
    leaving.map_or(Ok(()), |node| Err(Blocked::NodeLeaving(node.name.clone())))
}
