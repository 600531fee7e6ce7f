//! Growth that needs a new node.

use std::{sync::mpsc, time::Duration};

use serde_json::Value;

use crate::{
    FAST,
    cluster::{
        Cluster,
        cgroups::enforced_limits,
        node::{Node, is_ready},
        pods::{requests, workload},
        wait_for,
    },
    testbed::{
        PodState,
        objects::{machine_deployment, vpa},
        text,
    },
};

#[test]
#[ignore = "needs root, to run real nodes"]
fn a_pod_that_outgrows_its_node_is_evicted_only_once_a_new_one_is_ready() {
    Cluster::test(|cluster| {
        cluster.install_cluster_api(Duration::ZERO);
        let group = machine_deployment("workers", 3, "1900m", "6Gi").annotated("sandbox/real", "true");
        cluster.create(&group);
        // plimsoll's own replicas leave 768Mi of this node's memory free.
        cluster.add_nodes(&[Node { mebibytes: 1024, ..Node::named("node-1") }]);
        cluster.install(Some(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}")));
        let (sender, ready_nodes) = mpsc::channel();
        cluster.api.follow("/api/v1/nodes", move |node, _| drop(is_ready(&node).then(|| sender.send(node))));

        let written = "{requests: {cpu: 50m, memory: 400Mi}, limits: {memory: 800Mi}}";
        let anywhere =
            workload("web", 1, written, "hold=700 listen").with("spec.template.spec.nodeSelector", ());
        let old = cluster.start(&anywhere);
        cluster.create(&vpa("web", "InPlaceOrRecreate").with("spec.updatePolicy.minReplicas", 1));
        let machine = wait_for("a Machine", || {
            cluster.undisturbed(&old);
            cluster.api.list("/apis/cluster.x-k8s.io/v1beta1/machines").pop().ok_or("none")
        });
        let name = text(&machine["metadata"]["name"]);
        cluster.during_passes(3, || drop(cluster.undisturbed(&old)));
        cluster
            .add_nodes(&[Node::named(name)
                .with_flag(&format!("--provider-id={}", text(&machine["spec"]["providerID"])))]);

        let new = wait_for("the replacement to be Ready on the new node", || {
            let pod = cluster.ready_pods("web", 1)?.remove(0);
            (pod["spec"]["nodeName"] == name).then_some(pod).ok_or("the old pod".to_owned())
        });
        let (size, limits) = (requests(&new), wait_for("its limits", || enforced_limits(&new)));
        assert!(
            size.mebibytes > 768 && limits.mebibytes.unwrap() / 2 == size.mebibytes,
            "{size:?}, {limits:?}"
        );

        // Nodes and pods share one etcd, so their resource versions show which change came first.
        let version = |object: &Value| text(&object["metadata"]["resourceVersion"]).parse::<u64>().unwrap();
        let ready = ready_nodes.try_iter().find(|node| node["metadata"]["name"] == name).unwrap();
        let evicted =
            cluster.kubelets.history("web").into_iter().find(|it| it.state == PodState::Terminating).unwrap();
        assert!(version(&ready) < version(&evicted.pod), "the pod was evicted before the node was Ready");
        assert!(!cluster.kubelets.was_ever("web", PodState::Unschedulable));
        assert_eq!(cluster.api.get(&group.path())["spec"]["replicas"], 1);
    });
}
