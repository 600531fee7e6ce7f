mod drains;
mod needs;

use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, World, node, object, pod, vpa},
    },
    model::{Instance, Key, NodeGroup},
    plan::resize::UpdaterState,
    state::{State, Updates},
};

/// Nodes of 4 cores in one group, with the actors' part played by hand. Evicted pods stay in the cache.
struct Yard {
    world: World,
    group: NodeGroup,
    memory: UpdaterState,
    facts: Facts,
    removed: Vec<String>,
}

impl Yard {
    /// `rules` are further keys of `scaleDown`. Unless they say otherwise, nothing is waited for.
    fn new(nodes: &[&str], rules: &str) -> Self {
        let mut world = World::default();
        let instances = nodes.iter().map(|name| Instance {
            id: (*name).into(),
            node: Some((*name).into()),
            ..Instance::default()
        });
        let group = NodeGroup {
            id: "g".into(),
            max: 20,
            target: nodes.len() as u32,
            instances: instances.collect(),
            ..NodeGroup::default()
        };
        nodes.iter().for_each(|name| _ = world.add(member(name)));
        world.advance("2h");
        let mut yard = Self {
            memory: UpdaterState::recall(&world.cluster),
            world,
            group,
            facts: Facts::default(),
            removed: Vec::new(),
        };
        yard.configure(rules, "");
        yard
    }

    fn configure(&mut self, rules: &str, others: &str) -> &mut Self {
        let mut all = json!({"enabled": true, "unneededTime": "0s", "delayAfterTaint": "0s", "delayAfterFailure": "0s"});
        let rules = crate::api::yaml::documents(&format!("{{{rules}}}")).unwrap().remove(0);
        rules.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
        self.world
            .configure(&format!("nodes: {{clusterApi: {{enabled: true}}, scaleDown: {all}}}\n{others}"));
        self
    }

    /// A Deployment with a pod of this much CPU on each of these nodes.
    fn app(&mut self, name: &str, cpu: &str, nodes: &[&str]) -> &mut Self {
        self.app_of(name, pod("").requests(cpu, "250Mi"), nodes)
    }

    fn app_of(&mut self, name: &str, template: Draft, nodes: &[&str]) -> &mut Self {
        let template =
            template.with("metadata.labels.app", name).owned_by("ReplicaSet", &format!("{name}-1"));
        self.world.deployment_of(name, nodes.len() as u32, &template);
        for (at, node) in nodes.iter().enumerate() {
            self.world.add(template.clone().named(&format!("{name}-{at}")).running_on(node));
        }
        self
    }

    fn pass(&mut self) -> Review {
        let World { cluster, settings, now } = &self.world;
        let (groups, now) = (NodeGroups { usable: vec![self.group.clone()], ..NodeGroups::default() }, *now);
        let growth = scale_up::plan(cluster, settings, &groups, now);
        let mut review =
            review((&cluster.with_state(growth.state.clone()), &groups, &growth), settings, &self.facts, now);
        for (node, mark) in &review.marks {
            let mut node = node.unmarked();
            node.annotations = Default::default();
            if *mark == Some(Mark::Leaving) {
                let marked: Node = serde_json::from_value(member(&node.name).leaving_since(now).0).unwrap();
                (node.annotations, node.taints, node.cordoned) = (marked.annotations, marked.taints, true);
            }
            self.world.cluster.apply(Kind::Node, crate::cluster::Record::Node(node));
        }
        for Deletion { to, instance, node } in review.deletions.values() {
            self.group.target = *to;
            self.group
                .instances
                .iter_mut()
                .filter(|it| it.id == *instance)
                .for_each(|it| it.terminating = true);
            review.removals.accept(&node.name, now);
            self.removed.push(instance.to_string());
        }
        self.publish(&State { removals: review.removals.clone(), ..growth.state });
        review
    }

    fn labels(&mut self) -> Vec<&'static str> {
        self.pass().verdicts.values().map(|it| it.fate.label()).collect()
    }

    fn words(&mut self, node: &str) -> String {
        self.pass().verdicts[node].fate.to_string()
    }

    fn evictions(&mut self) -> Vec<String> {
        let World { cluster, settings, now } = &self.world;
        let reviewed = self.memory.review(cluster, settings, *now);
        let Drains { evictions, waits } = drain(&reviewed, settings, (&self.facts, &self.memory), *now);
        evictions.iter().for_each(|pod| self.memory.note_moved(&reviewed, pod, *now));
        self.memory.updates.drains = waits;
        self.publish(&reviewed.state().clone());
        evictions.iter().map(|pod| pod.key.name.to_string()).collect()
    }

    fn publish(&mut self, state: &State) {
        let data = json!({State::KEY: json!(state).to_string(), Updates::KEY: json!(self.memory.updates).to_string()});
        self.world.add(object("v1", "ConfigMap", State::CONFIG_MAP).with("data", data));
    }

    fn forget_pod(&mut self, name: &str) {
        self.world.cluster.remove(Kind::Pod, &Key::new("shop", name));
    }

    fn is_tainted(&self, node: &str) -> bool {
        self.world.cluster.node(node).unwrap().doomed_at().is_some()
    }
}

fn member(name: &str) -> Draft {
    node(name, "4", "16Gi").with("metadata.labels", json!({"kubernetes.io/hostname": name}))
}

fn small() -> Draft {
    pod("").requests("100m", "250Mi")
}

/// The node `a` is nearly empty and `b` is busy, with 1 core free.
fn two_nodes(rules: &str) -> Yard {
    let mut yard = Yard::new(&["a", "b"], rules);
    yard.app("big", "3", &["b"]);
    yard
}

fn pdb(app: &str, allowed: i32, healthy: i32) -> Draft {
    let status = json!({"disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": healthy - allowed});
    object("policy/v1", "PodDisruptionBudget", app)
        .with("spec.selector.matchLabels.app", app)
        .with("status", status)
}
