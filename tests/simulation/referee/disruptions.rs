//! The rules for a resize or an eviction.

use super::{Rule, end::is_near};
use crate::{
    model::{Pod, Size},
    run::{HOUR, MAX_DISRUPTIONS, SETTLED_BY, Simulation},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Resize(Size),
    /// An eviction that gives the pod a new size.
    Evict,
    /// An eviction that empties a node.
    Drain,
}

/// An app's disrupted pods that are not back yet.
#[derive(Clone, Copy)]
pub struct DisruptedPods {
    pods: usize,
    /// When the most recent of these pods was disrupted.
    latest: i64,
}

impl Simulation {
    pub fn judge_end_of_surge(&mut self, name: &str) {
        let app = self.model.pods.iter().find(|pod| pod.name == name).unwrap().app;
        self.require(Rule::OldPodServesUntilNewPodIsReady, self.model.serving(app) > 0, || name.into());
    }

    /// Called just before the change is made. A pod that is released keeps running.
    pub fn judge_change(&mut self, pod: &Pod, change: Change) {
        let (model, app) = (&self.model, &self.model.apps[pod.app]);
        let size = if let Change::Resize(size) = change { Some(size) } else { None };
        let stops_the_pod = size.is_none_or(|size| model.restarts(pod, size));
        // Exempt: an unready pod that has no node, or that lacks memory, serves no traffic.
        let is_rescue =
            !pod.is_ready && (pod.node.is_none() || pod.killed.is_some() || model.is_cramped(pod));
        // Exempt: putting a harmful shrink back, which lowers nothing, does not wait for a rollout.
        let may_be_put_back = change != Change::Drain
            && self.was_harmed(pod.app)
            && size.is_none_or(|size| size.cpu >= pod.applied.cpu && size.memory >= pod.applied.memory);
        // Exempt: the resize only reverts an earlier resize that the kubelet has not applied.
        let is_taken_back = size == Some(pod.applied);
        // Exempt: a drain or a put-back loses nothing by stopping an unready pod, and could otherwise never end.
        let is_disruption = !pod.is_released
            && stops_the_pod
            && !is_rescue
            && (pod.is_ready || !(change == Change::Drain || may_be_put_back));
        // Exempt: if a long-unready pod stalls a rollout, the app's nodes could otherwise never be drained.
        let drains_a_stalled_rollout =
            change == Change::Drain && model.live_pods(pod.app).any(|it| self.is_long_unready(it));
        let node = model.nodes(self.now).find(|(machine, _)| Some(&machine.name) == pod.node.as_ref());
        // Exempt: one pod gives so few samples that its upper bound still narrows, and can cross a request that is within a
        // tenth of the target. This applies once to an app.
        let is_just_above =
            |target: Size| target.memory < pod.applied.memory && is_near(pod.applied.memory, target.memory);
        let is_late_trim = self.now >= SETTLED_BY
            && app.replicas == 1
            && change != Change::Drain
            && self.daemon.target_of(model, pod).is_some_and(is_just_above)
            && self.referee.trimmed.insert(pod.app);
        let rules = [
            (Rule::NothingMovesUnderASteadyLoad, self.now < SETTLED_BY || is_late_trim),
            (
                Rule::MinReplicasHolds,
                match pod.is_released {
                    true => app.replicas == 1 && app.may_run_twice && !app.is_stateful,
                    false => !is_disruption || app.replicas >= 2 || (change == Change::Drain && app.has_pdb),
                },
            ),
            (
                Rule::RolloutsAreLeftAlone,
                !model.is_rolling_out(pod.app)
                    || is_rescue
                    || is_taken_back
                    || may_be_put_back
                    || drains_a_stalled_rollout,
            ),
            // Exempt: a pod that has never run, and a pod that only an eviction can get its earlier limit back.
            (
                Rule::InPlaceNeverEvicts,
                change != Change::Evict
                    || app.mode != "InPlace"
                    || pod.node.is_none()
                    || self.is_down_after_a_shrink(pod),
            ),
            (
                Rule::OnlyTaintedNodesAreDrained,
                change != Change::Drain || node.is_some_and(|(machine, _)| machine.tainted.is_some()),
            ),
        ];
        let rules = rules.into_iter().chain(size.into_iter().flat_map(|size| self.resize_rules(pod, size)));
        for (rule, holds) in rules.collect::<Vec<_>>() {
            self.require(rule, holds, || format!("{change:?} of {}", pod.name));
        }
        if is_disruption {
            self.judge_budgets(pod, change);
        }
        if change == Change::Drain {
            self.judge_move(pod.app);
        }
        if size.is_none() && pod.node.is_some() {
            self.referee.expect_replacement(pod, is_rescue);
        }
    }

    fn resize_rules(&self, pod: &Pod, size: Size) -> [(Rule, bool); 4] {
        let (model, app) = (&self.model, &self.model.apps[pod.app]);
        let lowers_limit = size.memory_limit < pod.applied.memory_limit;
        let clears_usage = size.memory_limit.is_none_or(|limit| limit >= app.load.memory);
        let raises_limit = size.memory_limit > pod.desired.memory_limit;
        [
            (Rule::ResizesAreAdmitted, self.refusal(size, pod.desired.cpu).is_none()),
            (Rule::LimitsStayAboveUsage, !lowers_limit || clears_usage || model.restarts(pod, size)),
            (
                Rule::WrittenLimitsAreKept,
                model.lowers_limits || size.memory_limit >= app.written.memory_limit,
            ),
            (Rule::KubeletCanApplyTheResize, !(raises_limit && pod.is_down) || model.has_new_kubelets),
        ]
    }

    fn judge_budgets(&mut self, pod: &Pod, change: Change) {
        let (model, app) = (&self.model, &self.model.apps[pod.app]);
        // A pod that waits for a restart was already counted when its resize was requested. The pending restarts of the
        // app's other pods do not count against this pod, or none of them could ever be disrupted.
        let is_counted = model.will_restart(pod);
        let serving = match is_counted {
            true => model.live_pods(pod.app).filter(|it| it.is_ready).count(),
            false => model.serving(pod.app),
        };
        let down = (app.replicas + usize::from(pod.is_ready)).saturating_sub(serving);
        // Exempt: a pod that has long been unready, because its size may be the cause. This applies to only
        // one pod of an app at a time.
        let is_sole_unready_pod = self.is_long_unready(pod) && !self.referee.disrupted.contains_key(&pod.app);
        let rules = [
            (Rule::EvictionToleranceHolds, down <= (app.replicas / 2).max(1) || is_sole_unready_pod),
            (Rule::PodDisruptionBudgetHolds, down <= 1 || !(app.has_pdb && pod.is_ready)),
        ];
        for (rule, holds) in rules {
            self.require(rule, holds, || format!("{change:?} of {} leaves {down} replicas down", pod.name));
        }
        if !is_counted {
            // The count cannot exceed the replicas that the app lacks, because stopping an unready replacement only
            // prolongs the disruption that created it.
            let earlier = self.referee.disrupted.get(&pod.app).map_or(0, |it| it.pods);
            self.referee
                .disrupted
                .insert(pod.app, DisruptedPods { pods: down.min(earlier + 1), latest: self.now });
            let total: usize = self.referee.disrupted.values().map(|it| it.pods).sum();
            self.require(Rule::MaxDisruptionsHolds, total <= MAX_DISRUPTIONS, || {
                format!("{total} are under way")
            });
        }
    }

    /// Exempt: a pod that does not come back counts as disrupted for only an hour, as `docs/updates.md` says.
    pub(super) fn forget_finished_disruptions(&mut self) {
        let (model, now) = (&self.model, self.now);
        self.referee.disrupted.retain(|app, DisruptedPods { pods, latest }| {
            *pods = model.apps[*app].replicas.saturating_sub(model.serving(*app)).min(*pods);
            *pods > 0 && now - *latest < HOUR
        });
    }

    fn is_long_unready(&self, pod: &Pod) -> bool {
        !pod.is_ready && self.now - pod.ready_changed >= 10
    }
}
