//! The real scheduler judges drains. The daemon scales generated clusters down as far as it will. No pod may then be
//! Pending, and no node may have been added. Expendable pods are exempt, since no room is ever kept for them.
//!
//! `PLIMSOLL_TEST_CASES` sets how many scenarios, and `PLIMSOLL_TEST_SEED` the first one's seed.

mod scenario;
mod trials;

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
};

use self::scenario::{FEATURES, FEATURES_ANNOTATION, Scenario, scenario, shared_objects};
use super::*;
use crate::{
    test_setting,
    testbed::{PodState, waiting::poll},
};

const SCENARIOS_PER_CLUSTER: usize = 40;
const CLUSTERS_AT_ONCE: usize = 3;
const SETTINGS: &str = "
updater: {interval: 1s, maxDisruptions: 0, surge: {minReadyTime: 0s}}
nodes:
  interval: 1s
  clusterApi: {enabled: true}
  scaleDown: {enabled: true, utilizationThreshold: 1, unneededTime: 1s, delayAfterAdd: 0s, delayAfterFailure: 0s,
    delayAfterTaint: 1s, maxParallel: 100, maxDrains: 100, maxEvictionTime: 5s}";

/// Counts by name, over all scenarios.
type Totals = BTreeMap<String, usize>;

#[test]
fn no_drain_strands_a_pod_or_has_its_node_bought_back() {
    let first = test_setting("PLIMSOLL_TEST_SEED", 0);
    let cases = test_setting("PLIMSOLL_TEST_CASES", SCENARIOS_PER_CLUSTER as u64);
    let (mut totals, mut faults) = (Totals::new(), Vec::new());
    for seeds in Vec::from_iter(first..first + cases).chunks(SCENARIOS_PER_CLUSTER * CLUSTERS_AT_ONCE) {
        thread::scope(|scope| {
            let start = |seeds| scope.spawn(move || run(seeds));
            for cluster in seeds.chunks(SCENARIOS_PER_CLUSTER).map(start).collect::<Vec<_>>() {
                let (counts, found) = cluster.join().unwrap();
                counts.into_iter().for_each(|(name, count)| *totals.entry(name).or_default() += count);
                found.iter().for_each(|fault| println!("{fault}"));
                faults.extend(found);
            }
        });
    }
    println!("{cases} scenarios: {totals:#?}");
    assert!(faults.is_empty(), "{faults:#?}");

    // A generator would be trivial if nothing had to move, or if any drain were safe.
    let (count, cases) = (|name: &str| totals.get(name).copied().unwrap_or(0), cases as usize);
    assert!(
        count("nodes drained and removed") * 2 >= cases
            && count("kept nodes whose drain strands a pod") * 2 >= cases
    );
    let is_rare = |feature: &&str| {
        count(&format!("evicted pods with {feature}")) < cases.div_ceil(SCENARIOS_PER_CLUSTER)
    };
    assert_eq!(FEATURES.into_iter().filter(is_rare).collect::<Vec<_>>(), [""; 0]);
}

fn run(seeds: &[u64]) -> (Totals, Vec<String>) {
    let bed = cluster();
    bed.start_controllers("persistentvolume-binder,ephemeral-volume,pvc-protection");
    let apps = create(&bed, &seeds.iter().map(|seed| scenario(*seed)).collect::<Vec<_>>());
    let (nodes, before) = (node_names(&bed).len(), bed.api.list("/api/v1/namespaces/default/pods"));

    bed.configure(SETTINGS);
    let daemon = bed.start_daemon();
    let mut idle_passes = 0;
    poll("scale-down to end", Duration::from_mins(10), Duration::ZERO, || {
        daemon.wait_for_passes("scale-down", 1);
        let busy = ["Unneeded", "AwaitsTurn", "GroupUnsettled", "Draining", "Removing", "RemovalUndone"]
            .map(|reason| daemon.metric(&format!("plimsoll_scale_down_nodes{{reason=\"{reason}\"}}")));
        // A drain that has stranded a pod waits for that pod, and that must not hide the fault.
        let has_stranded_a_pod = !wait_until_quiet(&bed).is_empty();
        idle_passes = if busy == [0.0; 6] || has_stranded_a_pod { idle_passes + 1 } else { 0 };
        if idle_passes >= 4 { Ok(()) } else { Err(busy) }
    });
    let mut faults: Vec<_> = (wait_until_quiet(&bed).iter())
        .map(|pod| {
            format!("{} is stranded: {}", pod["metadata"]["name"], pod["status"]["conditions"][0]["message"])
        })
        .collect();
    for event in bed.api.list("/api/v1/events?fieldSelector=reason%3DTriggeredScaleUp") {
        let pod = text(&event["involvedObject"]["name"]);
        let (log, scenario) = (daemon.logged(), format!("{}-", scenario_of(pod)));
        let story: Vec<_> = log.lines().filter(|line| line.contains(&scenario)).collect();
        faults.push(format!("{pod}: {}\n{}", event["message"], story.join("\n")));
    }
    let metric = |series: &str| daemon.metric(series) as usize;

    let mut counts = Totals::from([
        ("nodes".into(), nodes),
        ("pods".into(), before.len()),
        ("nodes removed".into(), metric("plimsoll_nodes_removed_total")),
        (
            "nodes drained and removed".into(),
            metric("cluster_autoscaler_scaled_down_nodes_total{reason=\"underutilized\"}"),
        ),
        ("surges finished".into(), metric("plimsoll_surges_total{result=\"finished\"}")),
        ("surges undone".into(), metric("plimsoll_surges_total{result=\"undone\"}")),
        ("removals undone or failed".into(), metric("plimsoll_removals_undone_total")),
    ]);
    faults.extend(
        (metric("plimsoll_nodes_added_total") > 0).then(|| format!("nodes were added for seeds {seeds:?}")),
    );
    drop(daemon);

    let uids: BTreeSet<_> = before.iter().map(|pod| text(&pod["metadata"]["uid"])).collect();
    let history = apps.iter().flat_map(|app| bed.kubelets.history(app));
    for evicted in
        history.filter(|it| it.state == PodState::Gone && uids.contains(text(&it.pod["metadata"]["uid"])))
    {
        for feature in
            text(&evicted.pod["metadata"]["annotations"][FEATURES_ANNOTATION]).split_terminator('.')
        {
            *counts.entry(format!("evicted pods with {feature}")).or_default() += 1;
        }
    }
    let trials = trials::try_draining(&bed);
    counts.extend([
        ("kept nodes that could have gone".into(), trials.could_have_gone),
        ("kept nodes whose drain strands a pod".into(), trials.stranded_a_pod),
        ("kept nodes whose drain a budget blocks".into(), trials.blocked_by_a_budget),
    ]);
    (counts, faults)
}

/// Creates the scenarios, and lowers each workload's replicas until all its pods run. Returns the workloads' names.
fn create(bed: &Testbed, scenarios: &[Scenario]) -> Vec<String> {
    let groups = scenarios.iter().flat_map(|scenario| &scenario.groups);
    let nodes: u64 = groups.map(|group| bed.create(group)["spec"]["replicas"].as_u64().unwrap()).sum();
    let prerequisites = scenarios.iter().flat_map(|scenario| &scenario.prerequisites);
    shared_objects().iter().chain(prerequisites).for_each(|object| drop(bed.create(object)));
    wait_until("the nodes", nodes as usize, || bed.api.list("/apis/storage.k8s.io/v1/csinodes").len());
    let workloads: Vec<_> = scenarios.iter().flat_map(|scenario| &scenario.workloads).collect();
    workloads.iter().for_each(|workload| drop(bed.create(workload)));
    loop {
        let stranded = wait_until_quiet(bed);
        let apps: BTreeSet<_> = stranded.iter().map(|pod| text(&pod["metadata"]["labels"]["app"])).collect();
        if apps.is_empty() {
            return workloads
                .iter()
                .map(|workload| text(&workload.0["metadata"]["name"]).to_owned())
                .collect();
        }
        for workload in
            workloads.iter().filter(|workload| apps.contains(text(&workload.0["metadata"]["name"])))
        {
            bed.api.patch(
                &workload.path(),
                json!({"spec": {"replicas": size(bed, workload).saturating_sub(1)}}),
            );
        }
    }
}

/// Waits until the controllers and the scheduler have nothing left to do. Returns the pods that have no node.
fn wait_until_quiet(bed: &Testbed) -> Vec<Value> {
    // Nothing shows whether the scheduler is about to retry a pod, so such a pod must stay as it is for a few polls.
    let (mut last, mut unchanged, mut endless) = (Vec::new(), 0, BTreeSet::new());
    poll("the pods to settle", Duration::from_mins(10), Duration::from_millis(500), || {
        let pods = bed.kubelets.pods();
        let is_nominated = |pod: &&Value| {
            pod["status"]["nominatedNodeName"].is_string() && pod["spec"]["nodeName"].is_null()
        };
        // The scheduler can preempt for ever, if each victim's replacement takes the room back. That scenario never
        // settles, and its nominated pod is stranded.
        let is_old = |pod: &&Value| {
            let created = text(&pod["metadata"]["creationTimestamp"]).parse().unwrap();
            jiff::Timestamp::now().duration_since(created).as_secs() > 60
        };
        let scenario = |pod: &Value| scenario_of(text(&pod["metadata"]["name"])).to_owned();
        endless.extend(pods.iter().filter(is_nominated).filter(is_old).map(scenario));
        let settling: Vec<_> = pods.iter().filter(|pod| !endless.contains(&scenario(pod))).collect();
        let states: Vec<_> =
            settling.iter().map(|pod| (pod["metadata"]["uid"].clone(), PodState::of(pod))).collect();
        let is_moving =
            |(_, state): &(Value, PodState)| !matches!(state, PodState::Ready | PodState::Unschedulable);
        unchanged = if states == last && !states.iter().any(is_moving) { unchanged + 1 } else { 0 };
        last = states;
        if unchanged >= 6 {
            // After preempting a pod for that pod's anti-affinity, the scheduler retries only in five minutes. It
            // tries a new pod at once.
            for pod in settling.into_iter().filter(is_nominated) {
                let _ = bed.api.try_delete(&object("v1", "Pod", text(&pod["metadata"]["name"])).path());
                unchanged = 0;
            }
        }
        let stranded: Vec<_> = pods
            .into_iter()
            .filter(|pod| PodState::of(pod) != PodState::Ready && !is_expendable(pod))
            .collect();
        if unchanged >= if stranded.is_empty() { 7 } else { 10 } { Ok(stranded) } else { Err(stranded.len()) }
    })
}

fn is_expendable(pod: &Value) -> bool {
    pod["spec"]["priorityClassName"] == "expendable"
}

fn scenario_of(node: &str) -> &str {
    node.split('-').next().unwrap()
}
