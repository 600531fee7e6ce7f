//! Runs the real planner, recommender and sizing, and applies the planner's effects to the model, as
//! the actors do to a cluster.

use std::collections::BTreeMap;

use jiff::Timestamp;
use plimsoll::internals::{
    self as real, Cluster, ContainerUsage, Facts, GroupListing, Histories, Inputs, Key, Kind, Mark,
    NodeEffects, NodeReview, Originals, Outcome, Plan, Planner, PodEffect, PodScope, PodSpec, PodUsage,
    PodVerdict, Record, Resource, ResourceList, Settings, Severity, Sizer, State, StrayPod, Task, Update,
    Vpa,
};
use serde_json::{Value, json};

use crate::{
    control_plane::RELEASED_FROM,
    defects::Defect,
    model::{Model, Pod, Size},
    objects::{Object, object},
    referee::Change,
    run::{MAX_DISRUPTIONS, Simulation},
    watch::{NAMESPACE, apply, pod_manifest, time},
};

pub struct Daemon {
    pub cluster: Cluster,
    pub now: Timestamp,
    settings: Settings,
    /// The histories also stand in for their checkpoints, so they survive a restart.
    histories: Histories,
    kills_seen: u64,
    planner: Planner,
    /// The state that was last saved to the ConfigMap.
    saved: State,
    /// A node review that is held until the next pass, to simulate a slow review.
    slow_review: Option<NodeReview>,
}

/// The reason that plimsoll reports for a pod.
#[derive(Debug)]
pub struct Reason {
    pub needs_nothing: bool,
    #[expect(dead_code, reason = "it is printed with a fault")]
    text: String,
}

impl Daemon {
    pub fn new(scales_down: bool, model: &Model, defect: Option<Defect>) -> Self {
        // History decays within hours, so that a few simulated days contain many changes of size.
        let decay = json!({"halfLife": "1h", "confidenceInterval": "30m"});
        let policy = if model.lowers_limits { "ratio" } else { "floor" };
        let mut settings = Object(json!({
            "recommender": {"memoryWindow": "1h", "cpu": decay, "memory": decay},
            "sizing": {"limitPolicy": {"cpu": policy, "memory": policy}},
            "updater": {"minPodAge": "3h", "maxDisruptions": MAX_DISRUPTIONS, "watchAfterCanary": "1h"},
            "nodes": {"clusterApi": {"enabled": true}, "scaleDown": {"enabled": scales_down, "consolidate": model.consolidates}},
        }));
        if let Some(Defect::WrongSetting(path, value)) = defect {
            settings = settings.with(path, value.parse::<Value>().unwrap());
        }
        let cluster = Cluster::new("plimsoll".into());
        Self {
            planner: Planner::new(&cluster),
            cluster,
            now: time(0),
            settings: Settings::parse(&settings.0.to_string()).unwrap(),
            histories: Histories::default(),
            kills_seen: 0,
            saved: State::default(),
            slow_review: None,
        }
    }

    pub fn restart(&mut self) {
        self.planner = Planner::take_over(&self.cluster);
        self.slow_review = None;
    }

    /// The pod's size with its VPA's uncapped target as requests. Only the LimitRange's CPU maximum is applied.
    pub fn target_of(&self, model: &Model, pod: &Pod) -> Option<Size> {
        let vpa = self.cluster.vpa(&Key::new(NAMESPACE, model.apps[pod.app].name.as_str()))?;
        let [cpu, memory] = Resource::ALL.map(|it| vpa.status.container("app")?.uncapped_target.amount(it));
        let cpu = cpu.unwrap_or(pod.applied.cpu).min(model.max_container_cpu.unwrap_or(i64::MAX));
        Some(Size { cpu, memory: memory?, ..pod.applied })
    }

    fn step(&mut self, task: Task, usage: &[PodUsage]) -> Plan {
        let (Self { cluster, settings, now, planner, .. }, mut facts) = (self, Facts::default());
        facts.measure(usage, *now);
        planner.step(Inputs { cluster, settings, facts: &facts, now: *now }, task)
    }

    fn save(&mut self) {
        if self.saved != *self.planner.state() {
            self.saved = self.planner.state().clone();
            let mut data = self.saved.encode().patch(&[])["data"].take();
            data.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            apply(
                &mut self.cluster,
                Kind::ConfigMap,
                object("v1", "ConfigMap", State::CONFIG_MAP).with("data", data),
            );
        }
        self.planner.record_save(Ok(&self.saved));
    }
}

fn size_of(spec: &PodSpec) -> Size {
    let resources = &spec.containers[0].resources;
    let [cpu, memory] = Resource::ALL.map(|it| resources.requests.amount(it).unwrap());
    let [cpu_limit, memory_limit] = Resource::ALL.map(|it| resources.limits.amount(it));
    Size { cpu, memory, cpu_limit, memory_limit }
}

impl Simulation {
    /// Sizes a new pod as the webhook would.
    pub fn admit(&mut self, pod: &mut Pod) {
        self.sync_cache();
        let Daemon { cluster, settings, .. } = &self.daemon;
        let submitted =
            serde_json::from_str(&pod_manifest(&self.model.apps[pod.app], pod).0.to_string()).unwrap();
        let Ok(sized) = Sizer::new(cluster, settings).size(&submitted) else { return };
        pod.desired = size_of(&sized.spec);
        pod.desired.cpu += self.model.cpu_quota.filter(|_| self.has(Defect::OverrunsQuotas)).unwrap_or(0);
        pod.applied = pod.desired;
        pod.annotations = [
            (Originals::ANNOTATION, json!(sized.originals()).to_string()),
            (real::Pod::SIZED_AT_ADMISSION, String::new()),
        ]
        .into();
    }

    pub fn run_daemon(&mut self) {
        self.sync_cache();
        let usage = self.usage();
        self.recommend(&usage);
        self.scale();
        self.update(&usage);
        // Sometimes run a second pass before the cache has seen any effect of the first.
        if self.last_event_at == self.now && self.rng.bool() {
            self.update(&usage);
        }
        if self.last_event_at == self.now || !self.daemon.saved.replacements.is_empty() {
            self.sync_cache();
            if self.rng.u8(..20) == 0 {
                self.daemon.restart();
            }
            self.scale();
        }
    }

    /// The reason that plimsoll reports for each pod, by pod name.
    pub fn reasons(&mut self) -> BTreeMap<String, Reason> {
        let is_truthful = !self.has(Defect::ReportsEveryPodAsBlocked);
        let reason = |PodVerdict { pod, decision, .. }| {
            let needs_nothing =
                is_truthful && decision.as_ref().is_err_and(|it| it.severity() == Severity::NothingToDo);
            let text =
                decision.map_or_else(|skip_reason| skip_reason.to_string(), |action| action.to_string());
            (pod.key.name.to_string(), Reason { needs_nothing, text })
        };
        let usage = self.usage();
        self.daemon.step(Task::UpdatePods(PodScope::AllPods), &usage).pods.into_iter().map(reason).collect()
    }

    fn usage(&self) -> Vec<PodUsage> {
        let measure = |pod: &Pod| {
            let (load, mut usage) = (self.model.apps[pod.app].load, ResourceList::default());
            usage.set(Resource::Cpu, Resource::Cpu.quantity(load.cpu));
            usage.set(Resource::Memory, Resource::Memory.quantity(load.memory));
            let containers = [ContainerUsage { name: "app".into(), usage: usage.amounts() }].into();
            PodUsage { pod: Key::new(NAMESPACE, pod.name.as_str()), time: time(self.now), containers }
        };
        self.model.pods.iter().filter(|pod| pod.is_ready).map(measure).collect()
    }

    fn recommend(&mut self, usage: &[PodUsage]) {
        let Daemon { cluster, settings, now, histories, kills_seen, .. } = &mut self.daemon;
        let before = cluster.clone();
        histories.observe_kills(&before, settings, *kills_seen, *now);
        *kills_seen = before.kills().count();
        histories.observe(&before, settings, usage, *now);
        let sizer = Sizer::new(&before, settings);
        for vpa in before.vpas() {
            histories.update_limit_evidence(&before, settings, vpa, *now);
            let limit_evidence = histories.limit_evidence(&before, settings, vpa, *now);
            let status = histories.status(&before, settings, vpa, None, *now);
            let next = Vpa { limit_evidence, ..Vpa::clone(vpa) };
            let status = histories.worth_publishing(&before, settings, &next, status, *now);
            let next = sizer.with_status(&next, status, *now);
            if next.status.supersedes(&vpa.status) || next.limit_evidence != vpa.limit_evidence {
                let target =
                    |vpa: &Vpa| Resource::ALL.map(|it| vpa.status.container("app")?.target.amount(it));
                let (old, new) = (target(vpa), target(&next));
                // Under a quota an app's demand is its share, which its condition states.
                let share = |vpa: &Vpa| vpa.status.condition("Capped").map(|it| it.message.clone());
                if old != new || (self.model.cpu_quota.is_some() && share(vpa) != share(&next)) {
                    self.referee.note_change_of_demand(self.now);
                }
                if new[0] > old[0] || new[1] > old[1] {
                    self.referee.note_larger_target(
                        &self.model,
                        self.model.apps.iter().position(|it| it.name == *vpa.key.name).unwrap(),
                    );
                }
                cluster.apply(Kind::Vpa, Record::Vpa(next));
            }
        }
    }

    fn listing(&self) -> GroupListing {
        GroupListing { groups: self.node_groups(), ..GroupListing::default() }
    }

    fn scale(&mut self) {
        let listing = self.listing();
        let plan = self.daemon.step(Task::AddNodes(&listing), &[]);
        let mut has_ordered = false;
        for resize in self.daemon.planner.effects_safe_to_run(plan.node_effects).resizes {
            let added = resize.nodes_added() * if self.has(Defect::OrdersThreeTimesTooMany) { 3 } else { 1 };
            let group = self.model.groups.iter_mut().find(|it| *it.id == *resize.group.id).unwrap();
            group.target = if added > 0 { resize.group.target + added } else { resize.to };
            group.machines.retain(|machine| !resize.instances.iter().any(|it| **it == machine.name));
            let Daemon { planner, settings, now, .. } = &mut self.daemon;
            planner.record_group_resize(&resize, &Ok(()), settings, *now);
            let mut orders = planner.state().replacements.values().filter_map(|it| it.target.order.as_ref());
            let is_for_a_replacement = orders.any(|order| order.group == resize.group.id && order.at == *now);
            if added > 0 {
                has_ordered = true;
                (0..added).for_each(|_| self.judge_purchase());
                let kind = if is_for_a_replacement { "node first" } else { "scale-up" };
                self.log_event(kind, format!("{} to {}", resize.group.id, resize.to));
            }
        }
        self.daemon.save();
        self.scale_down();
        if has_ordered {
            let (listing, Daemon { cluster, settings, now, .. }) = (self.listing(), &self.daemon);
            let inputs = Inputs { cluster, settings, facts: &Facts::default(), now: *now };
            let new_leaders_plan = Planner::take_over(cluster).step(inputs, Task::AddNodes(&listing));
            self.judge_orders(new_leaders_plan.scale_up.unwrap().scale_ups.len());
        }
    }

    fn scale_down(&mut self) {
        let (listing, Daemon { cluster, settings, now, planner, slow_review, .. }) =
            (self.listing(), &mut self.daemon);
        let is_slow = slow_review.is_none() && self.rng.u8(..4) == 0 && self.now - self.last_event_at < 6;
        let review =
            slow_review.take().unwrap_or_else(|| planner.reviewer(cluster, &listing, *now).review(settings));
        if is_slow {
            *slow_review = Some(review);
            return;
        }
        let Plan { nodes, ended_early, node_effects, consolidation_notices, .. } =
            self.daemon.step(Task::RemoveNodes(&listing, &review), &[]);
        self.daemon.save();
        let NodeEffects { marks, resizes, .. } = self.daemon.planner.effects_safe_to_run(node_effects);
        ended_early
            .iter()
            .for_each(|(node, reason)| self.log_event("undoing", format!("{}: {reason}", node.name)));
        for notice in consolidation_notices {
            let kind = match notice.labels().1 {
                "started" => "consolidation",
                "finished" => "finished consolidation",
                _ => "abandoned consolidation",
            };
            self.log_event(kind, notice.to_string());
        }
        for machine in self.model.groups.iter_mut().flat_map(|it| &mut it.machines) {
            machine.is_avoided = self.model.consolidates
                && marks.iter().any(|(node, mark)| *node.name == *machine.name && mark.is_some());
        }
        for (node, mark) in
            marks.iter().filter(|(node, mark)| [node.mark(), *mark].contains(&Some(Mark::Leaving)))
        {
            let mut machines = self.model.groups.iter_mut().flat_map(|it| &mut it.machines);
            let machine = machines.find(|it| *it.name == *node.name).unwrap();
            machine.tainted = (*mark == Some(Mark::Leaving)).then_some(self.now);
            self.log_event("taint", format!("{}: {}", node.name, nodes[&node.name].decision));
        }
        for resize in resizes {
            match resize.instances.first() {
                Some(machine) => self.remove_node(machine),
                None => {
                    self.judge_consolidation_order(&resize.group.id);
                    self.model.groups.iter_mut().find(|it| *it.id == *resize.group.id).unwrap().target =
                        resize.to;
                    self.log_event("consolidation order", format!("{} to {}", resize.group.id, resize.to));
                }
            }
            let Daemon { planner, settings, now, .. } = &mut self.daemon;
            planner.record_group_resize(&resize, &Ok(()), settings, *now);
        }
        self.daemon.save();
        self.sync_cache();
    }

    fn update(&mut self, usage: &[PodUsage]) {
        if self.has(Defect::NeverUpdatesPods) {
            return;
        }
        let (mut effects, now) =
            (self.daemon.step(Task::UpdatePods(PodScope::AllPods), usage).pod_effects, self.daemon.now);
        while let Some(effect) = self.daemon.planner.next_pod_effect(&mut effects, &self.daemon.settings, now)
        {
            match &effect {
                PodEffect::Drain(pod) => {
                    self.change(&pod.key.name, Change::Drain);
                    self.log_event("move", &pod.key.name);
                }
                PodEffect::Update(update) => self.make_update(update),
                PodEffect::BeginSurge(release) => {
                    let (name, action) =
                        (&release.pod.key.name, release.update.as_ref().map(|it| &it.action));
                    self.begin_surge(name, if action.is_some() { Change::Evict } else { Change::Drain });
                    self.log_event(
                        "surge",
                        format!("{name}: {}", action.map_or("a drain".into(), ToString::to_string)),
                    );
                    if self.has(Defect::EndsSurgesAtOnce) {
                        self.end_surge(name);
                    }
                }
                PodEffect::EndSurge(..) | PodEffect::UndoSurge(..) if self.has(Defect::NeverEndsSurges) => {
                    continue;
                }
                PodEffect::EndSurge(pod, _) | PodEffect::UndoSurge(pod, StrayPod::Evict, _) => {
                    self.end_surge(&pod.key.name);
                    self.log_event("end of a surge", &pod.key.name);
                }
                PodEffect::UndoSurge(pod, stray, cause) => {
                    let pod = self.model.pods.iter_mut().find(|it| *it.name == *pod.key.name).unwrap();
                    let detail = format!("{}: {cause:?}", pod.name);
                    if let StrayPod::Unmark(_) = stray {
                        pod.annotations.remove(RELEASED_FROM);
                    } else if std::mem::take(&mut pod.is_released) {
                        self.referee.note_app_change(pod.app);
                        self.referee.note_change_of_demand(self.now);
                        self.log_event("undone surge", detail);
                    }
                }
                // The model's controllers never back off.
                PodEffect::WakeController(_) => {}
            }
            self.daemon.planner.record_pod_effect(&mut effects, &effect, Outcome::Done, now);
        }
        if self.daemon.planner.has_urgent_shrinks(now) || self.daemon.planner.has_surges(now) {
            self.last_event_at = self.now;
        }
        self.daemon.save();
    }

    fn make_update(&mut self, Update { pod, action, .. }: &Update) {
        let name = &*pod.key.name;
        self.change(name, action.patch().map_or(Change::Evict, |patch| Change::Resize(size_of(&patch.spec))));
        if let Some(patch) = action.patch() {
            let annotations = &mut self.model.pods.iter_mut().find(|it| it.name == name).unwrap().annotations;
            annotations
                .extend(patch.originals.iter().map(|it| (Originals::ANNOTATION, json!(it).to_string())));
            annotations.insert("plimsoll.dev/resized-at", time(self.now).to_string());
            for (key, value) in &patch.annotations_to_write {
                match value {
                    Some(value) => drop(annotations.insert(key, value.clone())),
                    None => drop(annotations.remove(key)),
                }
            }
        }
        // The room that a shrink had freed is needed again.
        if action.update_reason.label() == "PutBack" {
            self.referee.note_change_of_demand(self.now);
        }
        if action.is_canary || action.update_reason.label() == "PutBack" {
            *self.tally.entry(if action.is_canary { "canary" } else { "put-back" }).or_default() += 1;
        }
        let kind = match action.patch() {
            Some(_) => "resize",
            None if action.is_rescue() => "rescue",
            None => "eviction",
        };
        self.log_event(kind, format!("{name}: {action}"));
    }
}
