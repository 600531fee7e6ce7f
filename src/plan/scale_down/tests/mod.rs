mod consolidations;
mod devices;
mod drains;
mod failovers;
mod groups;
mod needs;
mod outlook;
mod replacements;
mod spare_room;

use jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, World, node, object, pod, vpa},
    },
    model::{Instance, Key, NodeGroup, Pod},
    plan::{Facts, GroupListing, Outcome, PodEffect, PodScope, Task, WebhookProbe, tests::listing_of},
};

/// One group of 4-core nodes, in which every call succeeds. Evicted pods stay in the cache.
struct Rig {
    world: World,
    group: NodeGroup,
    /// Groups that a consolidation can buy from.
    other_groups: Vec<NodeGroup>,
    planner: Planner,
    facts: Facts,
    can_save: bool,
    provider_answers: bool,
    can_list: bool,
    /// The machines that the provider has been asked to remove.
    removed: Vec<String>,
}

struct Pass {
    verdicts: BTreeMap<Name, NodeVerdict>,
    ended_early: Vec<(Arc<Node>, KeepReason)>,
    marks: Vec<(Arc<Node>, Option<Mark>)>,
    last_pods: Vec<Arc<Pod>>,
    deletions: Vec<GroupResize>,
}

impl Rig {
    /// `rules` are extra keys of `scaleDown`. By default the unneeded time and the delays after a taint or a failure
    /// are 0, and so is `minReplicas`, so that one pod is enough for a workload.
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
        let mut rig = Self {
            planner: Planner::new(&world.cluster),
            world,
            group,
            other_groups: Vec::new(),
            facts: Facts::default(),
            can_save: true,
            provider_answers: true,
            can_list: true,
            removed: Vec::new(),
        };
        rig.configure(rules, "");
        rig
    }

    fn configure(&mut self, rules: &str, others: &str) -> &mut Self {
        let mut all = json!({"enabled": true, "unneededTime": "0s", "delayAfterTaint": "0s", "delayAfterFailure": "0s", "minReplicas": 0});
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

    fn groups(&self) -> Vec<NodeGroup> {
        [std::slice::from_ref(&self.group), &self.other_groups].concat()
    }

    fn listing(&self) -> GroupListing {
        match self.can_list {
            true => listing_of(&self.groups()),
            false => GroupListing {
                groups: NodeGroups { is_partial: true, ..NodeGroups::default() },
                ..GroupListing::default()
            },
        }
    }

    fn review(&mut self) -> NodeReview {
        let mut groups = self.groups();
        self.planner.scale_up(&self.world, &mut groups);
        (self.group, self.other_groups) = (groups.remove(0), groups);
        self.planner
            .reviewer(&self.world.cluster, &self.listing(), self.world.now)
            .review(&self.world.settings)
    }

    fn pass(&mut self) -> Pass {
        let review = self.review();
        self.pass_after(&review)
    }

    fn pass_after(&mut self, review: &NodeReview) -> Pass {
        let (listing, now) = (self.listing(), self.world.now);
        let plan = self.planner.step(self.world.inputs(&self.facts), Task::RemoveNodes(&listing, review));
        self.save();
        let NodeEffects { marks, last_pods, resizes } = self.planner.effects_safe_to_run(plan.node_effects);
        let pass = Pass {
            verdicts: plan.nodes,
            ended_early: plan.ended_early,
            marks,
            last_pods,
            deletions: resizes,
        };
        for (node, mark) in &pass.marks {
            let mut node = node.unmarked();
            node.annotations = Default::default();
            if *mark == Some(Mark::Leaving) {
                let marked: Node = serde_json::from_value(member(&node.name).leaving_since(now).0).unwrap();
                (node.annotations, node.taints, node.cordoned) = (marked.annotations, marked.taints, true);
            }
            self.world.cluster.apply(Kind::Node, crate::cluster::Record::Node(node));
        }
        for deletion in &pass.deletions {
            self.removed.extend(deletion.instances.first().map(ToString::to_string));
            if self.provider_answers {
                let other = self.other_groups.iter_mut().find(|it| it.id == deletion.group.id);
                self.planner.resize(&self.world, other.unwrap_or(&mut self.group), deletion);
            }
        }
        self.save();
        pass
    }

    fn labels(&mut self) -> Vec<&'static str> {
        self.pass().verdicts.values().map(|it| it.decision.label()).collect()
    }

    fn message(&mut self, node: &str) -> String {
        self.pass().verdicts[node].decision.to_string()
    }

    fn evictions(&mut self) -> Vec<String> {
        let (mut evicted, no_vpas) = (Vec::new(), BTreeSet::new());
        self.planner.update(&self.world, &self.facts, PodScope::CrashingPods(&no_vpas), |effect| {
            let PodEffect::Drain(pod) = effect else { panic!("only drains are in scope") };
            evicted.push(pod.key.name.to_string());
            Outcome::Done
        });
        self.save();
        evicted
    }

    fn save(&mut self) {
        let state = self.planner.state().clone();
        if self.can_save {
            self.world.store(&state);
        }
        self.planner.record_save(if self.can_save { Ok(&state) } else { Err("it is too long".into()) });
    }

    fn change_leader(&mut self) {
        // The clock stands still, as it seems to if the new leader's clock is behind.
        self.planner = Planner::take_over(&self.world.cluster);
    }

    fn remove_pod(&mut self, name: &str) {
        self.world.cluster.remove(Kind::Pod, &Key::new("shop", name));
    }

    fn is_tainted(&self, node: &str) -> bool {
        self.world.cluster.node(node).unwrap().tainted_for_removal_at().is_some()
    }
}

fn member(name: &str) -> Draft {
    node(name, "4", "16Gi").with("metadata.labels", json!({"kubernetes.io/hostname": name}))
}

fn small() -> Draft {
    pod("").requests("100m", "250Mi")
}

/// The node `a` is nearly empty and `b` is busy, with 1 core free.
fn two_nodes(rules: &str) -> Rig {
    let mut rig = Rig::new(&["a", "b"], rules);
    rig.app("big", "3", &["b"]);
    rig
}

fn pdb(app: &str, allowed: i32, healthy: i32) -> Draft {
    let status = json!({"disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": healthy - allowed});
    object("policy/v1", "PodDisruptionBudget", app)
        .with("spec.selector.matchLabels.app", app)
        .with("status", status)
}
