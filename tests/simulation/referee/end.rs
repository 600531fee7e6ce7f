//! The rules for the end of a run, after two days under a steady load.

use super::Rule;
use crate::{
    control_plane::RELEASED_FROM,
    model::{Pod, Size, reserved_by_scheduler},
    run::Simulation,
};

impl Simulation {
    pub fn judge_the_end(&mut self) {
        self.judge_replica_counts();
        let stray =
            self.model.pods.iter().find(|pod| pod.is_live() && pod.annotations.contains_key(RELEASED_FROM));
        let stray = stray.map(|pod| pod.name.clone());
        self.require(Rule::NoPodStaysReleased, stray.is_none(), || format!("{stray:?}"));
        let reasons = self.reasons();
        for pod in self.model.pods.clone().iter().filter(|pod| pod.is_live()) {
            let target = self.daemon.target_of(&self.model, pod);
            let reason = reasons.get(&pod.name);
            let fault =
                || format!("{} ends at {:?} for a target of {target:?}: {reason:?}", pod.name, pod.applied);
            // A recommendation needs a Ready pod. Without a recommendation, the pod's current size is its target.
            let target = target.unwrap_or(pod.applied);
            if pod.is_ready
                && is_near(pod.applied.cpu, target.cpu)
                && is_near(pod.applied.memory, target.memory)
            {
                *self.tally.entry("on target").or_default() += 1;
                // Exempt: a pod that is within a tenth of its target and could not come closer.
                let is_fine = reason.is_some_and(|it| it.needs_nothing)
                    || (pod.applied != target && self.excuse(pod, target).is_some());
                self.require(Rule::PodsOnTargetAreReportedAsFine, is_fine, fault);
            } else {
                let excuse = self.excuse(pod, target);
                *self.tally.entry(excuse.unwrap_or("off target")).or_default() += 1;
                self.require(Rule::PodsEndOnTarget, excuse.is_some(), fault);
            }
        }
    }

    fn judge_replica_counts(&mut self) {
        let model = &self.model;
        let short = (0..model.apps.len()).find(|at| model.live_pods(*at).count() < model.apps[*at].replicas);
        // Exempt: the quota would not hold every replica at its written size either.
        let written: i64 = model.apps.iter().map(|app| app.written.cpu * app.replicas as i64).sum();
        let is_quota_too_small = model.cpu_quota.is_some_and(|hard| hard < written);
        self.require(Rule::AllReplicasExistInTheEnd, short.is_none() || is_quota_too_small, || {
            format!("app {short:?} lacks replicas")
        });
    }

    /// The fact in the model, if any, that keeps this pod from its target. Over many runs, fewer than a third
    /// of the pods may be excused.
    fn excuse(&self, pod: &Pod, target: Size) -> Option<&'static str> {
        let (model, app) = (&self.model, &self.model.apps[pod.app]);
        let fits = |node| model.fits(pod, target, node, reserved_by_scheduler);
        let fits_its_node =
            model.nodes(self.now).any(|node| Some(&node.0.name) == pod.node.as_ref() && fits(node));
        // A resize cannot change the QoS class. So a Burstable app's pod whose requests have reached its limits
        // cannot get a limit above its request again.
        let is_guaranteed =
            |size: Size| (size.cpu_limit, size.memory_limit) == (Some(size.cpu), Some(size.memory));
        let changes_qos = is_guaranteed(pod.applied) && !is_guaranteed(app.written);
        let needs_eviction = app.mode == "Recreate" || !fits_its_node || changes_qos;
        let needs_disruption = needs_eviction || model.restarts(pod, target);
        let down = app.replicas.saturating_sub(model.serving(pod.app));
        let tolerated = if app.has_pdb { 1 } else { (app.replicas / 2).max(1) };

        // As `docs/updates.md` says, a pod that is down gets one resize on a 1.37 kubelet, and
        // none on an older kubelet.
        let only_eviction_helps = pod.is_down && (!model.has_new_kubelets || pod.was_limit_raised);
        let can_add_a_node = model
            .groups
            .iter()
            .any(|it| it.target < it.max && it.cpu >= target.cpu && it.memory() >= target.memory);
        // Another pending pod may take any free room, including the room that an eviction frees.
        let has_other_pending_pod =
            model.pods.iter().any(|other| other.node.is_none() && other.name != pod.name);
        let replacement = Size { cpu: target.cpu.max(self.cpu_put_back(pod.app)), ..target };
        let fits_a_node =
            model.nodes(self.now).any(|node| model.fits(pod, replacement, node, reserved_by_scheduler));
        let lacks_room = !can_add_a_node
            && (needs_eviction || only_eviction_helps)
            && (has_other_pending_pod || !fits_a_node);

        let wanted_by_all: i64 = model
            .apps
            .iter()
            .map(|it| (it.replicas as i64 + 2) * it.written.cpu.max(it.load.cpu * 5 / 4))
            .sum();
        let is_quota_short =
            model.cpu_quota.is_some_and(|hard| hard < wanted_by_all.max(model.cpu_charged() + target.cpu));
        let keeps_memory = self.was_harmed(pod.app) && pod.applied.memory > target.memory;
        let only_cpu_is_off = pod.is_ready && (is_near(pod.applied.memory, target.memory) || keeps_memory);

        // The API server evicts an unready pod only if its PodDisruptionBudget is met and requires
        // at least one healthy pod.
        let pdb_refuses = app.has_pdb && (down > 1 || app.replicas == 1);

        let new_pod = Pod { name: String::new(), ..pod.clone() };
        let has_room_to_surge = !has_other_pending_pod
            && model
                .nodes(self.now)
                .any(|node| model.fits(&new_pod, replacement, node, reserved_by_scheduler));
        let grows = target.cpu > pod.applied.cpu || target.memory > pod.applied.memory;
        let can_surge = app.may_run_twice
            && !app.is_stateful
            && app.mode != "InPlace"
            && !is_quota_short
            && (has_room_to_surge || (grows && can_add_a_node));

        let excuses = [
            (
                self.was_harmed(pod.app)
                    && pod.is_ready
                    && [(pod.applied.cpu, target.cpu), (pod.applied.memory, target.memory)]
                        .into_iter()
                        .all(|(has, wants)| has >= wants || is_near(has, wants)),
                "excused: a shrink did harm, and was put back",
            ),
            (lacks_room, "excused: every group that is large enough is full"),
            (is_quota_short && (only_cpu_is_off || needs_eviction), "excused: the quota is short"),
            (
                app.mode == "InPlace" && !fits_its_node && pod.node.is_some(),
                "excused: InPlace on a full node",
            ),
            (
                pod.is_ready && needs_disruption && app.replicas < 2 && !can_surge,
                "excused: a lone replica that cannot surge",
            ),
            // The app's unready or missing pods are judged too, and each needs its own excuse.
            (pod.is_ready && needs_disruption && down >= tolerated, "excused: siblings are down"),
            (pod.is_ready && model.is_rolling_out(pod.app) && down > 0, "excused: a stalled rollout"),
            (
                pod.is_down && pod.applied.memory_limit >= app.written.memory_limit.map(|it| 8 * it),
                "excused: OOM-killed at 8 times the written memory",
            ),
            (only_eviction_helps && app.mode == "InPlace", "excused: OOM-killed in mode InPlace"),
            (
                pdb_refuses && (only_eviction_helps || (pod.is_down && needs_eviction)),
                "excused: OOM-killed under an unmet PodDisruptionBudget",
            ),
        ];
        excuses.into_iter().find_map(|(applies, excuse)| applies.then_some(excuse))
    }
}

/// A change of less than a tenth is not worth making.
pub(super) fn is_near(has: i64, wants: i64) -> bool {
    (has - wants).abs() * 10 <= has + 10
}
