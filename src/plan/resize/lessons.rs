//! Finds the outcome of earlier resizes and evictions in the cluster, and pauses those that do not help.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{handover, suspicions};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    gate::budget::{self, Budget},
    model::{Key, Name, Pod, PodSpec, Quantity, ResizeState, Resource, exponential_backoff},
    sizing::Sizer,
    state::{DisruptedPods, EvictionTrial, Pause, PauseReason, UpdateRecord, Updates},
};

pub fn learn(updates: &mut Updates, cluster: &Cluster, settings: &Settings, now: Timestamp) {
    let (sizer, kept) =
        (Sizer::new(cluster, settings), handover::hand_on_shrinks(updates, cluster, settings, now));
    updates.vpas.retain(|key, record| {
        let Some(vpa) = cluster.vpa(key).filter(|vpa| record.is_about(vpa)) else {
            return kept.contains(key);
        };
        expire_record(record, vpa, now);
        check_trial(record, cluster, &sizer, vpa, now);
        record.under_way =
            record.under_way.and_then(|pods| still_under_way(pods, cluster, settings, vpa, now));
        record.reserved_room.retain(|name, room| {
            let pod = cluster.pod(&Key::new(key.namespace.clone(), name.clone()));
            pod.is_none_or(|pod| !pod.is_live()) && now.duration_since(room.at) < MAX_WAIT
        });
        !record.is_empty()
    });
    updates.moving.retain(|workload, DisruptedPods { at, pods }| {
        *pods = Budget::new(cluster, settings, workload, now).down().min(*pods);
        *pods > 0 && now.duration_since(*at) < MAX_WAIT
    });
    if !settings.dry_run && cluster.upstream(settings, now).is_none() {
        suspicions::review(updates, &sizer, cluster, now);
    } else {
        suspicions::review_while_not_sizing(updates, cluster, now);
    }
}

/// Begins a pause, unless one is in force for this reason. Each pause is twice as long as the last for that reason.
pub fn pause(record: &mut UpdateRecord, pause_reason: PauseReason, evidence: Name, now: Timestamp) {
    let (first, longest) = match pause_reason {
        PauseReason::EvictionRefused | PauseReason::ResizeRefused => (1, 30),
        PauseReason::CameBackUnchanged | PauseReason::RoomTaken => (10, DAY_IN_MINUTES),
        PauseReason::PodsRefused => (60, DAY_IN_MINUTES),
    };
    let earlier = record.pauses.get(&pause_reason);
    if earlier.is_none_or(|pause| pause.is_over) {
        let count = earlier.map_or(0, |pause| pause.count);
        let length =
            exponential_backoff(SignedDuration::from_mins(first), count, SignedDuration::from_mins(longest));
        let until = now.checked_add(length).unwrap_or(now);
        record.pauses.insert(
            pause_reason,
            Pause { until, is_over: false, count: count.saturating_add(1), evidence, pod: None },
        );
    }
}

/// Whether a pod still has the request or limit that the trial's evictions were meant to change.
pub fn has_old_value(trial: &EvictionTrial, pod: &Pod) -> bool {
    let is_boosted = trial.resource == Resource::Cpu && pod.is_boosted(&trial.container);
    // A pod whose resize did not help counts as having its old size again, but it is not an unchanged replacement.
    let did_not_help = pod.resize.as_ref().is_some_and(|resize| resize.state == ResizeState::DidNotHelp);
    !is_boosted && !did_not_help && has_value(trial, pod.applied())
}

/// A difference of up to 1% is no change. A share of a quota can differ by that little from one pod to the next.
fn has_value(trial: &EvictionTrial, spec: &PodSpec) -> bool {
    let is_same = |value: Option<Quantity>| match value.zip(trial.value) {
        Some((new, old)) => (new.millis() - old.millis()).abs() * 100 <= old.millis(),
        None => value == trial.value,
    };
    spec.running().any(|container| {
        container.name == trial.container && is_same(container.resources[trial.field].get(trial.resource))
    })
}

fn expire_record(record: &mut UpdateRecord, vpa: &Vpa, now: Timestamp) {
    let is_edited = record.spec_hash.replace(vpa.spec_hash).is_some_and(|earlier| earlier != vpa.spec_hash);
    for pause in record.pauses.values_mut() {
        if is_edited {
            (pause.until, pause.count) = (pause.until.min(now), 0);
        }
        pause.is_over = now >= pause.until;
    }
    record.pauses.retain(|_, pause| now.duration_since(pause.until).as_mins() < DAY_IN_MINUTES);
    record.refuses_memory_alone &=
        record.pauses.get(&PauseReason::PodsRefused).is_some_and(|pause| !pause.is_over);
    record.size_refused_at.take_if(|at| now.duration_since(*at) >= MAX_WAIT);
    record.proven.take_if(|proven| now.duration_since(*proven) >= MAX_WAIT);
}

/// Checks whether evicted pods came back with a new size. If more pods have the old value than were left after the
/// evictions, admission is not sizing them, whatever the cause. Counting pods needs neither their names nor a clock
/// that is shared with the API server.
fn check_trial(record: &mut UpdateRecord, cluster: &Cluster, sizer: &Sizer, vpa: &Vpa, now: Timestamp) {
    let Some(trial) = record.trial.take() else { return };
    let alike: Vec<_> = cluster.pods_under(vpa).filter(|pod| has_old_value(&trial, pod)).collect();
    let wanted = cluster.workload(&vpa.target).map_or(usize::MAX, |it| it.replicas as usize).min(trial.pods);
    if let Some(newest) = alike.iter().max_by_key(|pod| pod.created).filter(|_| alike.len() > trial.alike) {
        // The recommendation may have returned to the old value in the meantime.
        if !has_value(&trial, &sizer.admitted_spec(newest)) {
            record.proven = None;
            pause(record, PauseReason::CameBackUnchanged, newest.key.name.clone(), now);
        }
    } else if cluster.pods_under(vpa).count() < wanted {
        let is_leaving = cluster.pods_of(&vpa.target).iter().any(|pod| pod.is_stopping_in_time(now));
        record.trial = Some(trial).filter(|trial| is_leaving || now.duration_since(trial.at) < MAX_WAIT);
    } else if record.pauses.get(&PauseReason::PodsRefused).is_none_or(|pause| pause.is_over) {
        record.proven = Some(now);
        record.pauses.remove(&PauseReason::CameBackUnchanged);
    }
}

fn still_under_way(
    DisruptedPods { at, pods }: DisruptedPods,
    cluster: &Cluster,
    settings: &Settings,
    vpa: &Vpa,
    now: Timestamp,
) -> Option<DisruptedPods> {
    let members = cluster.pods_of(&vpa.target);
    let mut workloads: BTreeSet<_> =
        members.iter().filter_map(|pod| budget::budget_owner(cluster, pod)).collect();
    workloads.extend(workloads.is_empty().then_some(&vpa.target));
    let down = workloads
        .into_iter()
        .map(|workload| Budget::new(cluster, settings, workload, now).down())
        .fold(0, u32::saturating_add);
    (down > 0 && now.duration_since(at) < MAX_WAIT).then_some(DisruptedPods { at, pods: pods.min(down) })
}

const DAY_IN_MINUTES: i64 = 24 * 60;
/// After this long, a pod that has not come back no longer holds up other pods.
const MAX_WAIT: SignedDuration = SignedDuration::from_hours(1);
