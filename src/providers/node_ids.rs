//! Finds the node of a machine by its provider id.

use std::borrow::Cow;

use foldhash::HashMap;

use crate::{
    cluster::Cluster,
    model::{Name, Node, NodeGroups},
};

/// The cluster's nodes, indexed by the comparable part of their provider ids.
pub struct NodeIds<'a>(HashMap<Cow<'a, str>, Vec<&'a Node>>);

impl<'a> NodeIds<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let mut nodes = HashMap::<_, Vec<_>>::default();
        for node in cluster.nodes().filter(|node| !node.provider_id.is_empty()) {
            nodes.entry(index_key(&node.provider_id)).or_default().push(&**node);
        }
        Self(nodes)
    }

    /// Finds the node with this provider id. Without an exact match, the ids may differ in case and either may omit
    /// parts such as the zone, provided that only one node matches.
    pub fn node(&self, provider_id: &str) -> Option<&'a Name> {
        let candidates = self.0.get(&*index_key(provider_id))?;
        let agrees = |node: &&&Node| {
            parts_appear_in(&node.provider_id, provider_id) || parts_appear_in(provider_id, &node.provider_id)
        };
        let exact = candidates.iter().find(|node| *node.provider_id == *provider_id);
        let only =
            || candidates.iter().find(agrees).filter(|_| candidates.iter().filter(agrees).count() == 1);
        exact.or_else(only).map(|node| &node.name)
    }

    /// Sets each instance's node, taking the instance's id as a provider id.
    pub fn join(&self, mut groups: NodeGroups) -> NodeGroups {
        for instance in groups.usable.iter_mut().flat_map(|group| &mut group.instances) {
            instance.node = self.node(&instance.id).cloned();
        }
        groups
    }
}

/// The last segment of a provider id, which is the only part that providers and kubelets agree on. If that is only
/// a number, as in an Azure scale set, the whole id is returned.
pub(super) fn comparable_part(provider_id: &str) -> &str {
    let last = provider_id.rsplit('/').next().unwrap_or_default();
    if last.bytes().all(|byte| byte.is_ascii_digit()) { provider_id } else { last }
}

fn index_key(provider_id: &str) -> Cow<'_, str> {
    let part = comparable_part(provider_id);
    if part.bytes().any(|byte| byte.is_ascii_uppercase()) {
        part.to_ascii_lowercase().into()
    } else {
        part.into()
    }
}

fn parts_appear_in(shorter: &str, longer: &str) -> bool {
    let mut parts = shorter.split('/').filter(|part| !part.is_empty() && !part.ends_with(':'));
    parts.all(|part| longer.split('/').any(|other| other.eq_ignore_ascii_case(part)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{World, node};

    #[test]
    fn machines_with_the_same_name_in_two_zones_are_not_confused() {
        let mut world = World::default();
        for (name, id) in [("a", "x://z1/vm"), ("b", "x://z2/vm"), ("c", "x://Z1/other")] {
            world.add(node(name, "1", "1Gi").with("spec.providerID", id));
        }
        let ids =
            ["x://z1/vm", "x://z2/vm", "x://z3/vm", "x:///vm", "x://z1/other", "x:///Other", "x://z2/other"];
        let found = ids.map(|id| NodeIds::of(&world.cluster).node(id).map_or("-", |name| name));
        assert_eq!(found, ["a", "b", "-", "-", "c", "c", "-"]);
    }
}
