//! What ten times the pods, workloads, budgets or groups cost: `cargo bench --bench growth -- [CASE]`.
//!
//! Each case decodes a cluster and runs every task of the planner on it, as `plimsoll plan` does.

#[allow(dead_code, reason = "the cluster tests use the rest")]
#[path = "../tests/testbed/objects.rs"]
mod objects;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use plimsoll::internals::{Cluster, Facts, Forecast, Kind, Settings};
use serde_json::{Value, json};

use self::objects::{Object, deployment, machine_deployment, node, object, vpa, yaml};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

struct Case {
    name: &'static str,
    /// The smaller of its two sizes.
    size: usize,
    objects: fn(usize) -> Vec<Object>,
}

const CASES: [Case; 10] = [
    Case { name: "workloads in one namespace", size: 400, objects: |count| undersized(count, |_, _| {}) },
    Case {
        name: "workloads in their own namespaces",
        size: 400,
        objects: |count| undersized(count, own_namespace),
    },
    Case { name: "workloads with a PDB each", size: 400, objects: |count| undersized(count, with_budget) },
    Case { name: "workloads with anti-affinity", size: 400, objects: |count| undersized(count, kept_apart) },
    Case { name: "workloads under a roomy quota", size: 400, objects: |count| under_quota(count, 100) },
    Case { name: "workloads under a tight quota", size: 400, objects: |count| under_quota(count, 1) },
    Case { name: "nodes that each run 10 workloads", size: 200, objects: everywhere },
    Case { name: "groups that fit pending pods", size: 100, objects: |count| groups(count, "3") },
    Case { name: "groups that refuse pending pods", size: 100, objects: |count| groups(count, "30") },
    Case { name: "extended resources of one pod", size: 5000, objects: extended_resources },
];
const SETTINGS: &str = "nodes: {clusterApi: {enabled: true}, scaleDown: {enabled: true}}";
const REPLICAS: usize = 4;

fn main() {
    let wanted = std::env::args().skip(1).find(|it| it != "--bench").unwrap_or_default();
    println!("{:<42}{:>10}{:>12}{:>8}", "case", "time", "tenfold", "ratio");
    for Case { name, size, objects } in CASES.iter().filter(|case| case.name.contains(&wanted)) {
        let [small, large] = [*size, 10 * size].map(|size| median_time(&objects(size)));
        let (case, ratio) = (format!("{size} {name}"), large.div_duration_f64(small));
        println!("{case:<42}{small:>10.0?}{large:>12.0?}{ratio:>8.1}");
    }
}

fn median_time(objects: &[Object]) -> Duration {
    let kind = |it: &Value| Kind::named(text(&it["apiVersion"]), text(&it["kind"])).expect("a watched kind");
    let texts: Vec<_> = objects.iter().map(|it| (kind(&it.0), it.0.to_string())).collect();
    let mut times = [(); 5].map(|()| {
        let (began, mut cluster) = (Instant::now(), Cluster::new("plimsoll".into()));
        texts.iter().for_each(|(kind, json)| cluster.apply(*kind, kind.decode(json).unwrap()));
        let settings = Settings::parse(SETTINGS).unwrap().into();
        let forecast = Forecast::new(&cluster, settings, &Facts::default(), Timestamp::now());
        let time = began.elapsed();
        let updates = forecast.verdicts.values().flatten().filter(|it| it.decision.is_ok()).count();
        assert!(updates + forecast.growth.unwrap().answers.len() > 0, "the case gives the planner no work");
        time
    });
    times.sort();
    times[2]
}

/// Undersized workloads, on nodes that are all candidates for scale-down.
fn undersized(workloads: usize, change: fn(&str, &mut Vec<Object>)) -> Vec<Object> {
    let count = workloads * REPLICAS / 10;
    let apps = (0..workloads).flat_map(|at| {
        let name = format!("app-{at}");
        let mut objects = workload(&name, (0..REPLICAS).map(|replica| (at * REPLICAS + replica) % count));
        change(&name, &mut objects);
        objects
    });
    apps.chain(nodes(count)).collect()
}

fn own_namespace(name: &str, objects: &mut Vec<Object>) {
    objects.iter_mut().for_each(|it| it.0["metadata"]["namespace"] = name.into());
    objects.push(object("v1", "Namespace", name).with("metadata.namespace", ""));
}

fn with_budget(name: &str, objects: &mut Vec<Object>) {
    let status = json!({"disruptionsAllowed": 1, "currentHealthy": REPLICAS, "desiredHealthy": REPLICAS - 1});
    let budget = object("policy/v1", "PodDisruptionBudget", name).with("status", status);
    objects
        .push(budget.with("spec", json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": name}}})));
}

#[allow(clippy::ptr_arg, reason = "other changes add objects")]
fn kept_apart(name: &str, objects: &mut Vec<Object>) {
    let term =
        json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": name}}});
    let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    for Object(it) in objects {
        match text(&it["kind"]) {
            "Pod" => it["spec"]["affinity"] = affinity.clone(),
            "Deployment" | "ReplicaSet" => it["spec"]["template"]["spec"]["affinity"] = affinity.clone(),
            _ => {}
        }
    }
}

fn under_quota(workloads: usize, cores_each: usize) -> Vec<Object> {
    let used = format!("{}m", workloads * REPLICAS * 100);
    let totals = json!({"hard": {"requests.cpu": workloads * cores_each}, "used": {"requests.cpu": used}});
    let quota = object("v1", "ResourceQuota", "all").with("spec", &totals).with("status", &totals);
    [undersized(workloads, |_, _| {}), vec![quota]].concat()
}

fn everywhere(count: usize) -> Vec<Object> {
    (0..10).flat_map(|at| workload(&format!("app-{at}"), 0..count)).chain(nodes(count)).collect()
}

/// Empty groups, and 200 workloads whose pods are pending.
fn groups(count: usize, pod_cpu: &str) -> Vec<Object> {
    let groups = (0..count)
        .map(|at| machine_deployment(&format!("group-{at}"), 10, &format!("{}", 4 + at % 16), "64Gi"));
    let pods = (0..200).map(|at| {
        pending(&format!("pod-{at}"), json!({"cpu": pod_cpu, "memory": format!("{}Mi", 100 + at)}))
    });
    groups.chain(pods).collect()
}

fn extended_resources(count: usize) -> Vec<Object> {
    let requests = (0..count).map(|at| (format!("example.com/device-{at}"), json!("1")));
    [nodes(1), vec![pending("greedy", Value::Object(requests.collect()))]].concat()
}

/// A Deployment with a pod of 100m on each of these nodes, and a target of 300m.
fn workload(name: &str, nodes: impl ExactSizeIterator<Item = usize>) -> Vec<Object> {
    let count = nodes.len();
    let owner = |kind| json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true}]);
    let status = json!({"replicas": count, "updatedReplicas": count, "readyReplicas": count, "availableReplicas": count});
    let deployment =
        deployment(name, count as u32, "100m", "100Mi").with("metadata.uid", name).with("status", status);
    let replica_set =
        deployment.clone().with("kind", "ReplicaSet").with("metadata.ownerReferences", owner("Deployment"));
    let target = json!({"cpu": "300m", "memory": "100Mi"});
    let entry = json!({"containerName": "app", "target": target, "lowerBound": target, "upperBound": target});
    let vpa = vpa(name, "Recreate").with("spec.recommenders", yaml("[name: other]"));
    let pod = object("v1", "Pod", "")
        .with("metadata.labels.app", name)
        .with("metadata.ownerReferences", owner("ReplicaSet"))
        .with("spec", &deployment.0["spec"]["template"]["spec"])
        .with("status", yaml("{phase: Running, conditions: [{type: Ready, status: 'True'}]}"));
    let pods = nodes.map(|at| {
        let name = format!("{name}-{at}");
        pod.clone()
            .with("metadata.name", &name)
            .with("metadata.uid", name)
            .with("spec.nodeName", format!("node-{at}"))
    });
    pods.chain([deployment, replica_set, vpa.with("status.recommendation.containerRecommendations", [entry])])
        .collect()
}

fn pending(name: &str, requests: Value) -> Object {
    object("v1", "Pod", name)
        .with("spec.containers", json!([{"name": "app", "resources": {"requests": requests}}]))
        .with("status.conditions", yaml("[{type: PodScheduled, status: 'False', reason: Unschedulable}]"))
}

/// With their group and its machines.
fn nodes(count: usize) -> Vec<Object> {
    let group = machine_deployment("workers", 100_000, "8", "32Gi").with("kind", "MachineSet");
    let owner = json!([{"apiVersion": group.0["apiVersion"], "kind": "MachineSet", "name": "workers", "controller": true}]);
    let members = (0..count).map(|at| format!("node-{at}")).flat_map(|name| {
        let machine =
            object("cluster.x-k8s.io/v1beta1", "Machine", &name).with("metadata.ownerReferences", &owner);
        [node(&name, "8", "32Gi"), machine.with("status.nodeRef.name", &name)]
            .map(|it| it.with("spec.providerID", format!("cloud://{name}")))
    });
    members.chain([group.with("spec.replicas", count)]).collect()
}
