//! Tells this cluster's Auto Scaling groups from those of other clusters in the same account and region.

use std::collections::BTreeSet;

use super::{GroupError, wire::Group};
use crate::{cluster::Cluster, config::AwsSettings, model::joined, providers::NodeIds};

pub struct OwnCluster<'a> {
    settings: &'a AwsSettings,
    /// The groups that have, or once had, a node in this cluster.
    with_nodes: BTreeSet<&'a str>,
    /// The cluster names in the tags of those groups.
    names: BTreeSet<&'a str>,
    /// Whether any two of the groups that were found name different clusters.
    spans_clusters: bool,
}

impl<'a> OwnCluster<'a> {
    pub fn find(cluster: &Cluster, settings: &'a AwsSettings, groups: &[&'a Group]) -> Self {
        let node_ids = NodeIds::of(cluster);
        let has_had_a_node_here = |group: &&&Group| {
            group.instances.items.iter().any(|instance| node_ids.node(&instance.provider_id()).is_some())
                || cluster.state().has_seen_node_of(&group.name)
        };
        let ours: Vec<_> = groups.iter().filter(has_had_a_node_here).collect();
        let named = groups.iter().map(|group| cluster_names(group)).filter(|names| !names.is_empty());
        Self {
            settings,
            with_nodes: ours.iter().map(|group| &*group.name).collect(),
            names: ours.iter().flat_map(|group| cluster_names(group)).collect(),
            spans_clusters: named
                .reduce(|common, names| &common & &names)
                .is_some_and(|common| common.is_empty()),
        }
    }

    /// Returns whether the group is certain to be this cluster's. `Ok(false)` means that only the tags in the settings
    /// say so.
    pub fn check(&self, group: &Group) -> Result<bool, GroupError> {
        let (names, required) = (cluster_names(group), || self.settings.required_tags());
        let is_named_in_settings = self.settings.groups.iter().any(|named| named.name == group.name);
        // EKS gives this tag to every managed group of every cluster.
        let has_own_tag = required().any(|(key, _)| key != "k8s.io/cluster-autoscaler/enabled");
        let names_another_cluster = !names.is_empty() && !self.names.is_empty();
        let refusal = |setting| GroupError::OfAnotherCluster { name: joined(&names, " or "), setting };
        if self.with_nodes.contains(&*group.name) || !names.is_disjoint(&self.names) {
            Ok(true)
        } else if is_named_in_settings {
            if names_another_cluster { Err(refusal("nodes.aws.groups")) } else { Ok(true) }
        } else if required().any(|(key, value)| cluster_name(key, value.unwrap_or_default()).is_some()) {
            Ok(false)
        } else if names_another_cluster {
            Err(refusal("nodes.aws.tags"))
        } else if has_own_tag && !self.spans_clusters {
            Ok(false)
        } else {
            Err(GroupError::TagsUnclear)
        }
    }
}

fn cluster_names(group: &Group) -> BTreeSet<&str> {
    group.tags.items.iter().filter_map(|tag| cluster_name(&tag.key, &tag.value)).collect()
}

/// The cluster that a tag names, in the forms that EKS, eksctl, kOps and cluster-autoscaler's manual use.
fn cluster_name<'a>(key: &'a str, value: &'a str) -> Option<&'a str> {
    let in_value =
        ["eks:cluster-name", "aws:eks:cluster-name", "alpha.eksctl.io/cluster-name", "KubernetesCluster"];
    let in_key =
        ["kubernetes.io/cluster/", "k8s.io/cluster-autoscaler/"].iter().find_map(|it| key.strip_prefix(it));
    let name = in_key.filter(|name| *name != "enabled" && !name.contains('/'));
    name.or(in_value.contains(&key).then_some(value)).filter(|name| !name.is_empty())
}
