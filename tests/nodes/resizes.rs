//! Burstable pods that are resized in place.

use std::fs;

use serde_json::{Value, json};

use crate::{
    FAST,
    cluster::{
        Cluster,
        cgroups::{Cgroup, Limits, enforced_limits},
        images,
        pods::{CONTAINER, requests, workload},
        wait_for,
    },
    testbed::objects::{Object, vpa, yaml},
};

const CPU_POLICY: &str = "plimsoll.dev/cpu-limit-policy";
const MEMORY_POLICY: &str = "plimsoll.dev/memory-limit-policy";

#[test]
#[ignore = "needs root, to run real nodes"]
fn burstable_pods_are_resized_without_harm() {
    Cluster::test(|cluster| {
        cluster.images.add_java();
        cluster.set_up(Some(FAST));
        run_scenarios!(
            cluster,
            [
                the_vpa_of_the_readme_sizes_a_workload,
                a_jvm_keeps_its_limit_by_default,
                a_jvm_keeps_room_for_its_heap_under_ratio,
                limits_come_back_when_ratio_gives_way_to_floor,
                page_cache_does_not_turn_a_shrink_into_an_eviction,
            ]
        );
    });
}

fn the_vpa_of_the_readme_sizes_a_workload(cluster: &Cluster) {
    let written = "{requests: {cpu: 25m, memory: 100Mi}, limits: {memory: 200Mi}}";
    let pods = cluster.start(&workload("hamster", 2, written, "hold=150 burn=80 listen"));
    let mut blocks = include_str!("../../README.md").split("```").filter_map(|it| it.strip_prefix("yaml"));
    let autoscaler =
        blocks.find(|it| it.contains("kind: VerticalPodAutoscaler")).expect("a VPA in the README");
    cluster.create(&Object(yaml(autoscaler)).with("metadata.namespace", "default"));

    wait_for("both pods to have the target", || {
        let target = cluster.wait_for_confident_target("hamster");
        cluster.undisturbed(&pods).iter().try_for_each(|pod| {
            let (size, limits) = (requests(pod), enforced_limits(pod)?);
            let shares =
                [Cgroup::of_container(pod).number("cpu.shares")?, Cgroup::of_pod(pod).number("cpu.shares")?];
            // plimsoll skips a change of less than a tenth, so a request may differ a little from the target.
            let is_near = |request: u64, target: u64| request.abs_diff(target) * 8 <= target;
            let is_on_target = size.millicores > 25
                && size.mebibytes > 150
                && is_near(size.millicores, target.millicores)
                && is_near(size.mebibytes, target.mebibytes)
                && shares == [size.millicores as i64 * 1024 / 1000; 2]
                && limits.mebibytes.is_some_and(|limit| limit / 2 == size.mebibytes);
            is_on_target
                .then_some(())
                .ok_or(format!("{size:?}, {limits:?} and the shares {shares:?} for {target:?}"))
        })
    });
}

fn a_jvm_keeps_its_limit_by_default(cluster: &Cluster) {
    let pods = idle_jvm(cluster, "jvm-floor");
    cluster.create(&vpa("jvm-floor", "InPlaceOrRecreate"));
    wait_for_memory_requests_below(cluster, &pods, HEAP);
    cluster.during_passes(3, || assert_eq!(enforced_limits(&pods[0]).map(|it| it.mebibytes), Ok(Some(700))));
    fills_its_heap(cluster, &pods);
}

fn a_jvm_keeps_room_for_its_heap_under_ratio(cluster: &Cluster) {
    let pods = idle_jvm(cluster, "jvm-ratio");
    cluster.create(&vpa("jvm-ratio", "InPlaceOrRecreate").annotated(MEMORY_POLICY, "ratio"));
    wait_for("a lower limit", || {
        let limits = enforced_limits(&cluster.undisturbed(&pods)[0])?;
        (limits.mebibytes.unwrap() < 700).then_some(()).ok_or(format!("{limits:?}"))
    });
    cluster.during_passes(3, || {
        for cgroup in [Cgroup::of_container(&pods[0]), Cgroup::of_pod(&pods[0])] {
            let limit = cgroup.limits().unwrap().mebibytes.unwrap();
            assert!(limit >= HEAP + 128, "a limit of {limit}Mi leaves a heap of {HEAP}Mi too little room");
        }
    });
    fills_its_heap(cluster, &pods);
}

fn limits_come_back_when_ratio_gives_way_to_floor(cluster: &Cluster) {
    let written = "{requests: {cpu: 200m, memory: 300Mi}, limits: {cpu: 400m, memory: 600Mi}}";
    let pods = cluster.start(&workload("shrunk", 2, written, "hold=20 listen"));
    let wait_for_limits = |what: &str, are_right: fn(Limits) -> bool| {
        wait_for(what, || {
            cluster.undisturbed(&pods).iter().try_for_each(|pod| {
                let limits = enforced_limits(pod)?;
                are_right(limits).then_some(()).ok_or(format!("{limits:?}"))
            })
        });
    };
    let autoscaler =
        vpa("shrunk", "InPlaceOrRecreate").annotated(CPU_POLICY, "ratio").annotated(MEMORY_POLICY, "ratio");
    cluster.create(&autoscaler);
    wait_for_limits("lower limits", |it| it.millicores.unwrap() < 400 && it.mebibytes.unwrap() < 600);

    cluster.api.patch(
        &autoscaler.path(),
        json!({"metadata": {"annotations": {CPU_POLICY: null, MEMORY_POLICY: null}}}),
    );
    wait_for_limits("the written limits", |it| it == Limits { millicores: Some(400), mebibytes: Some(600) });
    for pod in cluster.undisturbed(&pods) {
        let size = requests(&pod);
        assert!(size.millicores < 200 && size.mebibytes < 300, "the requests came back too: {size:?}");
    }
}

fn page_cache_does_not_turn_a_shrink_into_an_eviction(cluster: &Cluster) {
    let written = "{requests: {cpu: 100m, memory: 120Mi}, limits: {memory: 160Mi}}";
    let pods = cluster.start(&workload("cached", 2, written, "hold=10 cache=192 listen"));
    for pod in &pods {
        wait_for("the cache to fill the limit", || {
            let cache = Cgroup::of_container(pod).memory_counter("memory.stat", "cache") >> 20;
            (cache > 120).then_some(()).ok_or(cache)
        });
    }
    cluster.create(&vpa("cached", "InPlaceOrRecreate").annotated(MEMORY_POLICY, "ratio"));
    wait_for_memory_requests_below(cluster, &pods, 120);
    // These passes take longer than both resize timeouts.
    cluster.during_passes(30, || drop(cluster.undisturbed(&pods)));
    for pod in cluster.undisturbed(&pods) {
        assert!(requests(&pod).mebibytes < 120, "the request came back: {:?}", requests(&pod));
    }
}

fn wait_for_memory_requests_below(cluster: &Cluster, pods: &[Value], mebibytes: u64) {
    wait_for(&format!("memory requests below {mebibytes}Mi"), || {
        let sizes: Vec<_> = cluster.undisturbed(pods).iter().map(requests).collect();
        sizes.iter().all(|it| it.mebibytes < mebibytes).then_some(()).ok_or(sizes)
    });
}

/// The JVM's maximum heap size, in MiB.
const HEAP: u64 = 256;

fn idle_jvm(cluster: &Cluster, name: &str) -> Vec<Value> {
    let container = json!({
        "name": "app", "image": images::JAVA, "command": ["java", format!("-Xmx{HEAP}m"), "-cp", "/", "FillHeap"],
        "resources": {"requests": {"cpu": "100m", "memory": "600Mi"}, "limits": {"memory": "700Mi"}},
    });
    cluster.start(&workload(name, 1, "{}", "").with(CONTAINER, container))
}

fn fills_its_heap(cluster: &Cluster, pods: &[Value]) {
    let cgroup = Cgroup::of_container(&pods[0]);
    let resident = || cgroup.memory_counter("memory.stat", "rss") >> 20;
    assert!(resident() < HEAP / 2, "the JVM was to be idle so far, and has {}Mi", resident());
    let process = cgroup.read("memory", "cgroup.procs").unwrap();
    fs::write(format!("/proc/{process}/root/fill"), "").unwrap();
    wait_for("the JVM to fill its heap", || {
        let log = cluster.log_of(&cluster.undisturbed(pods)[0]);
        log.contains("the heap is full").then_some(()).ok_or(log)
    });
    assert!(resident() > HEAP * 9 / 10, "the JVM has only {}Mi", resident());
    cluster.during_passes(3, || drop(cluster.undisturbed(pods)));
    assert_eq!(cgroup.memory_counter("memory.oom_control", "oom_kill"), 0);
}
