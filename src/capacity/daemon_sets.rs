//! The pods that DaemonSets will put on a new node.

use std::sync::Arc;

use crate::{
    cluster::Cluster,
    fit::IncomingPod,
    model::{OwnerKind, Pod, PodSpec, Workload},
    sizing::Sizer,
};

/// The next pod of each DaemonSet, at the size that admission will give it.
pub fn daemon_pods(cluster: &Cluster, sizer: &Sizer) -> Vec<IncomingPod> {
    cluster.workloads(OwnerKind::DaemonSet).map(|daemon_set| next_pod(cluster, sizer, daemon_set)).collect()
}

/// Starts from a running pod if possible, because that pod shows what admission adds to the template, such as a
/// sidecar or a RuntimeClass's overhead.
fn next_pod(cluster: &Cluster, sizer: &Sizer, daemon_set: &Workload) -> IncomingPod {
    let template = &daemon_set.template;
    let running =
        cluster.example_pod(&daemon_set.id).filter(|_| !daemon_set.has_outdated_pods).unwrap_or(template);
    let spec = PodSpec { placement: template.spec.placement.clone(), ..PodSpec::clone(&running.spec) };
    let pod = Pod { spec: Arc::new(spec), annotations: running.annotations.clone(), ..template.clone() };
    IncomingPod::like(cluster, &pod, sizer.admitted_spec(&pod))
}
