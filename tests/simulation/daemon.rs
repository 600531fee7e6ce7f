//! The real decisions, with the few lines of the actors that carry them out.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use plimsoll::internals::{
    self as real, Cluster, ContainerUsage, Deletion, Drains, Facts, Histories, Key, Kind, Mark, Originals,
    PodSpec, PodUsage, Record, Resource, ResourceList, Settings, Sizer, Standing, State, UpdaterState,
    Updates, Verdict, Vpa,
};
use serde_json::{Value, json};

use crate::{
    defects::Defect,
    model::{Model, Pod, Size},
    objects::{Object, object},
    referee::Change,
    run::{MAX_DISRUPTIONS, Simulation},
    watch::{NAMESPACE, apply, draft_of, time},
};

pub struct Daemon {
    pub cluster: Cluster,
    pub now: Timestamp,
    settings: Settings,
    /// These stand for their checkpoints too, and so outlast a restart.
    histories: Histories,
    kills_seen: u64,
    memory: UpdaterState,
    facts: Facts,
}

/// What plimsoll says about a pod.
#[derive(Debug)]
pub struct Reason {
    pub needs_nothing: bool,
    #[expect(dead_code, reason = "it is printed with a fault")]
    text: String,
}

impl Daemon {
    pub fn new(scales_down: bool, lowers_limits: bool, defect: Option<Defect>) -> Self {
        // History fades within hours, so that a few days hold many changes of size.
        let fading = json!({"halfLife": "1h", "confidenceInterval": "30m"});
        let policy = if lowers_limits { "ratio" } else { "floor" };
        let mut settings = Object(json!({
            "recommender": {"memoryWindow": "1h", "cpu": fading, "memory": fading},
            "sizing": {"limitPolicy": {"cpu": policy, "memory": policy}},
            "updater": {"minPodAge": "3h", "maxDisruptions": MAX_DISRUPTIONS},
            "nodes": {"clusterApi": {"enabled": true}, "scaleDown": {"enabled": scales_down}},
        }));
        if let Some(Defect::WrongSetting(path, value)) = defect {
            settings = settings.with(path, value.parse::<Value>().unwrap());
        }
        let cluster = Cluster::new("plimsoll".into());
        Self {
            memory: UpdaterState::recall(&cluster),
            cluster,
            now: time(0),
            settings: Settings::parse(&settings.0.to_string()).unwrap(),
            histories: Histories::default(),
            kills_seen: 0,
            facts: Facts::default(),
        }
    }

    pub fn restart(&mut self) {
        self.memory = UpdaterState::recall(&self.cluster);
        self.facts.leading_since = self.now + SignedDuration::from_secs(1);
    }

    /// The pod with the requests that its VPA recommends before any cap, but for the LimitRange's.
    pub fn target_of(&self, model: &Model, pod: &Pod) -> Option<Size> {
        let vpa = self.cluster.vpa(&Key::new(NAMESPACE, model.apps[pod.app].name.as_str()))?;
        let [cpu, memory] = Resource::ALL.map(|it| vpa.status.container("app")?.uncapped_target.amount(it));
        let cpu = cpu.unwrap_or(pod.applied.cpu).min(model.largest_cpu.unwrap_or(i64::MAX));
        Some(Size { cpu, memory: memory?, ..pod.applied })
    }

    fn publish(&mut self, state: &State) {
        if self.cluster.state() != state || *self.cluster.updates() != self.memory.updates {
            let data = json!({State::KEY: json!(state).to_string(), Updates::KEY: json!(self.memory.updates).to_string()});
            apply(
                &mut self.cluster,
                Kind::ConfigMap,
                object("v1", "ConfigMap", State::CONFIG_MAP).with("data", data),
            );
        }
    }
}

fn size_of(spec: &PodSpec) -> Size {
    let resources = &spec.containers[0].resources;
    let [cpu, memory] = Resource::ALL.map(|it| resources.requests.amount(it).unwrap());
    let [cpu_limit, memory_limit] = Resource::ALL.map(|it| resources.limits.amount(it));
    Size { cpu, memory, cpu_limit, memory_limit }
}

impl Simulation {
    /// The webhook.
    pub fn admit(&mut self, pod: &mut Pod) {
        self.catch_up();
        let Daemon { cluster, settings, .. } = &self.daemon;
        let submitted =
            serde_json::from_str(&draft_of(&self.model.apps[pod.app], pod).0.to_string()).unwrap();
        let Ok(sized) = Sizer::new(cluster, settings).size(&submitted) else { return };
        pod.asked = size_of(&sized.spec);
        pod.asked.cpu += self.model.cpu_quota.filter(|_| self.has(Defect::OverrunsQuotas)).unwrap_or(0);
        pod.applied = pod.asked;
        pod.annotations = [
            (Originals::ANNOTATION, json!(sized.originals()).to_string()),
            (real::Pod::SIZED_AT_ADMISSION, String::new()),
        ]
        .into();
    }

    pub fn run_daemon(&mut self) {
        self.catch_up();
        let usage = self.usage();
        self.recommend(&usage);
        self.scale();
        self.update(&usage);
        // A second pass, before the watch has shown anything of the first.
        if self.last_happening == self.now && self.rng.bool() {
            self.update(&usage);
        }
        if self.last_happening == self.now || self.daemon.memory.updates.demands().next().is_some() {
            self.catch_up();
            if self.rng.u8(..20) == 0 {
                self.daemon.restart();
            }
            self.scale();
        }
    }

    /// By the pod's name.
    pub fn reasons(&mut self) -> BTreeMap<String, Reason> {
        let is_truthful = !self.has(Defect::ReportsEveryPodAsBlocked);
        let reason = |Verdict { pod, decision, .. }| {
            let needs_nothing =
                is_truthful && decision.as_ref().is_err_and(|it| it.standing() == Standing::Content);
            let text = decision.map_or_else(|hold| hold.to_string(), |action| action.to_string());
            (pod.key.name.to_string(), Reason { needs_nothing, text })
        };
        self.plan(&self.usage()).1.into_iter().map(reason).collect()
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
                if old != new {
                    self.referee.note_change_of_demand(self.now);
                }
                if new[0] > old[0] || new[1] > old[1] {
                    self.referee
                        .note_edit(self.model.apps.iter().position(|it| it.name == *vpa.key.name).unwrap());
                }
                cluster.apply(Kind::Vpa, Record::Vpa(next));
            }
        }
    }

    fn scale(&mut self) {
        let Daemon { cluster, settings, now, .. } = &self.daemon;
        let listed = self.node_groups();
        let (mut plan, now) = (real::plan(cluster, settings, &listed, *now), *now);
        for back in &plan.withdrawals {
            let group = self.model.groups.iter_mut().find(|it| *it.id == *back.group).unwrap();
            group.target = back.to;
            group.machines.retain(|machine| !back.instances.iter().any(|it| **it == machine.name));
        }
        for up in &plan.scale_ups {
            let added = (up.to - up.from) * if self.has(Defect::OrdersThreeTimesTooMany) { 3 } else { 1 };
            self.model.groups.iter_mut().find(|it| *it.id == *up.group).unwrap().target = up.from + added;
            real::note_resize(&mut plan.state, listed.get(&up.group).unwrap(), up.to, now);
            let is_for_a_demand =
                plan.state.replies.values().any(|it| it.ordered == Some((up.group.clone(), now)));
            (0..added).for_each(|_| self.judge_purchase());
            self.tell(if is_for_a_demand { "node first" } else { "scale-up" }, format!("{up:?}"));
        }
        self.daemon.publish(&plan.state);
        self.shrink(&plan);
        if !plan.scale_ups.is_empty() {
            let Daemon { cluster, settings, .. } = &self.daemon;
            self.judge_orders(real::plan(cluster, settings, &self.node_groups(), now).scale_ups.len());
        }
    }

    fn shrink(&mut self, growth: &real::Plan) {
        let Daemon { cluster, settings, now, facts, .. } = &self.daemon;
        let (mut review, now) =
            (real::review((cluster, &self.node_groups(), growth), settings, facts, *now), *now);
        for (node, need) in &review.undone {
            self.tell("undoing", format!("{}: {need}", node.name));
        }
        for (node, mark) in
            review.marks.iter().filter(|(node, mark)| [node.mark(), *mark].contains(&Some(Mark::Leaving)))
        {
            let mut machines = self.model.groups.iter_mut().flat_map(|it| &mut it.machines);
            let machine = machines.find(|it| *it.name == *node.name).unwrap();
            machine.tainted = (*mark == Some(Mark::Leaving)).then_some(self.now);
            self.tell("taint", format!("{}: {}", node.name, review.verdicts[&node.name].fate));
        }
        for Deletion { instance, node, .. } in review.deletions.values() {
            self.remove_node(instance);
            review.removals.accept(&node.name, now);
        }
        self.daemon.publish(&State { removals: review.removals, ..growth.state.clone() });
        self.catch_up();
    }

    fn drain(&mut self) {
        let Daemon { cluster, settings, now, memory, facts, .. } = &mut self.daemon;
        if cluster.state().removals.draining().next().is_none() {
            return;
        }
        let (cluster, now) = (memory.review(cluster, settings, *now), *now);
        let Drains { evictions, waits } = real::drain(&cluster, settings, (facts, memory), now);
        memory.updates.drains = waits;
        for pod in evictions {
            self.change(&pod.key.name, Change::Drain);
            self.daemon.memory.note_moved(&cluster, &pod, now);
            self.tell("move", &pod.key.name);
        }
    }

    fn plan(&mut self, usage: &[PodUsage]) -> (Cluster, Vec<Verdict>) {
        let Daemon { cluster, settings, now, memory, .. } = &mut self.daemon;
        let (cluster, mut facts) = (memory.review(cluster, settings, *now), Facts::default());
        facts.measure(usage, *now);
        let verdicts = real::plan_updates(&cluster, settings, &facts, *now);
        (cluster, verdicts)
    }

    fn update(&mut self, usage: &[PodUsage]) {
        if self.has(Defect::NeverUpdatesPods) {
            return;
        }
        self.drain();
        let ((cluster, verdicts), now) = (self.plan(usage), time(self.now));
        self.daemon.memory.note_demands(&verdicts, now);
        for Verdict { pod, vpa, decision, .. } in &verdicts {
            let Ok(action) = decision else { continue };
            let name = &*pod.key.name;
            self.change(
                name,
                action.patch().map_or(Change::Evict, |patch| Change::Resize(size_of(&patch.spec))),
            );
            if let Some(patch) = action.patch() {
                let annotations =
                    &mut self.model.pods.iter_mut().find(|it| it.name == name).unwrap().annotations;
                annotations
                    .extend(patch.originals.iter().map(|it| (Originals::ANNOTATION, json!(it).to_string())));
                for (key, value) in &patch.records {
                    match value {
                        Some(value) => drop(annotations.insert(key, value.clone())),
                        None => drop(annotations.remove(key)),
                    }
                }
            }
            let kind = match action.patch() {
                Some(_) => "resize",
                None if action.is_rescue() => "rescue",
                None => "eviction",
            };
            self.tell(kind, format!("{name}: {action}"));
            self.daemon.memory.note_done(&cluster, vpa, pod, action, now);
        }
        self.daemon.publish(&cluster.state().clone());
    }
}
