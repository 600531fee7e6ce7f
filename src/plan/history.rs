//! Describes the planner's changes to pods for the history, and finds in the cluster how each of them ended.

use jiff::{SignedDuration, Timestamp};

use super::{PodEffect, Update};
use crate::{
    api::Vpa,
    cluster::{Cluster, Originals},
    config::Settings,
    gate::budget::Budget,
    model::{Key, Name, Owner, OwnerKind, Pod, ResizeState, joined, rough_duration},
    sizing::{self, CAPS_ANNOTATION, Change},
    state::{ChangeKind, ChangeOutcome, History, PastChange, PutBack},
};

/// `failure` is the API server's error. `None` if the effect changes no size and evicts no pod.
pub fn of_effect(
    cluster: &Cluster,
    effect: &PodEffect,
    failure: Option<String>,
    now: Timestamp,
) -> Option<PastChange> {
    let change = match effect {
        PodEffect::EndSurge(..) | PodEffect::UndoSurge(..) | PodEffect::WakeController(_) => return None,
        PodEffect::BeginSurge(release) => {
            let change = of_effect(cluster, &release.eviction(), None, now)?;
            PastChange { message: format!("{}; the new pod starts first", change.message).into(), ..change }
        }
        PodEffect::Update(Update { action, .. }) if action.changes.is_empty() => return None,
        PodEffect::Drain(pod) => PastChange {
            reason: "Drain".into(),
            message: format!("node {} is being removed", pod.node.as_deref()?).into(),
            ..of_pod(cluster.replicating_controller(pod)?, pod, ChangeKind::Eviction, &[], now)
        },
        PodEffect::Update(Update { pod, vpa, action }) => {
            let kind = if action.patch().is_some() { ChangeKind::Resize } else { ChangeKind::Eviction };
            let role = if action.is_canary { "; it shrinks first, as the canary" } else { "" };
            PastChange {
                reason: action.update_reason.label().into(),
                message: format!("{}{role}", action.update_reason).into(),
                is_shrink: action.falls(pod).next().is_some(),
                ..of_pod(&vpa.target, pod, kind, &action.changes, now)
            }
        }
    };
    Some(match failure {
        Some(error) => PastChange { outcome: ChangeOutcome::Failed, detail: error.into(), ..change },
        None => change,
    })
}

/// The size that the webhook gave the VPA's newest pod, unless the history has that size as its latest for new pods.
pub fn of_admission(cluster: &Cluster, history: &History, vpa: &Vpa, now: Timestamp) -> Option<PastChange> {
    let pod = cluster.pods_under(vpa).max_by_key(|pod| pod.created)?;
    let created = pod.created.filter(|created| now.duration_since(*created) < MAX_ADMISSION_AGE)?;
    let is_as_admitted = pod.annotations.get(Pod::SIZED_AT_ADMISSION).is_some()
        && pod.resized_at().is_none()
        && pod.resize.is_none();
    let changes = sizing::changes(&Originals::of(cluster, pod).restore(&pod.spec), &pod.spec);
    let caps = pod.annotations.get(CAPS_ANNOTATION).map(|caps| format!("; {caps}")).unwrap_or_default();
    let change = PastChange {
        reason: "Admission".into(),
        message: format!("the VPA {} sizes new pods{caps}", vpa.key.name).into(),
        outcome: ChangeOutcome::Done,
        ..of_pod(&vpa.target, pod, ChangeKind::Admission, &changes, created)
    };
    let latest = history
        .0
        .iter()
        .rfind(|earlier| earlier.action == ChangeKind::Admission && earlier.has_the_subject_of(&change));
    let is_news =
        latest.is_none_or(|latest| latest.at <= created && !change.change.starts_with(&*latest.change));
    (is_as_admitted && is_news && !changes.is_empty()).then_some(change)
}

fn of_pod(workload: &Owner, pod: &Pod, action: ChangeKind, changes: &[Change], at: Timestamp) -> PastChange {
    let describe = |Change { container, resource, field, from, to, .. }: &Change| {
        let [from, to] = [from, to]
            .map(|value| value.map_or("none".into(), |value| resource.roughly(resource.amount(value))));
        format!("{container} {resource} {} {from} -> {to}", field.name())
    };
    PastChange {
        pods: vec![pod.key.name.clone()],
        change: joined(changes.iter().map(describe), ", ").into(),
        ..PastChange::new(action, workload.kind.name(), workload.key.clone(), at)
    }
}

/// Marks the shrinks of a workload since `began` as undone.
pub fn note_put_back(history: &mut History, workload: &Owner, began: Timestamp, put_back: &PutBack) {
    let shrinks = history
        .0
        .iter_mut()
        .filter(|change| change.is_shrink && change.at >= began && change.is_about(workload));
    for change in shrinks.filter(|change| change.outcome != ChangeOutcome::Failed) {
        (change.outcome, change.detail) =
            (ChangeOutcome::Undone, format!("a fault followed it: {}", put_back.cause()).into());
    }
}

/// Marks each stuck resize that a later change of the same pod replaces as undone.
pub fn note_replaced(history: &mut History, later: &PastChange) {
    let is_stuck =
        |change: &&mut PastChange| change.outcome == ChangeOutcome::UnderWay && !change.detail.is_empty();
    for change in history.0.iter_mut().filter(is_stuck) {
        if change.has_the_subject_of(later) && later.pods.iter().any(|pod| change.pods.contains(pod)) {
            (change.outcome, change.detail) =
                (ChangeOutcome::Undone, format!("{}, so a later change replaced it", change.detail).into());
        }
    }
}

/// Updates the outcome of the changes that are under way. Returns whether any has changed.
pub fn settle(history: &mut History, cluster: &Cluster, settings: &Settings, now: Timestamp) -> bool {
    let mut is_changed = false;
    let is_open = |change: &&mut PastChange| {
        change.outcome == ChangeOutcome::UnderWay && now.duration_since(change.at) >= CACHE_LAG
    };
    for change in history.0.iter_mut().filter(is_open) {
        let undone = cluster.state().surges.undone.get(&change.key);
        if let Some(undone) =
            undone.filter(|undone| undone.at >= change.at && is_surge_of(change, &undone.pod))
        {
            (change.outcome, change.detail, is_changed) =
                (ChangeOutcome::Undone, undone.cause.to_string().into(), true);
            continue;
        }
        let wait = match change.action {
            ChangeKind::Resize => resize_wait(cluster, change),
            _ => eviction_wait(cluster, settings, change, now).then(String::new),
        };
        let (outcome, detail) = match wait.as_deref() {
            None => (ChangeOutcome::Done, String::new()),
            Some("") if now.duration_since(change.at) >= MAX_WAIT => {
                (ChangeOutcome::Failed, format!("it had not finished after {}", rough_duration(MAX_WAIT)))
            }
            Some(cause) if now.duration_since(change.at) >= MAX_WAIT => (ChangeOutcome::Failed, cause.into()),
            Some(cause) => (ChangeOutcome::UnderWay, cause.into()),
        };
        is_changed |= (outcome, &*detail) != (change.outcome, &*change.detail);
        (change.outcome, change.detail) = (outcome, detail.into());
    }
    is_changed
}

/// What a resize is stuck on, which is empty if it is simply in progress. `None` once it has been applied.
fn resize_wait(cluster: &Cluster, change: &PastChange) -> Option<String> {
    let pods = change
        .pods
        .iter()
        .filter_map(|name| cluster.pod(&Key::new(change.key.namespace.clone(), name.clone())));
    let cause = |state| match state {
        ResizeState::Asked | ResizeState::InProgress => "",
        ResizeState::Deferred => "the node had no room",
        ResizeState::Infeasible => "the kubelet found it infeasible",
        ResizeState::Failing => "the kubelet met an error",
        ResizeState::DidNotHelp => "the container was still OOM-killed",
    };
    let (cause, pod) =
        pods.filter_map(|pod| Some((cause(pod.resize.as_ref()?.state), &pod.key.name))).max()?;
    Some(if change.pods.len() > 1 && !cause.is_empty() {
        format!("for pod {pod}, {cause}")
    } else {
        cause.into()
    })
}

/// Whether the workload still lacks Ready replicas. A custom resource is not watched, so its evictions count as done.
fn eviction_wait(cluster: &Cluster, settings: &Settings, change: &PastChange, now: Timestamp) -> bool {
    let kind = OwnerKind::BUILT_IN.into_iter().find(|kind| kind.name() == &*change.kind);
    let surge = cluster.state().surges.under_way.get(&change.key);
    surge.is_some_and(|surge| is_surge_of(change, &surge.target.pod))
        || kind.is_some_and(|kind| {
            Budget::new(cluster, settings, &Owner { kind, key: change.key.clone() }, now).down() > 0
        })
}

fn is_surge_of(change: &PastChange, pod: &Name) -> bool {
    change.action == ChangeKind::Eviction && change.pods.contains(pod)
}

const MAX_ADMISSION_AGE: SignedDuration = SignedDuration::from_mins(10);
const CACHE_LAG: SignedDuration = SignedDuration::from_secs(3);
const MAX_WAIT: SignedDuration = SignedDuration::from_hours(1);
