//! Finds the node of a machine by its provider id.

use foldhash::HashMap;

use crate::{
    cluster::Cluster,
    model::{Name, Node, NodeGroups},
};

/// By the comparable part of their ids.
pub struct NodeIds<'a>(HashMap<&'a str, Vec<&'a Node>>);

impl<'a> NodeIds<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let mut nodes = HashMap::<_, Vec<_>>::default();
        for node in cluster.nodes().filter(|node| !node.provider_id.is_empty()) {
            nodes.entry(comparable(&node.provider_id)).or_default().push(&**node);
        }
        Self(nodes)
    }

    /// The two may differ in case, and one may leave out parts such as the zone.
    pub fn node(&self, provider_id: &str) -> Option<&'a Name> {
        let alike = self.0.get(comparable(provider_id))?;
        let agrees = |node: &&&Node| {
            is_within(&node.provider_id, provider_id) || is_within(provider_id, &node.provider_id)
        };
        let exact = alike.iter().find(|node| *node.provider_id == *provider_id);
        let only = || alike.iter().find(agrees).filter(|_| alike.iter().filter(agrees).count() == 1);
        exact.or_else(only).map(|node| &node.name)
    }

    pub fn join(&self, mut groups: NodeGroups) -> NodeGroups {
        for instance in groups.usable.iter_mut().flat_map(|group| &mut group.instances) {
            instance.node = self.node(&instance.id).cloned();
        }
        groups
    }
}

/// Providers and kubelets agree only on the last part, which in an Azure scale set is a mere index.
pub(super) fn comparable(provider_id: &str) -> &str {
    let last = provider_id.rsplit('/').next().unwrap_or_default();
    if last.bytes().all(|byte| byte.is_ascii_digit()) { provider_id } else { last }
}

fn is_within(shorter: &str, longer: &str) -> bool {
    let mut parts = shorter.split('/').filter(|part| !part.is_empty() && !part.ends_with(':'));
    parts.all(|part| longer.split('/').any(|other| other.eq_ignore_ascii_case(part)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{World, node};

    #[test]
    fn machines_of_one_name_in_two_zones_are_not_confused() {
        let mut world = World::default();
        for (name, id) in [("a", "x://z1/vm"), ("b", "x://z2/vm"), ("c", "x://Z1/other")] {
            world.add(node(name, "1", "1Gi").with("spec.providerID", id));
        }
        let ids =
            ["x://z1/vm", "x://z2/vm", "x://z3/vm", "x:///vm", "x://z1/other", "x:///other", "x://z2/other"];
        let found = ids.map(|id| NodeIds::of(&world.cluster).node(id).map_or("-", |name| name));
        assert_eq!(found, ["a", "b", "-", "-", "c", "c", "-"]);
    }
}
