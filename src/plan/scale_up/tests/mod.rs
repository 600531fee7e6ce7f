mod backoffs;
mod buffers;
mod choices;
mod devices;
mod prices;
mod refusals;
mod requests;
mod surprises;
mod templates;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, World, node, object, pod, vpa},
    },
    model::{Declared, Instance, Key, Node, NodeGroup},
    plan::Planner,
};

/// A cluster with node groups, and a stand-in for the scaler that stores the state and resizes the groups.
struct Rig {
    world: World,
    groups: Vec<NodeGroup>,
}

/// An empty group whose declared node is `like`.
fn group(id: &str, like: Draft) -> NodeGroup {
    let Node { labels, taints, capacity, .. } = serde_json::from_value(like.0).unwrap();
    let declared = Declared {
        capacity: (&capacity).into(),
        labels,
        taints,
        advice: "declare it".into(),
        ..Default::default()
    };
    NodeGroup { id: id.into(), max: 10, declared, ..Default::default() }
}

fn small() -> Draft {
    node("", "4", "16Gi")
}

impl Draft {
    fn labelled(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    fn in_zone(self, zone: &str) -> Self {
        self.labelled(Node::ZONE, zone)
    }

    fn spread(self, key: &str) -> Self {
        let constraint = format!(
            "[{{maxSkew: 1, topologyKey: {key}, whenUnsatisfiable: DoNotSchedule, labelSelector: {{matchLabels: {{app: web}}}}}}]"
        );
        self.labelled("app", "web").with_yaml("spec.topologySpreadConstraints", &constraint)
    }

    /// `kind` is `podAffinity` or `podAntiAffinity`.
    fn with_term(self, kind: &str, app: &str, key: &str) -> Self {
        let term = format!("[{{topologyKey: {key}, labelSelector: {{matchLabels: {{app: {app}}}}}}}]");
        self.with_yaml(&format!("spec.affinity.{kind}.requiredDuringSchedulingIgnoredDuringExecution"), &term)
    }

    fn mounting(self, claim: &str) -> Self {
        self.with_yaml("spec.volumes", &format!("[{{persistentVolumeClaim: {{claimName: {claim}}}}}]"))
    }
}

impl Rig {
    fn new(groups: impl IntoIterator<Item = NodeGroup>) -> Self {
        Self { world: World::default(), groups: groups.into_iter().collect() }
    }

    fn pending(&mut self, count: u32, template: Draft) -> &mut Self {
        for _ in 0..count {
            let name = format!("p{:04}", self.world.cluster.pods().count());
            self.world.add(template.clone().named(&name).unschedulable());
        }
        self
    }

    /// Registers a new node in the first group, and raises the group's target if it has no room for the node.
    fn join(&mut self, name: &str, node: Draft) -> &mut Self {
        self.world.add(
            node.named(name)
                .labelled(Node::HOSTNAME, name)
                .with("metadata.creationTimestamp", self.world.now),
        );
        let group = &mut self.groups[0];
        group.instances.push(Instance { id: name.into(), node: Some(name.into()), ..Default::default() });
        group.target = group.target.max(group.instances.len() as u32);
        self
    }

    fn fill(&mut self, node: &str) -> &mut Self {
        self.world.add(pod(&format!("on-{node}")).requests("3900m", "1Gi").running_on(node));
        self
    }

    fn bound_claim(&mut self, name: &str, volume: &str) -> &mut Self {
        let claim =
            object("v1", "PersistentVolumeClaim", name).annotated("pv.kubernetes.io/bind-completed", "yes");
        let volume =
            object("v1", "PersistentVolume", name).with("metadata.namespace", "").with_yaml("spec", volume);
        self.world.add(claim.with("spec.volumeName", name)).add(volume);
        self
    }

    /// One pass, carried out.
    fn pass(&mut self) -> Plan {
        self.world.settings.nodes.cluster_api.enabled = true;
        // Each pass uses a new planner, so it depends only on the stored state.
        let mut planner = Planner::new(&self.world.cluster);
        let plan = planner.scale_up(&self.world, &mut self.groups);
        self.world.store(planner.state());
        plan
    }

    /// Returns the resizes of one pass, and checks that the next pass orders nothing more.
    fn growth(&mut self) -> Vec<String> {
        let plan = self.pass();
        assert_eq!(self.pass().scale_ups, [], "ordered twice");
        let withdrawals = plan.withdrawals.iter().map(|it| (&it.group, it.from, it.to));
        let resizes = withdrawals.chain(plan.scale_ups.iter().map(|up| (&up.group, up.from, up.to)));
        resizes.map(|(group, from, to)| format!("{group} {from}->{to}")).collect()
    }

    /// The label and the message of the last answer of one pass.
    fn answer(&mut self) -> String {
        let (_, answer) = self.pass().answers.pop().unwrap();
        format!(
            "{}: {}",
            answer.label(),
            answer.to_string().trim_start_matches("pod didn't trigger scale-up: ")
        )
    }
}

const NOTHING: [&str; 0] = [];
