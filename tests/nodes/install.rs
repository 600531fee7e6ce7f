//! plimsoll's own Deployment.

use std::{collections::BTreeSet, thread, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    cluster::{
        Cluster,
        node::Node,
        pods::{bare_pod, workload},
        wait_for,
    },
    testbed::{objects::vpa, text},
};

#[test]
#[ignore = "needs root, to run real nodes"]
fn a_first_install_on_one_node_logs_no_error() {
    Cluster::test(|cluster| {
        cluster.set_up(None);
        // Wait for the updater's next pass, a minute after the start, so that every loop has run.
        cluster.during_passes(0, || ());
        for replica in cluster.replicas() {
            assert_eq!(replica["status"]["containerStatuses"][0]["restartCount"], 0);
            // The API server has called the webhook on this port, which is one of the two that a private
            // GKE control plane can reach.
            let webhook = &replica["spec"]["containers"][0]["ports"][0];
            assert_eq!([&webhook["name"], &webhook["containerPort"]], [&json!("webhook"), &json!(10250)]);
            let log = cluster.log_of(&replica);
            let level = |line: &str| serde_json::from_str::<Value>(line).expect(line)["level"].take();
            assert!(log.lines().any(|line| level(line) == "INFO"), "{log}");
            let errors: Vec<_> = log.lines().filter(|line| level(line) == "ERROR").collect();
            assert!(errors.is_empty(), "{errors:#?}");
        }
    });
}

#[test]
#[ignore = "needs root, to run real nodes"]
fn the_replicas_stay_apart_with_and_without_zones_although_one_node_is_busier() {
    Cluster::test(|cluster| {
        cluster.add_nodes(&[Node::named("node-1"), Node::named("node-2")]);
        cluster.start(&workload("busy", 1, "{requests: {cpu: 1400m, memory: 4Gi}}", "listen"));
        let assert_apart = |when: &str| {
            let replicas = cluster.wait_for_rollout();
            let nodes = BTreeSet::from_iter(replicas.iter().map(|pod| text(&pod["spec"]["nodeName"])));
            assert_eq!(nodes.len(), 2, "{when}, both replicas are on {nodes:?}");
        };
        cluster.install(None);
        assert_apart("after the install");
        restart(cluster);
        assert_apart("after a rolling restart");
        for zones in [["a", "a"], ["a", "b"]] {
            for (node, zone) in ["node-1", "node-2"].into_iter().zip(zones) {
                let label = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}});
                cluster.api.patch(&format!("/api/v1/nodes/{node}"), label);
            }
            restart(cluster);
            assert_apart(&format!("in the zones {zones:?}"));
        }
    });
}

#[test]
#[ignore = "needs root, to run real nodes"]
fn no_admission_goes_unsized_during_a_rolling_restart() {
    Cluster::test(|cluster| {
        cluster.add_nodes(&[Node::named("node-1"), Node::named("node-2")]);
        cluster.install(None);
        let running = cluster.start(&workload("web", 1, "{requests: {cpu: 10m}}", "listen")).remove(0);
        cluster.recommend(vpa("web", "Initial"), "app: {cpu: 70m}");
        let another = bare_pod("another")
            .with("metadata.labels", &running["metadata"]["labels"])
            .with("metadata.ownerReferences", &running["metadata"]["ownerReferences"]);
        let is_sized = || {
            cluster.dry_run(&another).unwrap()["spec"]["containers"][0]["resources"]["requests"]["cpu"]
                == "70m"
        };
        wait_for("admissions to be sized", || (0..20).all(|_| is_sized()).then_some(()).ok_or(()));

        let old = cluster.replicas();
        let (mut admitted, mut missed) = (0, Vec::new());
        thread::scope(|scope| {
            let rollout = scope.spawn(|| {
                restart(cluster);
                let new = cluster.wait_for_rollout();
                assert!(
                    new.iter()
                        .all(|new| old.iter().all(|old| old["metadata"]["uid"] != new["metadata"]["uid"]))
                );
            });
            // This loop ends at the latest when the wait for the rollout times out.
            while !rollout.is_finished() {
                admitted += 1;
                missed.extend((!is_sized()).then(Timestamp::now));
                thread::sleep(Duration::from_millis(25));
            }
        });
        assert!(missed.is_empty(), "of {admitted} pods, those at {missed:?} went unsized");
        assert!(admitted >= 50, "only {admitted} pods were admitted during the rollout");
        println!("all {admitted} pods were sized");
    });
}

fn restart(cluster: &Cluster) {
    cluster.kubectl(&["--namespace=plimsoll", "rollout", "restart", "deployment/plimsoll"]);
}
