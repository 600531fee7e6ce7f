//! Tells a group's permanent taints from those that only describe the current state of one node.

use crate::{
    config::NodeSettings,
    model::{Name, Node, Taint},
};

/// Whether a node has this taint only until it is ready for pods.
pub(super) fn is_start_up(taint: &Taint, settings: &NodeSettings) -> bool {
    let prefixes = [
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/network-unavailable",
        "startup-taint.cluster-autoscaler.kubernetes.io/",
        "ignore-taint.cluster-autoscaler.kubernetes.io/",
    ];
    // Cloud controllers and Cluster API use the first suffix; Cilium and CSI drivers use the second.
    ["/uninitialized", "/agent-not-ready"].iter().any(|suffix| taint.key.ends_with(suffix))
        || has_any_prefix(taint, &prefixes, &settings.startup_taints)
}

pub fn has_started(node: &Node, settings: &NodeSettings) -> bool {
    node.ready && !node.taints.iter().any(|taint| is_start_up(taint, settings))
}

/// Whether this is a start-up or status taint, which the group's next node will not keep.
pub fn is_temporary(taint: &Taint, settings: &NodeSettings) -> bool {
    let prefixes = [
        "node.kubernetes.io/unreachable",
        "node.kubernetes.io/unschedulable",
        "node.kubernetes.io/memory-pressure",
        "node.kubernetes.io/disk-pressure",
        "node.kubernetes.io/pid-pressure",
        "node.kubernetes.io/out-of-service",
        "node.cloudprovider.kubernetes.io/shutdown",
        "karpenter.sh/disrupt",
        "node.cluster.x-k8s.io/outdated-revision",
        "status-taint.cluster-autoscaler.kubernetes.io/",
        "ToBeDeletedByClusterAutoscaler",
        "DeletionCandidateOfClusterAutoscaler",
        "cloud.google.com/impending-node-termination",
        "aws-node-termination-handler/",
        "NodeWithImpairedVolumes",
    ];
    is_start_up(taint, settings) || has_any_prefix(taint, &prefixes, &settings.status_taints)
}

fn has_any_prefix(taint: &Taint, known: &[&str], configured: &[Name]) -> bool {
    known.iter().copied().chain(configured.iter().map(|it| &**it)).any(|prefix| taint.key.starts_with(prefix))
}
