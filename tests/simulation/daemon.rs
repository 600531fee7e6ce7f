//! The real decisions, with the few lines of the actors that carry them out.

use serde_json::json;

use super::{
    MAX_DISRUPTIONS, Simulation,
    model::{Pod, Size},
    watch::{draft_of, time},
};
use crate::{
    api::Vpa,
    cluster::{
        Kind, Originals, Record,
        fixture::{World, object},
    },
    disruption::{
        self, Action, Facts, Memory, Verdict,
        scale_down::{self, Deletion, Drains},
    },
    model::{ContainerUsage, Key, Mark, PodSpec, PodUsage, Resource, ResourceList, State, Updates},
    nodes,
    recommend::Histories,
    sizing::Sizer,
};

pub struct Daemon {
    pub world: World,
    /// These stand for their checkpoints too, and so outlast a restart.
    histories: Histories,
    kills_seen: u64,
    memory: Memory,
    facts: Facts,
}

impl Daemon {
    pub fn new(scales_down: bool, lowers_limits: bool) -> Self {
        let mut world = World::default();
        // History fades within hours, so that a few days hold many changes of size.
        let fading = "{halfLife: 1h, confidenceInterval: 30m}";
        let policy = if lowers_limits { "ratio" } else { "floor" };
        world.configure(&format!(
            "recommender: {{memoryWindow: 1h, cpu: {fading}, memory: {fading}}}\n\
             sizing: {{limitPolicy: {{cpu: {policy}, memory: {policy}}}}}\n\
             updater: {{minPodAge: 3h, maxDisruptions: {MAX_DISRUPTIONS}}}\n\
             nodes: {{clusterApi: {{enabled: true}}, scaleDown: {{enabled: {scales_down}}}}}"
        ));
        let (histories, facts) = Default::default();
        Self { memory: Memory::recall(&world.cluster), world, histories, kills_seen: 0, facts }
    }

    pub fn restart(&mut self) {
        self.memory = Memory::recall(&self.world.cluster);
        self.facts.leading_since = self.world.now + jiff::SignedDuration::from_secs(1);
    }

    fn publish(&mut self, state: &State) {
        let cluster = &self.world.cluster;
        if cluster.state() != state || *cluster.updates() != self.memory.updates {
            let data = json!({State::KEY: json!(state).to_string(), Updates::KEY: json!(self.memory.updates).to_string()});
            self.world.add(object("v1", "ConfigMap", State::CONFIG_MAP).with("data", data));
        }
    }
}

pub fn size_of(spec: &PodSpec) -> Size {
    let resources = &spec.containers[0].resources;
    let [cpu, memory] = Resource::ALL.map(|it| resources.requests.amount(it).unwrap());
    let [cpu_limit, memory_limit] = Resource::ALL.map(|it| resources.limits.amount(it));
    Size { cpu, memory, cpu_limit, memory_limit }
}

impl Simulation {
    /// The webhook.
    pub(super) fn admit(&mut self, pod: &mut Pod) {
        self.catch_up();
        let World { cluster, settings, .. } = &self.daemon.world;
        let submitted =
            serde_json::from_str(&draft_of(&self.model.apps[pod.app], pod).0.to_string()).unwrap();
        let Ok(sized) = Sizer::new(cluster, settings).size(&submitted) else { return };
        (pod.asked, pod.applied) = (size_of(&sized.spec), size_of(&sized.spec));
        let originals = sized.originals();
        pod.annotations = [
            (Originals::ANNOTATION, json!(originals).to_string()),
            (crate::model::Pod::SIZED_AT_ADMISSION, String::new()),
        ]
        .into();
    }

    pub(super) fn run_daemon(&mut self) {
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

    fn usage(&self) -> Vec<PodUsage> {
        let measure = |pod: &Pod| {
            let (load, mut usage) = (self.model.apps[pod.app].load, ResourceList::default());
            usage.set(Resource::Cpu, Resource::Cpu.quantity(load.cpu));
            usage.set(Resource::Memory, Resource::Memory.quantity(load.memory));
            let containers = [ContainerUsage { name: "app".into(), usage: usage.amounts() }].into();
            PodUsage { pod: Key::new("shop", pod.name.as_str()), time: time(self.now), containers }
        };
        self.model.pods.iter().filter(|pod| pod.is_ready).map(measure).collect()
    }

    fn recommend(&mut self, usage: &[PodUsage]) {
        let Daemon { world: World { cluster, settings, now }, histories, kills_seen, .. } = &mut self.daemon;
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
                let target = |vpa: &Vpa| vpa.status.container("app").map(|it| it.target.amounts());
                if target(&next) != target(vpa) {
                    self.referee.last_news = self.now;
                }
                cluster.apply(Kind::Vpa, Record::Vpa(next));
            }
        }
    }

    fn scale(&mut self) {
        let World { cluster, settings, now } = &self.daemon.world;
        let listed = self.node_groups();
        let (mut plan, now) = (nodes::plan(cluster, settings, &listed, *now), *now);
        for back in &plan.withdrawals {
            let group = self.model.groups.iter_mut().find(|it| *it.id == *back.group).unwrap();
            group.target = back.to;
            group.machines.retain(|machine| !back.instances.iter().any(|it| **it == machine.name));
        }
        for up in &plan.scale_ups {
            self.model.groups.iter_mut().find(|it| *it.id == *up.group).unwrap().target = up.to;
            nodes::note_resize(&mut plan.state, listed.get(&up.group).unwrap(), up.to, now);
            let is_for_a_demand =
                plan.state.replies.values().any(|it| it.ordered == Some((up.group.clone(), now)));
            self.judge_purchase();
            self.tell(if is_for_a_demand { "node first" } else { "scale-up" }, format!("{up:?}"));
        }
        self.daemon.publish(&plan.state);
        self.shrink(&plan);
        if !plan.scale_ups.is_empty() {
            let World { cluster, settings, .. } = &self.daemon.world;
            self.judge_order(&nodes::plan(cluster, settings, &self.node_groups(), now).scale_ups);
        }
    }

    fn shrink(&mut self, growth: &nodes::Plan) {
        let Daemon { world: World { cluster, settings, now }, facts, .. } = &self.daemon;
        let (mut review, now) =
            (scale_down::review((cluster, &self.node_groups(), growth), settings, facts, *now), *now);
        for (node, need) in &review.undone {
            self.tell("undoing", format!("{}: {need}", node.name));
        }
        for (node, mark) in
            review.marks.iter().filter(|(node, mark)| [node.mark(), *mark].contains(&Some(Mark::Leaving)))
        {
            let machine = self
                .model
                .groups
                .iter_mut()
                .flat_map(|it| &mut it.machines)
                .find(|it| *it.name == *node.name);
            machine.unwrap().tainted = (*mark == Some(Mark::Leaving)).then_some(self.now);
            self.tell("taint", format!("{}: {}", node.name, review.verdicts[&node.name].fate));
        }
        for (id, Deletion { to, instance, node }) in &review.deletions {
            self.judge_removal(instance, review.removals.under_way[&node.name].began);
            let group = self.model.groups.iter_mut().find(|it| *it.id == **id).unwrap();
            group.target = *to;
            group.machines.retain(|machine| *machine.name != **instance);
            review.removals.accept(&node.name, now);
            self.tell("removal", instance);
        }
        self.daemon.publish(&State { removals: review.removals, ..growth.state.clone() });
        self.catch_up();
    }

    fn drain(&mut self) {
        let Daemon { world: World { cluster, settings, now }, memory, facts, .. } = &mut self.daemon;
        if cluster.state().removals.draining().next().is_none() {
            return;
        }
        let (cluster, now) = (memory.review(cluster, settings, *now), *now);
        let Drains { evictions, waits } = scale_down::drain(&cluster, settings, (facts, memory), now);
        memory.updates.drains = waits;
        for pod in evictions {
            let at = self.model.pods.iter().position(|it| *it.name == *pod.key.name).unwrap();
            self.judge_move(
                at,
                size_of(&Sizer::new(&cluster, &self.daemon.world.settings).admitted_spec(&pod)),
            );
            self.delete(&pod.key.name);
            self.daemon.memory.note_moved(&cluster, &pod, now);
            self.tell("move", &pod.key.name);
        }
    }

    pub(super) fn verdicts(&mut self) -> Vec<Verdict> {
        self.plan(&self.usage()).1
    }

    fn plan(&mut self, usage: &[PodUsage]) -> (crate::cluster::Cluster, Vec<Verdict>) {
        let Daemon { world: World { cluster, settings, now }, memory, .. } = &mut self.daemon;
        let (cluster, mut facts) = (memory.review(cluster, settings, *now), Facts::default());
        facts.measure(usage, *now);
        let verdicts = disruption::plan(&cluster, settings, &facts, *now);
        (cluster, verdicts)
    }

    fn update(&mut self, usage: &[PodUsage]) {
        self.drain();
        let ((cluster, verdicts), now) = (self.plan(usage), time(self.now));
        self.daemon.memory.note_demands(&verdicts, now);
        for Verdict { pod, vpa, decision, .. } in &verdicts {
            let Ok(action) = decision else { continue };
            let at = self.model.pods.iter().position(|it| *it.name == *pod.key.name).unwrap();
            let predicted = size_of(&Sizer::new(&cluster, &self.daemon.world.settings).admitted_spec(pod));
            self.judge_action(at, action, predicted);
            self.carry_out(at, action);
            self.daemon.memory.note_done(&cluster, vpa, pod, action, now);
        }
        self.daemon.publish(&cluster.state().clone());
    }

    fn carry_out(&mut self, at: usize, action: &Action) {
        let pod = &mut self.model.pods[at];
        let (name, mut kind) = (pod.name.clone(), if action.is_rescue() { "rescue" } else { "eviction" });
        if let Some(patch) = action.patch() {
            (pod.asked, pod.pending_resize, kind) = (size_of(&patch.spec), None, "resize");
            pod.annotations
                .extend(patch.originals.iter().map(|it| (Originals::ANNOTATION, json!(it).to_string())));
            for (key, value) in &patch.records {
                match value {
                    Some(value) => drop(pod.annotations.insert(key, value.clone())),
                    None => drop(pod.annotations.remove(key)),
                }
            }
        } else {
            self.delete(&name);
        }
        self.tell(kind, format!("{name}: {action}"));
    }
}
