//! Finds the node of a machine by its provider id.

use foldhash::HashMap;

use crate::{
    cluster::Cluster,
    model::{Name, NodeGroups},
};

pub struct NodeIds<'a>(HashMap<&'a str, &'a Name>);

impl<'a> NodeIds<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let identified = cluster.nodes().filter(|node| !node.provider_id.is_empty());
        Self(identified.map(|node| (comparable(&node.provider_id), &node.name)).collect())
    }

    pub fn node(&self, provider_id: &str) -> Option<&'a Name> {
        self.0.get(comparable(provider_id)).copied()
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
