//! Finds out whether plimsoll's size is why the API server refuses a controller's pods.
//!
//! An admission policy does not say which field it objects to. So as a test, the controller's next pod is left as
//! written. If that pod is created, the size was the cause, and sizing pauses. If that pod is refused too, the
//! suspicion is cleared, and sizing continues.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::lessons::pause;
use crate::{
    cluster::Cluster,
    model::{FailedCreate, Name, Owner, OwnerKind, Pod, may_concern_size, refusal_cause, truncated},
    sizing::{self, Sizer},
    state::{PauseReason, SuspectedRefusal, UpdateRecord, Updates},
};

pub fn review(updates: &mut Updates, sizer: &Sizer, cluster: &Cluster, now: Timestamp) {
    let events = latest_events(cluster);
    let (refusals, published) = (refusals(cluster, &events, now), &cluster.stored().state.updates);
    let this_second = Timestamp::from_second(now.as_second()).unwrap_or(now);
    for (vpa, record) in &mut updates.vpas {
        for mut suspicion in std::mem::take(&mut record.suspicions) {
            let seen = published
                .suspicion(vpa, &suspicion.controller)
                .filter(|stored| stored.since == suspicion.since);
            suspicion.published = suspicion.published.or(seen.map(|_| now));
            let event = events.get(&suspicion.controller).copied();
            match evaluate(&mut suspicion, cluster, event, now) {
                Conclusion::Open => record.suspicions.push(suspicion),
                Conclusion::RetestIsDue if refusals.contains_key(&suspicion.controller) => {
                    let (since, published, cleared) = (this_second, None, None);
                    record.suspicions.push(SuspectedRefusal {
                        since,
                        published,
                        cleared,
                        is_retest: true,
                        ..suspicion
                    });
                }
                Conclusion::Over | Conclusion::RetestIsDue => {}
                Conclusion::SizeWasTheCause => pause_sizing(record, suspicion.words, now),
            }
        }
    }
    for (controller, (message, at)) in refusals {
        let Some(pod) = next_pod(cluster, controller) else { continue };
        let Some(vpa) = cluster.vpa_for(pod) else { continue };
        let record = updates.vpas.get(&vpa.key);
        let has_room = record.is_none_or(|record| record.suspicions.len() < MAX_PER_VPA);
        let is_new = updates.suspicion(&vpa.key, controller).is_none()
            && record.and_then(|record| record.size_refused_at).is_none_or(|confirmed| at > confirmed + LAG);
        // `sizer` does not know about a pause that has just begun, but `is_new` covers that case.
        let is_patched =
            || sizer.size(pod).is_ok_and(|sized| !sizing::changes(&sized.written, &sized.spec).is_empty());
        if has_room && is_new && is_patched() {
            let record = updates.record_of(vpa);
            (record.trial, record.proven) = (None, None);
            record.suspicions.push(SuspectedRefusal {
                controller: controller.clone(),
                revision: revision_of(cluster, controller),
                words: truncated(message, MAX_MESSAGE_BYTES).into(),
                since: this_second,
                published: None,
                cleared: None,
                is_retest: false,
            });
        }
    }
}

/// No test can run while every pod is left as written, but the result of an earlier test stays valid.
pub fn review_while_not_sizing(updates: &mut Updates, cluster: &Cluster, now: Timestamp) {
    let events = latest_events(cluster);
    for record in updates.vpas.values_mut() {
        record.suspicions.retain_mut(|suspicion| {
            let event = events.get(&suspicion.controller).copied();
            suspicion.cleared.is_some()
                && !matches!(evaluate(suspicion, cluster, event, now), Conclusion::Over)
        });
    }
}

enum Conclusion {
    Open,
    Over,
    RetestIsDue,
    SizeWasTheCause,
}

fn evaluate(
    suspicion: &mut SuspectedRefusal,
    cluster: &Cluster,
    event: Option<&FailedCreate>,
    now: Timestamp,
) -> Conclusion {
    let revision = revision_of(cluster, &suspicion.controller);
    if suspicion.revision != revision {
        // The refusals so far were about another pod template, so only a later refusal starts a new test.
        (suspicion.revision, suspicion.words, suspicion.cleared) = (revision, Name::default(), Some(now));
    }
    let pods = cluster.pods_of(&suspicion.controller);
    let created_since = |time: Timestamp| pods.iter().filter(move |pod| pod.created >= Some(time));
    let as_written =
        created_since(suspicion.since).filter(|pod| pod.annotations.get(Pod::SIZED_AT_ADMISSION).is_none());
    let has_recovered = next_pod(cluster, &suspicion.controller).is_none()
        || created_since(suspicion.cleared.map_or(suspicion.since, |cleared| cleared + LAG)).next().is_some()
            && (suspicion.cleared.is_some() || !suspicion.controller.kind.is_built_in());
    let event_after = |time: Timestamp| event.filter(|event| event.at >= Some(time + LAG));
    match (suspicion.cleared, as_written.filter_map(|pod| pod.created).min()) {
        // If the pod came only after a long refusal, someone has more likely fixed another cause. If the size was the
        // cause after all, the next sized pod is refused, and a new test gives a prompt result.
        (None, Some(created)) => {
            let came_promptly =
                suspicion.published.is_none_or(|published| created <= published + PROMPT_CREATION);
            if came_promptly && !suspicion.is_retest { Conclusion::SizeWasTheCause } else { Conclusion::Over }
        }
        _ if has_recovered => Conclusion::Over,
        (None, None) => {
            if let Some(event) = suspicion.published.and_then(event_after) {
                (suspicion.words, suspicion.cleared) = (event.message.clone(), Some(now));
            } else if now.duration_since(suspicion.since) >= MAX_TEST_TIME {
                suspicion.cleared = Some(now);
            }
            Conclusion::Open
        }
        (Some(cleared), _) => match event_after(cleared) {
            Some(event) if refusal_cause(&event.message) != refusal_cause(&suspicion.words) => {
                Conclusion::Over
            }
            _ if now.duration_since(cleared) >= RETEST_AFTER => Conclusion::RetestIsDue,
            _ => Conclusion::Open,
        },
    }
}

/// During a pause, only a pod that is being OOM-killed is sized, and only its memory. So a refusal during a pause shows
/// that even that change is refused.
fn pause_sizing(record: &mut UpdateRecord, message: Name, now: Timestamp) {
    record.refuses_memory_alone =
        record.pauses.get(&PauseReason::PodsRefused).is_some_and(|pause| !pause.is_over);
    record.size_refused_at = Some(now);
    pause(record, PauseReason::PodsRefused, message, now);
}

fn latest_events(cluster: &Cluster) -> BTreeMap<&Owner, &FailedCreate> {
    let mut events: Vec<_> = cluster.failed_creates().filter(|it| may_concern_size(&it.message)).collect();
    events.sort_by_key(|event| event.at);
    events.into_iter().map(|event| (&event.controller, &**event)).collect()
}

/// By controller, the message and the time of the API server's refusal. A ReplicaSet or ReplicationController reports
/// refused pods in its status, and every controller reports them in events.
fn refusals<'a>(
    cluster: &'a Cluster,
    events: &BTreeMap<&'a Owner, &'a FailedCreate>,
    now: Timestamp,
) -> BTreeMap<&'a Owner, (&'a Name, Timestamp)> {
    let sets = [OwnerKind::ReplicaSet, OwnerKind::ReplicationController];
    let sets = sets.into_iter().flat_map(|kind| cluster.workloads(kind));
    let from_status = sets.filter_map(|set| Some((&set.id, (set.refusal.as_ref()?, now))));
    let from_events =
        events.values().filter_map(|event| Some((&event.controller, (&event.message, event.at?))));
    let current = from_events.filter(|(controller, (_, at))| {
        now.duration_since(*at) < MAX_EVENT_AGE
            && cluster.pods_of(controller).iter().all(|pod| pod.created <= Some(*at))
    });
    from_status.filter(|(_, (message, _))| may_concern_size(message)).chain(current).collect()
}

/// An example of the controller's next pod, or `None` if the controller has all its replicas.
fn next_pod<'a>(cluster: &'a Cluster, controller: &Owner) -> Option<&'a Pod> {
    let live = cluster.pods_of(controller).iter().filter(|pod| pod.is_live()).count();
    let lacks_pods = cluster.workload(controller).is_none_or(|workload| live < workload.replicas as usize);
    cluster.example_pod(controller).filter(|_| lacks_pods)
}

fn revision_of(cluster: &Cluster, controller: &Owner) -> Option<Name> {
    cluster.workload(controller)?.revision().cloned()
}

/// Event times are in whole seconds, and another replica's cache may be a moment behind this replica's.
const LAG: SignedDuration = SignedDuration::from_secs(2);
/// A controller that keeps failing may report it only every five minutes.
const MAX_EVENT_AGE: SignedDuration = SignedDuration::from_mins(6);
/// plimsoll wakes the controller, so a pod that is admitted as written comes within this time.
const PROMPT_CREATION: SignedDuration = SignedDuration::from_mins(2);
/// Every controller has retried after this long, so if there is no new pod, a pod as written was refused too.
const MAX_TEST_TIME: SignedDuration = SignedDuration::from_mins(20);
const MAX_MESSAGE_BYTES: usize = 500;
/// A cleared suspicion is tested again, in case the refusal that cleared it was of a sized pod after all.
const RETEST_AFTER: SignedDuration = SignedDuration::from_hours(1);
const MAX_PER_VPA: usize = 8;
