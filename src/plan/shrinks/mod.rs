//! The operation that watches a shrink. One pod, the canary, shrinks first. The other pods follow once the canary has
//! done well for `updater.canaryPeriod`, and a shrink that does harm is put back.
//!
//! `resize::canaries` chooses the canary, and `harm` judges the shrunk pods. The undo is a stored `PutBack`: sizing keeps
//! every pod at the earlier size, and the ordinary update then raises the pods that are below that size.

mod harm;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{
    Inputs, Planner, PodScope,
    operation::{Overdue, Progress, Wait, advance},
    resize::{Action, PodVerdict, UpdateReason, canaries},
};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::{Field, Key, Name, Pod},
    sizing::Sizer,
    state::{Cut, Harm, Operation, PutBack, Shrink, Step, UpdateRecord},
};

/// What has become of a shrink, for the updater to report.
pub enum ShrinkNotice {
    CanaryPassed { vpa: Arc<Vpa>, canary: Name },
    PutBack { vpa: Arc<Vpa>, began: Timestamp, put_back: Arc<PutBack> },
}

/// The shrink proves nothing: its canary has gone, has grown again, or has not come to run well in time.
struct Abandoned;

impl Planner {
    pub(super) fn advance_shrinks(&mut self, Inputs { cluster, settings, now, .. }: Inputs, scope: PodScope) {
        let cluster = &self.pod_writes.applied_to(cluster.clone(), now);
        for (key, record) in &mut self.state.updates.vpas {
            record.put_back.take_if(|put_back| now >= put_back.until);
            let is_due = |operation: &&Arc<Operation<Shrink>>| match scope {
                PodScope::AllPods => true,
                PodScope::CrashingPods(vpas) => {
                    operation.is_on_trial() || operation.target.suspicion.is_some() || vpas.contains(key)
                }
            };
            let Some((operation, vpa)) = record.shrink.as_ref().filter(is_due).zip(cluster.vpa(key)) else {
                continue;
            };
            let (mut operation, pods) =
                (Operation::clone(operation), cluster.pods_under(vpa).collect::<Vec<_>>());
            find_shrunk_canary(&mut operation, &pods);
            if let Some(harm) = harm::judge(cluster, &mut operation, &pods, now) {
                let began = operation.began;
                let put_back = put_back(record, operation.target.cuts, harm, settings, now);
                self.shrink_notices.push(ShrinkNotice::PutBack { vpa: vpa.clone(), began, put_back });
                continue;
            }
            let was_on_trial = operation.is_on_trial();
            let progress =
                advance(&mut operation, now, |step, operation| check(step, operation, &pods, settings, now));
            if was_on_trial && !operation.is_on_trial() {
                note_proven_limits(record, &operation.target, &pods);
                self.shrink_notices.push(ShrinkNotice::CanaryPassed {
                    vpa: vpa.clone(),
                    canary: operation.target.canary.clone(),
                });
            }
            if !matches!(progress, Ok(Some(()))) {
                record.shrink = None;
            } else if record.shrink.as_deref() != Some(&operation) {
                record.shrink = Some(operation.into());
            }
        }
    }

    /// Begins an operation for each new shrink, and drops those whose canary has not been changed and now may not be.
    pub(super) fn begin_and_end_shrinks(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        verdicts: &[PodVerdict],
        now: Timestamp,
    ) {
        let (updates, sizer, mut begun) =
            (&mut self.state.updates, Sizer::new(cluster, settings), BTreeSet::new());
        for PodVerdict { pod, vpa, decision, .. } in verdicts {
            let earlier = updates.shrink(&vpa.key);
            let chosen =
                earlier.filter(|it| it.step == Step::ShrinkCanary && it.target.is_about_to_change(pod));
            let action = decision.as_deref().ok().filter(|action| action.falls(pod).next().is_some());
            let operation = match action {
                Some(action) if action.is_canary => Some(
                    shrink_of(&sizer, pod, action).begin(chosen.map_or(now, |operation| operation.began)),
                ),
                Some(action)
                    if !settings.updater.uses_canaries()
                        && !earlier.is_some_and(|operation| canaries::has_proven(operation, pod, action))
                        && begun.insert(&vpa.key) =>
                {
                    Some(Operation { step: Step::WatchAll, ..shrink_of(&sizer, pod, action).begin(now) })
                }
                // A follower may be larger than the canary was, and a put-back has to reach its size too.
                Some(action)
                    if let Some(operation) =
                        earlier.filter(|operation| canaries::has_proven(operation, pod, action)) =>
                {
                    let mut operation = operation.clone();
                    for cut in &mut operation.target.cuts {
                        cut.from = cut.from.max(cut.value_in(pod.applied()).unwrap_or(0));
                    }
                    Some(operation)
                }
                // The kubelet has yet to apply the canary's resize.
                _ if chosen.is_none_or(|operation| operation.target.is_shown_by(&pod.spec)) => continue,
                _ => None,
            };
            updates.record_of(vpa).shrink = operation.map(Arc::new);
        }
        let mut watched: Vec<_> = updates
            .vpas
            .values_mut()
            .filter(|it| it.shrink.as_ref().is_some_and(|it| !it.is_on_trial()))
            .collect();
        if watched.len() > MAX_WATCHED {
            watched.sort_by_key(|record| std::cmp::Reverse(record.shrink.as_ref().map(|it| it.progressed)));
            watched.drain(MAX_WATCHED..).for_each(|record| record.shrink = None);
        }
    }

    /// Whether the action must wait until the state ConfigMap shows its VPA's shrink as it is now. A new leader has to
    /// know a canary, and the webhook has to know which size a replacement gets.
    pub(super) fn awaits_stored_shrink(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        PodVerdict { pod, vpa, .. }: &PodVerdict,
        action: &Action,
    ) -> bool {
        let is_replaced_with_a_new_size = || {
            let follows_a_canary = settings.updater.uses_canaries() && action.falls(pod).next().is_some();
            action.patch().is_none()
                && (follows_a_canary || matches!(action.update_reason, UpdateReason::PutBack(_)))
        };
        let [own, stored] = [&self.state.updates, &cluster.stored().state.updates].map(|updates| {
            let shrink = updates
                .shrink(&vpa.key)
                .map(|it| (it.began, it.step, &it.target.canary, &it.target.evicted_uid));
            (shrink, updates.put_back(&vpa.key).map(|put_back| put_back.at))
        });
        own != stored && (action.is_canary || is_replaced_with_a_new_size())
    }

    /// Whether a shrink needs another pass within seconds.
    pub fn has_urgent_shrinks(&self, now: Timestamp) -> bool {
        self.state.updates.vpas.values().any(|record| {
            let is_urgent = |operation: &Arc<Operation<Shrink>>| {
                operation.target.suspicion.is_some()
                    || (operation.step == Step::ShrinkCanary
                        && now.duration_since(operation.began) < URGENT_FOR)
            };
            record.shrink.as_ref().is_some_and(is_urgent) || was_just_put_back(record, now)
        })
    }

    pub fn canaries(&self) -> impl Iterator<Item = &Key> {
        self.state.updates.shrinks().filter(|(_, operation)| operation.is_on_trial()).map(|(vpa, _)| vpa)
    }
}

/// Whether a pod of this VPA is to be changed without waiting for the next pass over all pods.
pub(super) fn has_urgent_pods(record: &UpdateRecord, now: Timestamp) -> bool {
    record.shrink.as_ref().is_some_and(|operation| operation.step == Step::ShrinkCanary)
        || was_just_put_back(record, now)
}

fn was_just_put_back(record: &UpdateRecord, now: Timestamp) -> bool {
    record.put_back.as_ref().is_some_and(|put_back| now.duration_since(put_back.at) < URGENT_FOR)
}

fn shrink_of(sizer: &Sizer, pod: &Pod, action: &Action) -> Shrink {
    let written = sizer.written(pod);
    let cuts = action.falls(pod).filter_map(|change| {
        let (resource, field) = (change.resource, change.field);
        Some(Cut {
            container: change.container.clone(),
            resource,
            field,
            from: pod.applied().containers.get(change.index)?.amount(field, resource)?,
            to: resource.amount(change.to?),
            written: written.containers.get(change.index)?.amount(field, resource),
        })
    });
    Shrink {
        canary: pod.key.name.clone(),
        evicted_uid: action.patch().is_none().then(|| pod.uid.clone()),
        revision: pod.revision().into(),
        cuts: cuts.collect(),
        suspicion: None,
        excused_until: None,
    }
}

/// Once an evicted canary has a shrunk replacement, makes that the canary. The cuts become what the replacement got.
fn find_shrunk_canary(operation: &mut Operation<Shrink>, pods: &[&Arc<Pod>]) {
    let shrink = &mut operation.target;
    if shrink.evicted_uid.as_ref().is_none_or(|uid| pods.iter().any(|pod| pod.uid == *uid)) {
        return;
    }
    let Some(replacement) =
        pods.iter().filter(|pod| shrink.is_shown_by(&pod.spec)).max_by_key(|pod| pod.created)
    else {
        return;
    };
    (shrink.canary, shrink.evicted_uid, shrink.revision) =
        (replacement.key.name.clone(), None, replacement.revision().into());
    shrink.cuts.retain_mut(|cut| {
        cut.to = cut.value_in(&replacement.spec).unwrap_or(cut.from);
        cut.to < cut.from
    });
}

fn check(
    step: Step,
    operation: &Operation<Shrink>,
    pods: &[&Arc<Pod>],
    settings: &Settings,
    now: Timestamp,
) -> Progress<(), Abandoned> {
    let (shrink, period) = (&operation.target, settings.updater.canary_period.0);
    let wait = |timeout, when_overdue| Ok(Some(Wait { status: (), timeout, when_overdue }));
    let canary = pods.iter().find(|pod| pod.key.name == shrink.canary);
    let shrunk_canary =
        canary.filter(|pod| shrink.evicted_uid.is_none() && shrink.is_shown_by(pod.applied()));
    match step {
        Step::ShrinkCanary if shrunk_canary.is_some() => Ok(None),
        Step::ShrinkCanary if canary.is_some() || shrink.evicted_uid.is_some() => {
            wait(STEP_TIMEOUT, Overdue::End(Abandoned))
        }
        Step::WatchCanary if let Some(canary) = shrunk_canary => {
            let began = if operation.step == step { operation.progressed } else { now };
            let watched_for = now.duration_since(began.max(canary.ready_changed.unwrap_or(began)));
            match canary.ready && shrink.suspicion.is_none() && watched_for >= period {
                true => Ok(None),
                false => wait(period + STEP_TIMEOUT, Overdue::End(Abandoned)),
            }
        }
        Step::WatchAll
            if now.duration_since(operation.began) < URGENT_FOR
                || pods.iter().any(|pod| shrink.is_shown_by(&pod.spec)) =>
        {
            wait(settings.updater.watch_after_canary.0.max(SHORTEST_WATCH), Overdue::Skip)
        }
        _ => Err(Abandoned),
    }
}

fn note_proven_limits(record: &mut UpdateRecord, shrink: &Shrink, pods: &[&Arc<Pod>]) {
    if pods.iter().any(|pod| pod.key.name == shrink.canary && pod.spec.is_guaranteed_by_containers()) {
        let proven: Vec<_> = shrink.cuts.iter().filter(|cut| cut.field == Field::Limit).cloned().collect();
        record.proven_limits = merged(proven, &record.proven_limits).into();
    }
}

fn put_back(
    record: &mut UpdateRecord,
    cuts: Vec<Cut>,
    harm: Harm,
    settings: &Settings,
    now: Timestamp,
) -> Arc<PutBack> {
    let taken_back = |proven: &Cut| {
        let cut = cuts.iter().find(|cut| cut.is_of_the_same_value(proven));
        Cut { to: cut.map_or(proven.to, |cut| cut.from.max(proven.to)), ..proven.clone() }
    };
    record.proven_limits = record.proven_limits.iter().map(taken_back).collect();
    let cuts = merged(cuts, record.put_back.as_ref().map_or(&[], |earlier| &earlier.cuts));
    let until = now.checked_add(settings.updater.retry_shrink_after.0.max(SHORTEST_WATCH)).unwrap_or(now);
    record.shrink = None;
    record.put_back.insert(PutBack { at: now, until, cuts, harm }.into()).clone()
}

/// The `later` cuts, and the `earlier` cuts of other values.
fn merged(mut later: Vec<Cut>, earlier: &[Cut]) -> Vec<Cut> {
    let others: Vec<_> = earlier
        .iter()
        .filter(|old| !later.iter().any(|new| new.is_of_the_same_value(old)))
        .cloned()
        .collect();
    later.extend(others);
    later
}

/// How long a canary may take to get its size, and to become Ready with it.
const STEP_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);
const URGENT_FOR: SignedDuration = SignedDuration::from_mins(1);
/// The pods need this long to follow a canary, or to get their size back, even if the settings say 0s.
const SHORTEST_WATCH: SignedDuration = SignedDuration::from_mins(5);
/// Keeps the state small when a large cluster is first sized. The oldest shrinks are no longer watched.
const MAX_WATCHED: usize = 2000;
