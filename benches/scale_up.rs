//! Plans 30,000 pending pods on 1,000 nodes and 20 groups: `cargo bench --bench scale_up`.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use plimsoll::internals::{self, Answer, Cluster, Kind, Settings};
use serde_json::{Value, json};

const PENDING: usize = 30_000;
const NODES: usize = 1_000;
const GROUPS: usize = 20;
const PODS_PER_NODE: usize = 30;
const RUNS: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Rule {
    None,
    AntiAffinity,
    ZoneSpread,
    HostSpread,
    Mixed,
}

fn main() {
    println!(
        "{:<14}{:>10}{:>10}{:>12}{:>10}{:>10}",
        "rule", "workloads", "max size", "nodes added", "refused", "median"
    );
    for rule in [Rule::None, Rule::AntiAffinity, Rule::ZoneSpread, Rule::HostSpread, Rule::Mixed] {
        for (workloads, max) in [(1_000, 1_000), (1_000, 75), (10, 1_000), (PENDING, 1_000)] {
            let (cluster, settings) = (cluster(rule, workloads, max), Settings::default());
            let plan = || {
                internals::plan_scale_up(
                    &cluster,
                    &settings,
                    &internals::groups(&cluster, &settings.nodes.cluster_api),
                    Timestamp::now(),
                )
            };
            let timed = |_| {
                let began = Instant::now();
                std::hint::black_box(plan());
                began.elapsed()
            };
            let mut times: Vec<Duration> = (0..RUNS).map(timed).collect();
            times.sort();
            let outcome = plan();
            let (scale_ups, answers) = (outcome.scale_ups, outcome.answers);
            assert_eq!(answers.len(), PENDING);
            let added: u32 = scale_ups.iter().map(|up| up.to - up.from).sum();
            let refused = answers.iter().filter(|(_, answer)| matches!(**answer, Answer::Refused(_))).count();
            println!(
                "{:<14}{workloads:>10}{max:>10}{added:>12}{refused:>10}{:>10.0?}",
                format!("{rule:?}"),
                times[RUNS / 2]
            );
        }
    }
}

/// The nodes have little room left. Running pods have the same kind of rule as pending ones.
fn cluster(rule: Rule, workloads: usize, max: usize) -> Cluster {
    let mut cluster = Cluster::new("plimsoll".into());
    let mut add = |kind: Kind, object: Value| {
        cluster.apply(kind, kind.decode(&object.to_string()).expect("a valid object"))
    };
    let cores = |group: usize| [8, 16, 32, 48][group % 4];
    for group in 0..GROUPS {
        let annotations =
            json!({"cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": max.to_string()});
        let members: Vec<_> =
            (group..NODES).step_by(GROUPS).map(|node| format!("cloud://node-{node}")).collect();
        let spec = json!({"replicas": members.len(), "providerIDList": members});
        add(
            Kind::MachinePool,
            json!({"metadata": {"namespace": "fleet", "name": format!("group-{group}"), "annotations": annotations}, "spec": spec}),
        );
    }
    for node in 0..NODES {
        let (name, group) = (format!("node-{node}"), node % GROUPS);
        let labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", ZONE: format!("zone-{}", group % 3), "family": format!("{}", group / 12)});
        let status = json!({
            "allocatable": {"cpu": cores(group), "memory": format!("{}Gi", 4 * cores(group)), "pods": 110},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        add(
            Kind::Node,
            json!({"metadata": {"name": name, "labels": labels}, "spec": {"providerID": format!("cloud://{name}")}, "status": status}),
        );
        for slot in 0..PODS_PER_NODE {
            let app = node / 30 * PODS_PER_NODE + slot;
            let mut pod = pod(
                &format!("running-{app}"),
                node,
                (cores(group) * 1000 - 200) / PODS_PER_NODE,
                256,
                rule.of(app),
            );
            pod["spec"]["nodeName"] = json!(name);
            add(Kind::Pod, pod);
        }
    }
    for at in 0..PENDING {
        let app = at % workloads;
        let mut pod =
            pod(&format!("pending-{app}"), at, 100 + app * 137 % 900, 128 + app * 211 % 3000, rule.of(app));
        pod["status"] =
            json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
        add(Kind::Pod, pod);
    }
    cluster
}

impl Rule {
    fn of(self, app: usize) -> Self {
        if matches!(self, Self::Mixed) {
            [Self::AntiAffinity, Self::ZoneSpread, Self::HostSpread][app % 3]
        } else {
            self
        }
    }
}

fn pod(app: &str, replica: usize, millicores: usize, mebibytes: usize, rule: Rule) -> Value {
    let (name, selector) = (format!("{app}-{replica}"), json!({"matchLabels": {"app": app}}));
    let requests = json!({"cpu": format!("{millicores}m"), "memory": format!("{mebibytes}Mi")});
    let mut spec = json!({"containers": [{"name": "app", "resources": {"requests": requests}}]});
    let spread = |key| json!([{"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}]);
    match rule {
        Rule::AntiAffinity => {
            let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector});
            spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!([term]);
        }
        Rule::ZoneSpread => spec["topologySpreadConstraints"] = spread(ZONE),
        Rule::HostSpread => spec["topologySpreadConstraints"] = spread("kubernetes.io/hostname"),
        Rule::None | Rule::Mixed => {}
    }
    json!({"metadata": {"namespace": "shop", "name": name, "uid": name, "labels": {"app": app, "team": "shop"}}, "spec": spec})
}

const ZONE: &str = "topology.kubernetes.io/zone";
