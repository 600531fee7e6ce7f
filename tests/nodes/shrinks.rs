//! Shrinks that rest on the kernel's signals, and that are watched.

use std::fs;

use serde_json::Value;

use crate::{
    cluster::{
        Cluster,
        cgroups::{Cgroup, enforced_limits},
        pods::{self, Size, workload},
        wait_at_most, wait_for,
    },
    guaranteed::guaranteed,
    testbed::objects::{vpa, yaml},
};

fn settings(kubelet: &str) -> String {
    format!(
        "recommender: {{interval: 1s, minHistory: 10s, memory: {{podMinimum: 50Mi}}, kubelet: {kubelet}}}\n\
         sizing: {{lowerLimitsAfter: 15s}}\nupdater: {{interval: 1s, minPodAge: 5s, canaryPeriod: 30s}}"
    )
}

#[test]
#[ignore = "needs root, to run real nodes"]
fn shrinks_stop_at_the_kernels_peak_and_are_put_back_if_they_hurt() {
    Cluster::test(|cluster| {
        cluster.set_up(Some(&settings("{}")));
        // These kubelets sign their own certificates, as kubeadm's do.
        cluster.start(&guaranteed("first", 1, Size { millicores: 20, mebibytes: 20 }, "listen"));
        cluster.create(&vpa("first", "Off"));
        cluster.wait_for_message(
            "first",
            Some("SignalsUnavailable"),
            &["node-1", "recommender.kubelet.insecureSkipVerify"],
        );
        cluster.configure(&settings("{insecureSkipVerify: true}"));
        run_scenarios!(
            cluster,
            [
                a_guaranteed_pod_ends_above_what_it_needs_to_start,
                a_limit_that_falls_by_ratio_stays_above_the_start_up_peak,
                a_shrink_that_kills_the_canary_is_put_back,
                a_canary_that_cannot_start_again_is_replaced_even_under_in_place,
                page_cache_is_not_taken_for_a_killed_child,
            ]
        );
    });
}

const STARTER: &str = "hold=400 wait=3 hold=20 listen";

fn a_guaranteed_pod_ends_above_what_it_needs_to_start(cluster: &Cluster) {
    let pods = cluster.start(&guaranteed("starter", 2, Size { millicores: 300, mebibytes: 1000 }, STARTER));
    cluster.create(&vpa("starter", "InPlaceOrRecreate"));
    shrinks_and_starts_again(cluster, "starter", &pods);
}

fn a_limit_that_falls_by_ratio_stays_above_the_start_up_peak(cluster: &Cluster) {
    let pods = cluster.start(&workload(
        "ratio",
        1,
        "{requests: {cpu: 50m, memory: 600Mi}, limits: {memory: 600Mi}}",
        STARTER,
    ));
    cluster.create(&vpa("ratio", "InPlaceOrRecreate").annotated("plimsoll.dev/memory-limit-policy", "ratio"));
    shrinks_and_starts_again(cluster, "ratio", &pods);
}

fn shrinks_and_starts_again(cluster: &Cluster, app: &str, pods: &[Value]) {
    let are_shrunk = |pods: Vec<Value>| {
        let limits = pods
            .iter()
            .map(|pod| Ok(enforced_limits(pod)?.mebibytes.unwrap()))
            .collect::<Result<Vec<_>, String>>()?;
        assert!(limits.iter().all(|limit| *limit > 400), "{limits:?}");
        limits.iter().all(|limit| *limit < 590).then_some(()).ok_or(format!("{limits:?}"))
    };
    wait_for("lower limits", || are_shrunk(cluster.undisturbed(pods)));
    wait_for("the canary to pass", || {
        let passed = cluster.events("CanaryPassed");
        passed.iter().any(|message| message.contains(&format!("Pod {app}-"))).then_some(()).ok_or(passed)
    });
    cluster.api.delete(&pods::path(&pods[0]));
    let replaced = wait_for("a replacement", || cluster.ready_pods(app, pods.len()));
    assert!(replaced.iter().all(|pod| pods::status(pod)["restartCount"] == 0));
    wait_for("the replacement's limit", || are_shrunk(cluster.undisturbed(&replaced)));
}

fn a_shrink_that_kills_the_canary_is_put_back(cluster: &Cluster) {
    let written = "{requests: {cpu: 20m, memory: 300Mi}, limits: {memory: 300Mi}}";
    let pods = cluster.start(&workload("spiky", 3, written, "hold=10 listen spike=200"));
    cluster.create(&vpa("spiky", "InPlace").annotated("plimsoll.dev/memory-limit-policy", "ratio"));
    let limits = || {
        cluster
            .same_pods(&pods)
            .iter()
            .map(|pod| Cgroup::of_pod(pod).limits().unwrap().mebibytes.unwrap())
            .collect::<Vec<_>>()
    };
    wait_for("a canary", || limits().iter().any(|limit| *limit < 200).then_some(()).ok_or(limits()));
    for pod in &pods {
        let process = Cgroup::of_container(pod).read("memory", "cgroup.procs").unwrap();
        fs::write(format!("/proc/{process}/root/spike"), "").unwrap();
    }
    wait_at_most(60, "the size to be put back", || {
        limits().iter().all(|limit| *limit >= 300).then_some(()).ok_or(limits())
    });
    cluster.wait_for_message(
        "spiky",
        Some("ShrinkPutBack"),
        &["was OOM-killed", "app memory limit 300Mi ->"],
    );
    wait_for("the pods to be Ready", || cluster.ready_pods("spiky", 3));
    let now = cluster.same_pods(&pods);
    let killed = now.iter().filter(|pod| pods::status(pod)["restartCount"] != 0);
    assert_eq!(killed.count(), 1);
    let cuts_the_limit = |change: &&Value| {
        change["isShrink"] == true && change["change"].as_str().unwrap().contains("memory limit")
    };
    // The history is saved once a second, so it can be behind the VPA's condition.
    wait_for("the history to show one shrink of one pod, undone", || {
        let explanation = cluster.plimsoll(&["explain", "deployment/spiky", "-o", "json"]);
        let changes = yaml(&explanation)["changes"].take();
        let shrinks: Vec<_> = crate::testbed::items(&changes).iter().filter(cuts_the_limit).collect();
        matches!(shrinks[..], [only] if only["pods"].as_array().unwrap().len() == 1 && only["outcome"] == "Undone")
            .then_some(())
            .ok_or(changes.to_string())
    });
}

fn a_canary_that_cannot_start_again_is_replaced_even_under_in_place(cluster: &Cluster) {
    let written = "{requests: {cpu: 20m, memory: 300Mi}, limits: {memory: 300Mi}}";
    let volumes = "spec.template.spec.volumes";
    let fragile = workload("fragile", 1, written, "hold=10 relapse=200 listen spike=200")
        .with(volumes, yaml("[{name: state, emptyDir: {}}]"))
        .with(&format!("{}.volumeMounts", pods::CONTAINER), yaml("[{name: state, mountPath: /state}]"));
    let pod = cluster.start(&fragile).remove(0);
    cluster.create(&vpa("fragile", "InPlace").annotated("plimsoll.dev/memory-limit-policy", "ratio"));
    let limit = |pod: &Value| Ok::<_, String>(Cgroup::of_pod(pod).limits()?.mebibytes.unwrap());
    wait_for("a canary", || limit(&pod).and_then(|it| (it < 200).then_some(()).ok_or(it.to_string())));
    let process = Cgroup::of_container(&pod).read("memory", "cgroup.procs").unwrap();
    for file in ["state/relapse", "spike"] {
        fs::write(format!("/proc/{process}/root/{file}"), "").unwrap();
    }
    cluster.wait_for_message("fragile", Some("ShrinkPutBack"), &["app memory limit 300Mi ->"]);
    wait_at_most(90, "a Ready pod with the earlier limit", || {
        let limit = limit(&cluster.ready_pods("fragile", 1)?[0])?;
        (limit >= 300).then_some(()).ok_or(limit.to_string())
    });
}

fn page_cache_is_not_taken_for_a_killed_child(cluster: &Cluster) {
    let pods = cluster.start(&guaranteed(
        "cached",
        1,
        Size { millicores: 200, mebibytes: 100 },
        "hold=10 cache=128 listen",
    ));
    cluster.create(&vpa("cached", "InPlace"));
    cluster.wait_for_confident_target("cached");
    cluster.during_passes(30, || {
        let limits = Cgroup::of_container(&cluster.undisturbed(&pods)[0]).limits().unwrap();
        assert!(limits.mebibytes <= Some(100), "{limits:?}");
    });
}
