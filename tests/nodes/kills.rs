//! Containers that are OOM-killed as they start.

use serde_json::{Value, json};

use crate::{
    cluster::{
        Cluster,
        cgroups::enforced_limits,
        images,
        node::Node,
        pods::{Size, status, workload},
        wait_at_most, wait_for,
    },
    testbed::objects::vpa,
};

#[test]
#[ignore = "needs root, to run real nodes"]
fn kills_at_start_up_are_cured_or_explained_with_default_settings() {
    Cluster::test(|cluster| {
        cluster.add_nodes(&[Node::named("node-1")]);
        for name in CRASH_LOOPING {
            cluster.create(&workload(name, 2, WRITTEN, &format!("hold={NEED} listen")));
        }
        // A resize does cure a container if it arrives during the moment in which the container runs. From the third
        // restart on, such moments are at least 40 s apart, so plimsoll's first passes fall between them.
        for name in CRASH_LOOPING {
            wait_for(&format!("three restarts of {name}"), || have_restarted(&cluster.pods(name), 3));
        }
        cluster.install(None);
        run_scenarios!(
            cluster,
            [
                in_place_or_recreate_rescues_crash_looping_pods,
                recreate_rescues_crash_looping_pods,
                pods_are_rescued_from_their_very_first_kill,
                in_place_says_that_the_kubelet_cannot_resize_a_crash_looping_pod,
                a_killed_init_container_is_named,
            ]
        );
    });
}

fn in_place_or_recreate_rescues_crash_looping_pods(cluster: &Cluster) {
    create_vpa_and_wait_for_rescue(cluster, "either", "InPlaceOrRecreate");
}

fn recreate_rescues_crash_looping_pods(cluster: &Cluster) {
    create_vpa_and_wait_for_rescue(cluster, "recreate", "Recreate");
}

/// In this scenario a container shows as running for a second at each start, and a resize could arrive in that second.
fn pods_are_rescued_from_their_very_first_kill(cluster: &Cluster) {
    cluster.create(&vpa("new", "InPlaceOrRecreate"));
    cluster.create(&workload("new", 2, WRITTEN, &format!("hold={NEED} listen")));
    wait_until_rescued(cluster, "new");
}

fn in_place_says_that_the_kubelet_cannot_resize_a_crash_looping_pod(cluster: &Cluster) {
    let pods = cluster.pods("in-place");
    cluster.create(&vpa("in-place", "InPlace"));
    // This takes two more minutes. At each kill, plimsoll could wrongly raise the limit again, to no effect.
    wait_at_most(200, "five restarts of each pod", || {
        let now = cluster.same_pods(&pods);
        for pod in &now {
            let limit = Size::of(&pod["spec"]["containers"][0]["resources"]["limits"]).mebibytes;
            assert!(limit < TOO_MUCH, "the limit has run away to {limit}Mi");
        }
        have_restarted(&now, 5)
    });
    cluster.wait_for_message("in-place", Some("UpdateBlocked"), &["kubelet"]);
    cluster.same_pods(&pods);
}

fn a_killed_init_container_is_named(cluster: &Cluster) {
    let size = json!({"memory": "32Mi"});
    let init = json!({
        "name": "migrate", "image": images::WORKLOAD, "args": ["hold=100", "exit"],
        "resources": {"requests": size, "limits": size},
    });
    cluster.create(&workload("init", 2, WRITTEN, "listen").with("spec.template.spec.initContainers", [init]));
    cluster.create(&vpa("init", "InPlaceOrRecreate"));
    cluster.wait_for_message("init", None, &["migrate", "OOM"]);
}

fn create_vpa_and_wait_for_rescue(cluster: &Cluster, name: &str, mode: &str) {
    cluster.create(&vpa(name, mode));
    wait_until_rescued(cluster, name);
}

fn wait_until_rescued(cluster: &Cluster, name: &str) {
    let pods = wait_at_most(90, &format!("both pods of {name} to be Ready"), || cluster.ready_pods(name, 2));
    for pod in pods {
        let limit = wait_for("the pod's limits", || enforced_limits(&pod)).mebibytes.expect("a memory limit");
        assert!(NEED < limit && limit < TOO_MUCH, "the cgroups have a limit of {limit}Mi");
    }
}

fn have_restarted(pods: &[Value], times: u64) -> Result<(), Vec<u64>> {
    let restarts: Vec<_> = pods.iter().map(|pod| status(pod)["restartCount"].as_u64().unwrap_or(0)).collect();
    (restarts.len() == 2 && restarts.iter().all(|it| *it >= times)).then_some(()).ok_or(restarts)
}

const CRASH_LOOPING: [&str; 3] = ["either", "recreate", "in-place"];
const WRITTEN: &str = "{requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 64Mi}}";
/// The memory that each workload uses, in MiB.
const NEED: u64 = 120;
/// A memory limit of this many MiB or more means that plimsoll kept raising it.
const TOO_MUCH: u64 = 500;
