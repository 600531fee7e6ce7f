//! Takes one VPA's shrink through its steps, and records a put-back if the shrink does harm.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{ShrinkNotice, URGENT_FOR, harm, merged};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::{Field, Pod},
    plan::operation::{Overdue, Progress, Wait, advance},
    state::{Cut, Harm, Operation, PutBack, Shrink, Step, UpdateRecord},
};

pub struct Watch<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub vpa: &'a Arc<Vpa>,
    /// The VPA's live pods.
    pub pods: Vec<&'a Arc<Pod>>,
    pub now: Timestamp,
}

/// The shrink proves nothing: its canary has gone, has grown again, or has not come to run well in time.
struct Abandoned;

impl Watch<'_> {
    pub fn advance_latest(&self, record: &mut UpdateRecord) -> Option<ShrinkNotice> {
        let mut operation = Operation::clone(record.shrink.as_ref()?);
        self.find_shrunk_canary(&mut operation.target, operation.began);
        self.drop_refused_limits(&mut operation);
        if let Some(harm) = harm::judge(self.cluster, &mut operation, &self.pods, self.now) {
            // The earlier shrink is blamed only for harm that outlasts this put-back.
            if let Some(earlier) = record.earlier_shrink.as_mut().map(Arc::make_mut) {
                (earlier.target.suspicion, earlier.target.excused_until) = (None, Some(self.now));
            }
            return Some(self.put_back(record, operation, harm));
        }
        // A rescue may replace or resize the hurt pod before the harm is confirmed, and that must not end the watch.
        if operation.step == Step::ShrinkCanary && operation.target.suspicion.is_some() {
            (operation.step, operation.progressed) = (Step::WatchCanary, self.now);
        }
        let was_on_trial = operation.is_on_trial();
        let goes_on = operation.target.suspicion.is_some()
            || matches!(advance(&mut operation, self.now, |step, it| self.check(step, it)), Ok(Some(())));
        let notice = (was_on_trial && !operation.is_on_trial()).then(|| {
            self.note_proven_limits(record, &operation.target);
            ShrinkNotice::CanaryPassed { vpa: self.vpa.clone(), canary: operation.target.canary.clone() }
        });
        store(&mut record.shrink, goes_on.then_some(operation));
        notice
    }

    pub fn judge_earlier(&self, record: &mut UpdateRecord) -> Option<ShrinkNotice> {
        let (mut earlier, latest) =
            (Operation::clone(record.earlier_shrink.as_ref()?), record.shrink.clone()?);
        // While the latest shrink is suspected of a fault, the earlier one is not.
        if latest.target.suspicion.is_some() {
            return None;
        }
        if let Some(harm) = harm::judge(self.cluster, &mut earlier, &self.pods, self.now) {
            earlier.target.cuts = merged(earlier.target.cuts, &latest.target.cuts);
            record.earlier_shrink = None;
            return Some(self.put_back(record, earlier, harm));
        }
        let goes_on = earlier.target.suspicion.is_some()
            || matches!(advance(&mut earlier, self.now, |step, it| self.check(step, it)), Ok(Some(())));
        store(&mut record.earlier_shrink, goes_on.then_some(earlier));
        None
    }

    /// Once an evicted canary has a shrunk replacement, makes that the canary. The cuts become what the replacement got.
    fn find_shrunk_canary(&self, shrink: &mut Shrink, began: Timestamp) {
        if shrink.evicted_uid.as_ref().is_none_or(|uid| self.pods.iter().any(|pod| pod.uid == *uid)) {
            return;
        }
        // The API server's clock may be a little behind the leader's.
        let is_new =
            |pod: &Pod| pod.created.is_some_and(|created| began.duration_since(created) < CLOCK_SKEW);
        let shrunk = self.pods.iter().filter(|pod| is_new(pod) && shrink.is_shown_by(&pod.spec));
        let Some(replacement) = shrunk.max_by_key(|pod| pod.created) else { return };
        (shrink.canary, shrink.evicted_uid, shrink.revision) =
            (replacement.key.name.clone(), None, replacement.revision().into());
        shrink.cuts.retain_mut(|cut| {
            cut.to = cut.value_in(&replacement.spec).unwrap_or(cut.from);
            cut.to < cut.from
        });
    }

    /// If the kubelet has refused the canary's lower limits, and it keeps its lower requests, those are what is tried.
    fn drop_refused_limits(&self, operation: &mut Operation<Shrink>) {
        let shrink = &operation.target;
        let canary = self
            .canary(shrink)
            .filter(|_| operation.step == Step::ShrinkCanary && shrink.evicted_uid.is_none());
        if let Some(canary) = canary.filter(|canary| !shrink.is_shown_by(&canary.spec)) {
            let mut narrowed = shrink.clone();
            narrowed.cuts.retain(|cut| cut.field == Field::Request);
            if narrowed.is_shown_by(&canary.spec) {
                operation.target = narrowed;
            }
        }
    }

    fn canary(&self, shrink: &Shrink) -> Option<&Pod> {
        self.pods.iter().find(|pod| pod.key.name == shrink.canary).map(|pod| &***pod)
    }

    fn check(&self, step: Step, operation: &Operation<Shrink>) -> Progress<(), Abandoned> {
        let (shrink, updater, now) = (&operation.target, &self.settings.updater, self.now);
        let wait = |timeout, when_overdue| Ok(Some(Wait { status: (), timeout, when_overdue }));
        let canary = self.canary(shrink);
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
                match canary.ready
                    && watched_for >= updater.canary_period.0
                    && self.was_seen(canary, shrink, began)
                {
                    true => Ok(None),
                    false => wait(updater.canary_period.0 + STEP_TIMEOUT, Overdue::End(Abandoned)),
                }
            }
            Step::WatchAll
                if now.duration_since(operation.began) < URGENT_FOR
                    || self.pods.iter().any(|pod| shrink.is_shown_by(&pod.spec)) =>
            {
                wait(updater.watch_after_canary.0.max(SHORTEST_WATCH), Overdue::Skip)
            }
            _ => Err(Abandoned),
        }
    }

    /// A Guaranteed canary passes only if its signals have been read in the second half of its period.
    fn was_seen(&self, canary: &Pod, shrink: &Shrink, began: Timestamp) -> bool {
        let is_read = |cut: &Cut| {
            let signals = self.cluster.signals_of(canary, &cut.container);
            signals.is_some_and(|it| it.at.duration_since(began) >= self.settings.updater.canary_period.0 / 2)
        };
        !canary.spec.is_guaranteed_by_containers() || shrink.cuts.iter().all(is_read)
    }

    fn note_proven_limits(&self, record: &mut UpdateRecord, shrink: &Shrink) {
        if self.canary(shrink).is_some_and(|canary| canary.spec.is_guaranteed_by_containers()) {
            let proven = shrink.cuts.iter().filter(|cut| cut.field == Field::Limit).cloned().collect();
            record.proven_limits = merged(proven, &record.proven_limits).into();
        }
    }

    fn put_back(&self, record: &mut UpdateRecord, operation: Operation<Shrink>, harm: Harm) -> ShrinkNotice {
        let (cuts, now) = (operation.target.cuts, self.now);
        let taken_back = |proven: &Cut| {
            let cut = cuts.iter().find(|cut| cut.is_of_the_same_value(proven));
            Cut { to: cut.map_or(proven.to, |cut| cut.from.max(proven.to)), ..proven.clone() }
        };
        record.proven_limits = record.proven_limits.iter().map(taken_back).collect();
        let cuts = merged(cuts, record.put_back.as_ref().map_or(&[], |earlier| &earlier.cuts));
        let until =
            now.checked_add(self.settings.updater.retry_shrink_after.0.max(SHORTEST_WATCH)).unwrap_or(now);
        record.shrink = None;
        let put_back = record.put_back.insert(PutBack { at: now, until, cuts, harm }.into()).clone();
        ShrinkNotice::PutBack { vpa: self.vpa.clone(), began: operation.began, put_back }
    }
}

/// Keeps the allocation of an unchanged operation, which snapshots of the state share.
fn store(stored: &mut Option<Arc<Operation<Shrink>>>, operation: Option<Operation<Shrink>>) {
    if stored.as_deref() != operation.as_ref() {
        *stored = operation.map(Arc::new);
    }
}

/// How long a canary may take to get its size, and to become Ready with it.
const STEP_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);
/// The pods need this long to follow a canary, or to get their size back, even if the settings say 0s.
const SHORTEST_WATCH: SignedDuration = SignedDuration::from_mins(5);
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(1);
