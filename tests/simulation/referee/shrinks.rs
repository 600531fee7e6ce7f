//! The rules for a shrink. From outside, only a resize shows what it is meant to cut, so evictions are not judged here.

use super::{Change, Rule};
use crate::{
    model::{Pod, Size, reserved_by_scheduler},
    run::{HOUR, Simulation},
};

const CANARY_PERIOD: i64 = 10;

/// What has happened to one app.
#[derive(Default)]
pub struct Shrinks {
    /// The sizes at which one of its pods has been Ready for the canary period.
    proven: Vec<Size>,
    canary: Option<Canary>,
    /// When one of its pods was last resized to a lower value, or evicted for a new size.
    last_change: Option<i64>,
    /// Whether one of its pods was hurt soon after such a change.
    was_harmed: bool,
    /// The memory limit from which a cut has hurt a canary.
    needed_limit: Option<i64>,
    /// The largest CPU request and memory limit from which one of its pods was resized or evicted.
    cpu_before: i64,
    limit_before: Option<i64>,
}

/// The last pod that was resized to an unproven size.
#[derive(Clone)]
struct Canary {
    pod: String,
    at: i64,
    from: Size,
    to: Size,
    hurt_at: Option<i64>,
}

fn values(size: Size) -> [Option<i64>; 4] {
    [Some(size.cpu), Some(size.memory), size.cpu_limit, size.memory_limit]
}

/// Whether `proven` is as low as `to` in each value that falls. A request may be a tenth lower than the proven one.
fn covers(proven: Size, from: Size, to: Size) -> bool {
    let (proven, from, to) = (values(proven), values(from), values(to));
    (0..4)
        .all(|at| to[at] >= from[at] || to[at] >= proven[at].map(|it| if at < 2 { it - it / 10 } else { it }))
}

impl Simulation {
    /// Called just before the change is made.
    pub fn judge_shrink(&mut self, pod: &Pod, change: Change) {
        let (now, canary) = (self.now, self.canary_on_trial(pod.app));
        // Exempt: while a quota refuses pods, others give CPU back, but never below their written request.
        let may_give_back = self.model.apps.iter().any(|app| app.refused.is_some());
        let written = self.model.apps[pod.app].written;
        let shrinks = self.referee.shrinks.entry(pod.app).or_default();
        if change != Change::Drain {
            shrinks.cpu_before = shrinks.cpu_before.max(pod.applied.cpu);
            shrinks.limit_before = shrinks.limit_before.max(pod.applied.memory_limit);
        }
        let to = match change {
            Change::Resize(to)
                if may_give_back
                    && to.cpu >= written.cpu
                    && to.memory_limit >= pod.applied.memory_limit
                    && to.memory >= pod.applied.memory =>
            {
                return;
            }
            Change::Resize(to)
                if values(to).into_iter().zip(values(pod.applied)).any(|(to, from)| to < from) =>
            {
                to
            }
            Change::Evict => return shrinks.last_change = Some(now),
            Change::Resize(_) | Change::Drain => return,
        };
        shrinks.last_change = Some(now);
        let is_retried = to.memory_limit < pod.applied.memory_limit.min(shrinks.needed_limit);
        let is_proven = shrinks.proven.iter().any(|proven| covers(*proven, pod.applied, to));
        if !is_proven {
            shrinks.canary =
                Some(Canary { pod: pod.uid.clone(), at: now, from: pod.applied, to, hurt_at: None });
        }
        let is_first = is_proven || canary.is_none_or(|canary| canary.pod == pod.uid);
        for (rule, holds) in
            [(Rule::OnePodShrinksFirst, is_first), (Rule::HarmfulCutsAreNotRetried, !is_retried)]
        {
            self.require(rule, holds, || format!("{change:?} of {}", pod.name));
        }
    }

    pub fn judge_new_pods_limit(&mut self, pod: &Pod) {
        let canary =
            self.canary_on_trial(pod.app).filter(|canary| canary.to.memory_limit < canary.from.memory_limit);
        let holds = canary.is_none_or(|canary| pod.desired.memory_limit >= canary.from.memory_limit);
        self.require(Rule::NewPodsGetProvenLimits, holds, || {
            format!("{} is created at {:?}", pod.name, pod.desired)
        });
    }

    /// The app's canary, while it still has the size that it was cut to and its period has not passed.
    fn canary_on_trial(&self, app: usize) -> Option<Canary> {
        let canary = self.referee.shrinks.get(&app)?.canary.clone()?;
        let pod = self.model.live_pods(app).find(|pod| pod.uid == canary.pod)?;
        (self.now - canary.at < CANARY_PERIOD && pod.desired == canary.to && pod.pending_resize.is_none())
            .then_some(canary)
    }

    pub fn has_a_new_canary(&self, app: usize) -> bool {
        self.canary_on_trial(app).is_some_and(|canary| self.now - canary.at == 1)
    }

    /// The pod has just been OOM-killed, or has turned unready for lack of memory.
    pub fn note_hurt_pod(&mut self, pod: &Pod) {
        let is_canary = self.canary_on_trial(pod.app).is_some_and(|canary| canary.pod == pod.uid);
        // Exempt: a fault that other pods may share.
        let others = || self.model.live_pods(pod.app).filter(|other| other.name != pod.name);
        let is_failing = |other: &&Pod| {
            !other.is_ready
                || other.applied.memory_limit.is_some_and(|limit| limit < self.model.memory_needed(pod.app))
        };
        let is_shared =
            others().any(|other| is_failing(&other) || other.ready_changed >= self.now - CANARY_PERIOD);
        let shrinks = self.referee.shrinks.entry(pod.app).or_default();
        shrinks.was_harmed |= shrinks.last_change.is_some_and(|at| self.now - at <= 2 * HOUR);
        if let Some(canary) = shrinks.canary.as_mut().filter(|_| is_canary && !is_shared) {
            canary.hurt_at.get_or_insert(self.now);

            self.log_event("hurt canary", &pod.name);
        }
    }

    /// A put-back keeps an app's size up for the rest of the run, and does not wait for a rollout.
    pub(super) fn was_harmed(&self, app: usize) -> bool {
        self.referee.shrinks.get(&app).is_some_and(|shrinks| shrinks.was_harmed)
    }

    /// The most CPU that a put-back may keep the app's pods at.
    pub(super) fn cpu_put_back(&self, app: usize) -> i64 {
        self.referee.shrinks.get(&app).filter(|shrinks| shrinks.was_harmed).map_or(0, |it| it.cpu_before)
    }

    /// Whether the pod is down under a memory limit that a harmful shrink has lowered.
    pub(super) fn is_down_after_a_shrink(&self, pod: &Pod) -> bool {
        let shrinks = self.referee.shrinks.get(&pod.app).filter(|shrinks| shrinks.was_harmed);
        !pod.is_ready && pod.killed.is_some() && shrinks.is_some_and(|it| pod.cgroup_limit < it.limit_before)
    }

    /// Called before the daemon's pass.
    pub fn note_proven_sizes(&mut self) {
        for pod in self.model.pods.iter().filter(|pod| pod.is_live()) {
            let shrinks = self.referee.shrinks.entry(pod.app).or_default();
            let canary = shrinks.canary.clone().filter(|canary| canary.pod == pod.uid);
            let has_size_since =
                canary.as_ref().map_or(pod.ready_changed, |canary| canary.at.max(pod.ready_changed));
            if pod.is_ready
                && self.now - has_size_since >= CANARY_PERIOD - 1
                && !shrinks.proven.contains(&pod.applied)
            {
                shrinks.proven.push(pod.applied);
            }
        }
    }

    /// Called after the daemon's pass. The model's clock has whole minutes, so the first pass after the harm is the one
    /// within a minute.
    pub fn judge_canaries(&mut self) {
        for pod in self.model.pods.clone().iter().filter(|pod| pod.is_live()) {
            let canary = self.referee.shrinks.get(&pod.app).and_then(|shrinks| shrinks.canary.clone());
            let canary = canary.filter(|canary| canary.pod == pod.uid);
            let Some(canary) = canary.filter(|canary| canary.hurt_at.is_some_and(|at| self.now > at)) else {
                continue;
            };
            let model = &self.model;
            let node = model.nodes(self.now).find(|(machine, _)| Some(&machine.name) == pod.node.as_ref());
            // Exempt: a pod that is down is rescued instead, by rules that are judged elsewhere, and a pod cannot grow
            // into room or quota that others have taken since.
            let cannot_grow = pod.is_down
                || node.is_none_or(|node| {
                    node.0.tainted.is_some() || !model.fits(pod, canary.from, node, reserved_by_scheduler)
                })
                || self.refusal(canary.from, pod.desired.cpu).is_some();
            let is_put_back = pod.desired.memory_limit >= canary.from.memory_limit || !model.is_cramped(pod);
            self.require(Rule::HarmIsPutBack, is_put_back || cannot_grow, || {
                format!("{} stays at {:?}", pod.name, pod.desired)
            });
            // Exempt: a canary that was deleted before the daemon could see its harm does not get this far.
            let shrinks = self.referee.shrinks.entry(pod.app).or_default();
            let cut_from = canary.from.memory_limit.filter(|from| Some(*from) > canary.to.memory_limit);
            (shrinks.canary, shrinks.needed_limit) = (None, shrinks.needed_limit.max(cut_from));
        }
    }
}
