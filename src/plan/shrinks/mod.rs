//! The operation that watches a shrink. One pod, the canary, shrinks first. The other pods follow once the canary has
//! done well for `updater.canaryPeriod`, and a shrink that does harm is put back.
//!
//! `resize::canaries` chooses the canary, `watch` takes the steps, and `harm` judges the shrunk pods.
//! The undo is a stored `PutBack`: sizing keeps
//! every pod at the earlier size, and the ordinary update then raises the pods that are below that size.

mod harm;
#[cfg(test)]
mod tests;
mod watch;

use std::{collections::BTreeSet, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use self::watch::Watch;
use super::{
    Inputs, Planner, PodScope,
    resize::{Action, PodVerdict, UpdateReason, canaries},
};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::{Key, Name, Pod},
    sizing::Sizer,
    state::{Cut, Operation, PutBack, Shrink, Step, UpdateRecord},
};

/// What has become of a shrink, for the updater to report.
pub enum ShrinkNotice {
    CanaryPassed { vpa: Arc<Vpa>, canary: Name },
    PutBack { vpa: Arc<Vpa>, began: Timestamp, put_back: Arc<PutBack> },
}

impl Planner {
    pub(super) fn advance_shrinks(&mut self, Inputs { cluster, settings, now, .. }: Inputs, scope: PodScope) {
        let cluster = &self.pod_writes.applied_to(cluster.clone(), now);
        for (key, record) in &mut self.state.updates.vpas {
            record.put_back.take_if(|put_back| now >= put_back.until);
            let is_due = match scope {
                PodScope::AllPods => record.shrink.is_some(),
                PodScope::CrashingPods(vpas) => record.shrink.as_ref().is_some_and(|operation| {
                    operation.is_on_trial() || has_a_suspicion(record) || vpas.contains(key)
                }),
            };
            if let Some(vpa) = is_due.then(|| cluster.vpa(key)).flatten() {
                let watch = Watch { cluster, settings, vpa, pods: cluster.pods_under(vpa).collect(), now };
                self.shrink_notices.extend(watch.advance_latest(record));
                self.shrink_notices.extend(watch.judge_earlier(record));
                record.shrink = record.shrink.take().or_else(|| record.earlier_shrink.take());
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
            replace_shrink(updates.record_of(vpa), operation);
        }
        let mut watched: Vec<_> = updates
            .vpas
            .values_mut()
            .filter(|it| it.shrink.as_ref().is_some_and(|it| !it.is_on_trial()))
            .collect();
        if watched.len() > MAX_WATCHED {
            watched.sort_by_key(|record| std::cmp::Reverse(record.shrink.as_ref().map(|it| it.progressed)));
            watched
                .drain(MAX_WATCHED..)
                .for_each(|record| (record.shrink, record.earlier_shrink) = (None, None));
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
                operation.step == Step::ShrinkCanary && now.duration_since(operation.began) < URGENT_FOR
            };
            record.shrink.as_ref().is_some_and(is_urgent)
                || has_a_suspicion(record)
                || was_just_put_back(record, now)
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

fn has_a_suspicion(record: &UpdateRecord) -> bool {
    record.shrink.iter().chain(&record.earlier_shrink).any(|operation| operation.target.suspicion.is_some())
}

/// A shrink that all pods have followed stays under watch when the next shrink begins.
fn replace_shrink(record: &mut UpdateRecord, next: Option<Operation<Shrink>>) {
    let is_superseded = |it: &mut Arc<Operation<Shrink>>| {
        !it.is_on_trial() && next.as_ref().is_some_and(|next| next.began != it.began)
    };
    if let Some(mut watched) = record.shrink.take_if(is_superseded) {
        if let Some(earlier) = &record.earlier_shrink {
            let cuts = &mut Arc::make_mut(&mut watched).target.cuts;
            *cuts = merged(earlier.target.cuts.clone(), cuts);
        }
        record.earlier_shrink = Some(watched);
    }
    record.shrink = next.map(Arc::new).or_else(|| record.earlier_shrink.take());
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

/// The `preferred` cuts, and the `other` cuts of other values.
fn merged(mut preferred: Vec<Cut>, other: &[Cut]) -> Vec<Cut> {
    let is_of_another_value = |cut: &&Cut| !preferred.iter().any(|it| it.is_of_the_same_value(cut));
    let others: Vec<_> = other.iter().filter(is_of_another_value).cloned().collect();
    preferred.extend(others);
    preferred
}

const URGENT_FOR: SignedDuration = SignedDuration::from_mins(1);

/// Keeps the state small when a large cluster is first sized. The oldest shrinks are no longer watched.
const MAX_WATCHED: usize = 2000;
