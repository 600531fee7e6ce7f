//! The promises, judged by the model alone.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    MAX_DISRUPTIONS, STILLNESS_BEGINS, Simulation,
    daemon::size_of,
    model::{Pod, Size, held_for_the_scheduler},
    watch::time,
};
use crate::{
    disruption::{Action, Standing, Verdict},
    model::Resource,
    nodes::ScaleUp,
};

#[derive(Default)]
pub struct Referee {
    pub faults: Vec<String>,
    promises: Vec<Promise>,
    /// When something last upset the cluster, rolled a pod or moved a target, and when the last finished removal began.
    pub last_news: i64,
    last_removal: Option<(String, Timestamp)>,
    /// By app, the disrupted pods that are not back, and when the last was disrupted.
    under_way: BTreeMap<usize, (usize, i64)>,
}

/// Made with each eviction of a pod that has a node.
struct Promise {
    app: usize,
    size: Size,
    replacement: Option<String>,
}

impl Referee {
    /// Nobody could have foreseen what has just happened.
    pub fn excuse_promises(&mut self) {
        self.promises.clear();
    }
}

impl Simulation {
    fn require(&mut self, holds: bool, fault: impl FnOnce() -> String) {
        if !holds {
            let fault = fault();
            self.tell("FAULT", &fault);
            self.referee.faults.push(fault);
        }
    }

    pub(super) fn judge_action(&mut self, at: usize, action: &Action, predicted: Size) {
        let (model, pod) = (&self.model, self.model.pods[at].clone());
        let (app, resize) = (&model.apps[pod.app], action.patch().map(|patch| size_of(&patch.spec)));
        let stops_it = resize.is_none_or(|size| model.restarts(&pod, size));
        let is_failing = !pod.is_ready && (pod.node.is_none() || pod.killed.is_some());
        // One that is waiting for a restart has been counted, and only must not make things worse.
        let is_counted = model.will_restart(&pod);
        let up = if is_counted {
            model.live_pods(pod.app).filter(|it| it.is_ready).count()
        } else {
            model.serving(pod.app)
        };
        let down = (app.replicas + usize::from(pod.is_ready)).saturating_sub(up);
        let is_disruption = stops_it && !is_failing;
        let is_long_down = !pod.is_ready && self.now - pod.ready_changed >= 10;
        let is_taken_back = resize == Some(pod.applied);
        let in_use = app.load.memory;
        let rules = [
            (self.now < STILLNESS_BEGINS, "under a steady load"),
            (!is_disruption || is_long_down || down <= (app.replicas / 2).max(1), "beyond the tolerance"),
            (!is_disruption || app.replicas >= 2, "below minReplicas"),
            (!(is_disruption && app.has_pdb && pod.is_ready) || down <= 1, "against its PodDisruptionBudget"),
            (is_failing || is_taken_back || !model.is_rolling_out(pod.app), "during a rollout"),
            (resize.is_some() || app.mode != "InPlace" || pod.node.is_none(), "by eviction in mode InPlace"),
            (
                resize.is_none_or(|size| self.refusal(size, pod.asked.cpu).is_none()),
                "by a resize that is refused",
            ),
            (
                stops_it
                    || resize
                        .and_then(|it| it.memory_limit)
                        .is_none_or(|to| to >= in_use || Some(to) >= pod.applied.memory_limit),
                "to a limit below its use",
            ),
            (
                model.lowers_limits
                    || resize.unwrap_or(predicted).memory_limit >= app.written.memory_limit
                    || is_taken_back,
                "to a limit below the written one",
            ),
            (
                !pod.is_down
                    || model.has_new_kubelets
                    || resize.is_none_or(|size| size.memory_limit <= pod.asked.memory_limit),
                "by a resize that its kubelet cannot apply",
            ),
        ];
        for (holds, fault) in rules {
            self.require(holds, || format!("{} was changed {fault}: {action}", pod.name));
        }
        if is_disruption && !is_counted {
            self.count_disruption(pod.app, down);
        }
        if resize.is_none() && pod.node.is_some() {
            self.referee.promises.push(Promise { app: pod.app, size: predicted, replacement: None });
        }
    }

    /// An eviction for a drain.
    pub(super) fn judge_move(&mut self, at: usize, predicted: Size) {
        let (model, pod) = (&self.model, self.model.pods[at].clone());
        let (app, is_counted) = (&model.apps[pod.app], model.will_restart(&pod));
        let up = model
            .live_pods(pod.app)
            .filter(|it| it.is_ready && (is_counted || !model.will_restart(it)))
            .count();
        let down = (app.replicas + 1).saturating_sub(up);
        let rules = [
            (
                model
                    .nodes(self.now)
                    .any(|(it, _)| it.tainted.is_some() && Some(&it.name) == pod.node.as_ref()),
                "from a node that stays",
            ),
            (!pod.is_ready || down <= (app.replicas / 2).max(1), "beyond the tolerance"),
            (!(pod.is_ready && app.has_pdb) || down <= 1, "against its PodDisruptionBudget"),
            (self.now < STILLNESS_BEGINS, "long after the load has settled"),
        ];
        for (holds, fault) in rules {
            self.require(holds, || format!("{} was moved {fault}", pod.name));
        }
        if pod.is_ready && !is_counted {
            self.count_disruption(pod.app, down);
        }
        self.referee.promises.push(Promise { app: pod.app, size: predicted, replacement: None });
    }

    pub(super) fn judge_removal(&mut self, node: &str, began: Timestamp) {
        let resident =
            self.model.pods.iter().find(|pod| pod.node.as_deref() == Some(node)).map(|pod| pod.name.clone());
        self.require(resident.is_none(), || format!("{node} was removed with {resident:?} on it"));
        self.referee.last_removal = Some((node.into(), began));
    }

    pub(super) fn judge_purchase(&mut self) {
        let regret =
            self.referee.last_removal.clone().filter(|(_, began)| *began > time(self.referee.last_news));
        self.require(regret.is_none(), || {
            format!("a node was bought, though nothing has changed since {regret:?} went")
        });
    }

    fn count_disruption(&mut self, app: usize, down: usize) {
        let entry = self.referee.under_way.entry(app).or_default();
        *entry = ((entry.0 + 1).min(down), self.now);
        let under_way: usize = self.referee.under_way.values().map(|(pods, _)| pods).sum();
        self.require(under_way <= MAX_DISRUPTIONS, || format!("{under_way} disruptions are under way"));
    }

    pub(super) fn judge_creation(&mut self, pod: &Pod, refusal: Option<&str>, as_written: Option<&str>) {
        let promises = &mut self.referee.promises;
        let promise = promises.iter_mut().find(|it| it.app == pod.app && it.replacement.is_none());
        let is_promised = promise.is_some() && pod.revision == self.model.apps[pod.app].revision;
        let has_grown = promise
            .as_ref()
            .is_none_or(|it| pod.asked.cpu > it.size.cpu || pod.asked.memory > it.size.memory);
        if refusal.is_none() {
            promise.into_iter().for_each(|it| it.replacement = Some(pod.name.clone()));
            // A pod that nobody expected, or a recommendation that has risen since, is news.
            if has_grown {
                self.referee.excuse_promises();
            }
        }
        let is_rescued = self.model.pods.iter().any(|it| it.app == pod.app && !it.is_live() && !it.is_ready);
        let may_be_refused = as_written.is_some() && (!is_promised || is_rescued);
        self.require(refusal.is_none() || may_be_refused, || {
            format!("{} is refused by {refusal:?}", pod.name)
        });
    }

    /// A replacement may wait for its predecessor to terminate, and for nothing else.
    pub(super) fn check_promises(&mut self) {
        let (model, now) = (&self.model, self.now);
        self.referee.under_way.retain(|app, (pods, since)| {
            *pods = model.apps[*app].replicas.saturating_sub(model.serving(*app)).min(*pods);
            *pods > 0 && now - *since < 60
        });
        let is_unplaced =
            |name: &String| model.pods.iter().any(|pod| pod.name == *name && pod.node.is_none());
        self.referee.promises.retain(|promise| promise.replacement.as_ref().is_none_or(is_unplaced));
        let is_due = |it: &&Promise| model.pods.iter().all(|pod| pod.app != it.app || pod.is_live());
        let stranded = self.referee.promises.iter().filter(is_due).find_map(|it| it.replacement.clone());
        self.require(stranded.is_none(), || format!("{stranded:?} has no place, though it was promised one"));
    }

    /// `again` is what a second pass would order at once.
    pub(super) fn judge_order(&mut self, again: &[ScaleUp]) {
        let model = &self.model;
        let failed =
            model.groups.iter().flat_map(|it| &it.machines).filter(|it| it.ready_at.is_none()).count();
        let coming = model.groups.iter().map(|it| it.target as usize).sum::<usize>()
            - model.nodes(self.now).count()
            - failed;
        let pending = model.pods.iter().filter(|pod| pod.node.is_none()).count();
        let wanting = pending + self.daemon.world.cluster.updates().demands().count();
        let is_first = model
            .groups
            .iter()
            .flat_map(|it| &it.machines)
            .all(|it| it.ready_at.is_none_or(|at| at <= self.now));
        self.require(again.is_empty(), || format!("{again:?} is ordered twice"));
        self.require(!is_first || coming <= wanting, || {
            format!("{coming} nodes are coming for {wanting} pods")
        });
    }

    /// Each pod is near its target, unless the model shows what keeps it from that.
    pub(super) fn check_sizes(&mut self) {
        for Verdict { pod, vpa, decision, .. } in self.verdicts() {
            let model = &self.model;
            let pod = model.pods.iter().find(|it| *it.name == *pod.key.name).unwrap();
            let app = &model.apps[pod.app];
            let needs =
                vpa.status.container("app").map(|it| Resource::ALL.map(|of| it.uncapped_target.amount(of)));
            let [cpu, memory] = needs.unwrap_or_default();
            let cpu = cpu.unwrap_or(pod.applied.cpu).min(model.largest_cpu.unwrap_or(i64::MAX));
            let target = Size { cpu, memory: memory.unwrap_or(pod.applied.memory), ..pod.applied };
            let is_near = |has: i64, wants: i64| (has - wants).abs() * 10 <= has + 10;
            let is_on_target =
                is_near(pod.applied.cpu, target.cpu) && is_near(pod.applied.memory, target.memory);

            let node = model.nodes(self.now).find(|(it, _)| Some(&it.name) == pod.node.as_ref());
            let fits_its_node =
                node.is_some_and(|node| model.fits(pod, target, node, held_for_the_scheduler));
            let needs_disruption = app.mode == "Recreate" || !fits_its_node || model.restarts(pod, target);
            let wanted_by_all: i64 = model
                .apps
                .iter()
                .map(|it| (it.replicas as i64 + 2) * it.written.cpu.max(it.load.cpu * 5 / 4))
                .sum();
            let is_short_of_room = model.groups.iter().any(|it| it.target == it.max)
                || model
                    .cpu_quota
                    .is_some_and(|hard| hard < wanted_by_all.max(model.cpu_charged() + target.cpu));
            // A PodDisruptionBudget that is not met keeps even unready pods from being evicted.
            let is_beyond_rescue =
                |pod: &Pod| (app.mode == "InPlace" || app.has_pdb) && pod.killed.is_some() && !pod.is_ready;
            // Kills raise memory to at most 8 times the written size, so a pod that is down there stays down.
            let is_at_kill_bound = |pod: &Pod| {
                pod.is_down && pod.applied.memory_limit >= app.written.memory_limit.map(|it| 8 * it)
            };
            let is_unreachable = is_short_of_room
                || model.live_pods(pod.app).any(is_at_kill_bound)
                || (app.replicas < 2 && needs_disruption)
                || (app.mode == "InPlace" && !fits_its_node)
                || model.live_pods(pod.app).any(is_beyond_rescue);

            let hold = decision.as_ref().err();
            let fault = format!("{} ends at {:?}, not {target:?}: {hold:?}", pod.name, pod.applied);
            let is_done =
                is_on_target && pod.is_ready && hold.is_some_and(|it| it.standing() == Standing::Content);
            *self.tally.entry(if is_done { "on target" } else { "out of reach" }).or_default() += 1;
            self.require(is_done || is_unreachable, || fault);
        }
    }
}
