//! Guaranteed pods, whose requests cannot fall without their limits.

use serde_json::{Value, json};

use crate::{
    FAST,
    cluster::{
        Cluster,
        cgroups::{Cgroup, enforced_limits},
        node::Node,
        pods::{self, Size, requests, workload},
        wait_at_most, wait_for,
    },
    testbed::objects::{Object, vpa},
};

#[test]
#[ignore = "needs root, to run real nodes"]
fn guaranteed_pods_only_grow_while_their_history_is_short() {
    Cluster::test(|cluster| {
        cluster.add_nodes(&[
            Node::named("node-1"),
            Node::named("pinning").with_flag("--cpu-manager-policy=static"),
        ]);
        cluster.install(Some(FAST));
        run_scenarios!(
            cluster,
            [
                a_limit_that_only_the_start_needs_stays,
                a_limit_that_kills_a_child_process_rises_until_the_kills_stop,
                a_limit_that_throttles_rises_quickly,
                memory_grows_alone_where_the_kubelet_refuses_a_change_of_cpu,
                a_pinned_core_stays_whole_while_memory_grows,
            ]
        );
    });
}

fn a_limit_that_only_the_start_needs_stays(cluster: &Cluster) {
    let written = Size { millicores: 300, mebibytes: 600 };
    let pods = cluster.start(&guaranteed("starter", 2, written, "hold=400 wait=3 hold=20 listen"));
    // Create the VPA only after start-up, as a user might, so that no sample shows the start-up peak.
    wait_for("samples from after the start", || {
        let samples = cluster.api.list("/apis/metrics.k8s.io/v1beta1/namespaces/default/pods");
        let of_starter = samples.iter().filter(|it| it["metadata"]["labels"]["app"] == "starter");
        let used: Vec<_> = of_starter.map(|it| Size::of(&it["containers"][0]["usage"]).mebibytes).collect();
        (used.len() == pods.len() && used.iter().all(|it| *it < 50)).then_some(()).ok_or(used)
    });
    cluster.create(&vpa("starter", "InPlaceOrRecreate"));
    let target = cluster.wait_for_confident_target("starter");
    assert!(target.mebibytes < 400, "{target:?}");
    keeps_its_limits(cluster, "starter", &pods, written);
}

fn a_limit_that_kills_a_child_process_rises_until_the_kills_stop(cluster: &Cluster) {
    let written = Size { millicores: 600, mebibytes: 400 };
    let pods = cluster.start(&guaranteed("parent", 1, written, "listen child=450"));
    wait_for("the child to be killed", || {
        let kills = Cgroup::of_container(&pods[0]).memory_counter("memory.oom_control", "oom_kill");
        (kills > 0).then_some(()).ok_or(kills)
    });
    // A sample that catches the child just before a kill raises the limit too, and the kills would then end unseen.
    let autoscaler = vpa("parent", "Off");
    cluster.create(&autoscaler);
    cluster.wait_for_event("ChildOomKilled", "counts as an OOM kill");
    wait_for("a target above the child's need", || {
        let target = cluster.wait_for_confident_target("parent");
        (target.mebibytes > 500).then_some(()).ok_or(target)
    });
    cluster
        .api
        .patch(&autoscaler.path(), json!({"spec": {"updatePolicy": {"updateMode": "InPlaceOrRecreate"}}}));
    let cgroup = Cgroup::of_container(&pods[0]);
    wait_for("the child to live", || {
        has_at_least(&cluster.undisturbed(&pods)[0], written);
        let held = cgroup.memory_counter("memory.stat", "rss") >> 20;
        (held >= 450).then_some(()).ok_or(held)
    });
    let kills = cgroup.memory_counter("memory.oom_control", "oom_kill");
    cluster.during_passes(20, || assert_eq!(cgroup.memory_counter("memory.oom_control", "oom_kill"), kills));
    assert!(cgroup.limits().unwrap().mebibytes < Some(800), "{:?}", cgroup.limits());
}

fn a_limit_that_throttles_rises_quickly(cluster: &Cluster) {
    let written = Size { millicores: 50, mebibytes: 100 };
    let pods = cluster.start(&guaranteed("throttled", 1, written, "burn=250 listen"));
    cluster.create(&vpa("throttled", "InPlaceOrRecreate"));
    // The limit must get there within four minutes. Each of its two steps takes four readings, 10 to 20 s apart.
    wait_at_most(240, "a CPU limit of 250m", || {
        let pod = cluster.undisturbed(&pods).remove(0);
        has_at_least(&pod, written);
        let limits = enforced_limits(&pod)?;
        (limits.millicores >= Some(250)).then_some(()).ok_or(format!("{limits:?}"))
    });
}

fn memory_grows_alone_where_the_kubelet_refuses_a_change_of_cpu(cluster: &Cluster) {
    let written = Size { millicores: 200, mebibytes: 100 };
    let pods = cluster.start(&guaranteed("shared", 1, written, "listen").on_node("pinning"));
    cluster.recommend(vpa("shared", "InPlace"), "app: {cpu: 400m, memory: 200Mi}");
    let pod = wait_for_memory(cluster, &pods, 200);
    assert_eq!(enforced_limits(&pod).unwrap().millicores, Some(written.millicores));
}

fn a_pinned_core_stays_whole_while_memory_grows(cluster: &Cluster) {
    let written = Size { millicores: 1000, mebibytes: 100 };
    let pods = cluster.start(&guaranteed("pinned", 1, written, "listen").on_node("pinning"));
    let cores = |pod: &Value| Cgroup::of_container(pod).read("cpuset", "cpuset.cpus").unwrap();
    let core = cores(&pods[0]);
    assert!(core.parse::<u32>().is_ok(), "the container has the cores {core}");
    let autoscaler = vpa("pinned", "InPlaceOrRecreate").with("spec.updatePolicy.minReplicas", 1);
    cluster.recommend(autoscaler, "app: {cpu: 300m, memory: 200Mi}");
    let pod = wait_for_memory(cluster, &pods, 200);
    assert_eq!((cores(&pod), requests(&pod).millicores), (core, written.millicores));
}

pub fn guaranteed(name: &str, replicas: u32, size: Size, steps: &str) -> Object {
    let size = format!("{{cpu: {}m, memory: {}Mi}}", size.millicores, size.mebibytes);
    workload(name, replicas, &format!("{{requests: {size}, limits: {size}}}"), steps)
}

/// Asserts that the running pods keep their limits, that the VPA says why, and that a replacement gets the same limits.
fn keeps_its_limits(cluster: &Cluster, name: &str, pods: &[Value], written: Size) {
    cluster.during_passes(10, || cluster.undisturbed(pods).iter().for_each(|pod| has_at_least(pod, written)));
    cluster.wait_for_message(name, Some("Capped"), &["Guaranteed"]);
    cluster.api.delete(&pods::path(&pods[0]));
    for pod in wait_for("a replacement", || cluster.ready_pods(name, pods.len())) {
        has_at_least(&pod, written);
        assert_eq!(pods::status(&pod)["restartCount"], 0);
    }
}

fn has_at_least(pod: &Value, written: Size) {
    for cgroup in [Cgroup::of_container(pod), Cgroup::of_pod(pod)] {
        let limits = cgroup.limits().unwrap();
        let is_enough =
            limits.millicores >= Some(written.millicores) && limits.mebibytes >= Some(written.mebibytes);
        assert!(is_enough, "a cgroup has {limits:?}, and {written:?} is written");
    }
}

fn wait_for_memory(cluster: &Cluster, pods: &[Value], mebibytes: u64) -> Value {
    wait_for(&format!("a memory limit of {mebibytes}Mi"), || {
        let pod = cluster.undisturbed(pods).remove(0);
        let limits = enforced_limits(&pod)?;
        (limits.mebibytes == Some(mebibytes)).then_some(pod).ok_or(format!("{limits:?}"))
    })
}
