//! Reports the beginning and the undoing of a surge. Its end is reported like any other eviction.

use crate::{
    actors::LeaderContext,
    feed::ApiError,
    model::Pod,
    plan::{Outcome, Release, StrayPod},
    state::SurgeFailure,
};

pub fn report_release(
    context: &LeaderContext,
    release: &Release,
    outcome: Outcome,
    error: Option<&ApiError>,
) {
    let Release { pod, deadline, update, .. } = release;
    if let Some(error) = error {
        tracing::warn!(pod = %pod.key, %error, "a pod could not be released from its ReplicaSet");
        context.events.warning(
            &**pod,
            "SurgeFailed",
            format!("Pod could not be released from its ReplicaSet: {error}"),
        );
    } else if outcome == Outcome::Done {
        let why = match update {
            Some(update) => update.action.to_string(),
            None => format!("node {} is being removed.", pod.node.as_deref().unwrap_or_default()),
        };
        tracing::info!(pod = %pod.key, "began a surge: {why}");
        let message = format!(
            "Pod keeps running until its replacement is available, at the latest by {deadline:.0}: {why}"
        );
        context.events.normal_always(&**pod, "SurgeStarted", message);
    }
    count(outcome == Outcome::Done, "started");
    count(error.is_some(), "failed");
}

pub fn report_undo(
    context: &LeaderContext,
    pod: &Pod,
    stray: &StrayPod,
    cause: Option<&SurgeFailure>,
    outcome: Outcome,
    error: Option<&ApiError>,
) {
    let cause = cause.map_or_else(|| "no surge is under way for it".into(), ToString::to_string);
    let message = match (stray, error) {
        (_, Some(error)) => {
            tracing::warn!(pod = %pod.key, %error, "a surge could not be undone");
            return context.events.warning(
                pod,
                "SurgeFailed",
                format!("The surge could not be undone yet: {error}"),
            );
        }
        (StrayPod::Relabel(_), None) if outcome == Outcome::Done => {
            format!("Pod returns to its ReplicaSet, because {cause}.")
        }
        (StrayPod::Evict, None) if outcome == Outcome::Done => {
            "Pod was evicted, because its ReplicaSet is gone.".into()
        }
        _ => return,
    };
    tracing::warn!(pod = %pod.key, "undid a surge: {message}");
    context.events.warning(pod, "SurgeUndone", message);
    count(true, "undone");
}

pub fn count(has_happened: bool, result: &'static str) {
    metrics::counter!("plimsoll_surges_total", "result" => result).increment(has_happened.into());
}
