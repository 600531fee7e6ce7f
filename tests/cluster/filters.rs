//! Generated worlds, with the real kube-scheduler as the judge of `fit`, node by node.
//!
//! `PLIMSOLL_TEST_CASES` sets how many candidates, and `PLIMSOLL_TEST_SEED` the first world's seed.

use std::collections::{BTreeMap, BTreeSet};

use plimsoll::internals::{Cluster, Host, IncomingPod, Kind, Layout, Search};
use serde_json::{Value, json};

use crate::{
    in_parallel,
    placement::{CANDIDATES_PER_WORLD, DRIVERS, NAMESPACES, Step, World},
    test_setting,
    testbed::{Api, items, jury::Jury, objects::Object, text},
};

const WORLDS_PER_CLUSTER: usize = 250;

#[test]
fn fit_passes_exactly_the_nodes_that_the_scheduler_passes() {
    let (first, cases) = (test_setting("PLIMSOLL_TEST_SEED", 0), test_setting("PLIMSOLL_TEST_CASES", 500));
    let seeds: Vec<u64> = (first..first + cases.div_ceil(CANDIDATES_PER_WORLD)).collect();
    let (mut seen, mut disagreements) = (Seen::default(), Vec::new());
    for batch in seeds.chunks(WORLDS_PER_CLUSTER) {
        let jury = Jury::new();
        let shared = set_up(&jury.api);
        let worlds = in_parallel(batch, |seed| create(&jury.api, World::new(*seed, Jury::SCHEDULER)));
        let verdicts = jury.verdicts();
        for objects in worlds {
            let cluster = cache(shared.iter().chain(&objects));
            for pod in objects.iter().filter(|it| it["spec"]["schedulerName"] == Jury::SCHEDULER) {
                let (name, ours) = (text(&pod["metadata"]["name"]), obstacles(&cluster, pod));
                let (theirs, words) = &verdicts[name];
                if ours.iter().filter(|(_, it)| it.is_empty()).map(|(node, _)| node).ne(theirs) {
                    disagreements.push(format!(
                        "{name}: the scheduler passes {theirs:?} ({words}), and fit finds {ours:?}"
                    ));
                }
                seen.note(pod, &objects, &ours);
            }
        }
    }
    println!("{cases} cases: {seen:#?}");
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
    // A generator that drifted into the trivial would prove nothing. A replay is too short to tell.
    if cases >= 500 {
        for (obstacle, _) in FILTERS {
            assert!(seen.failing.contains_key(obstacle) && seen.passing.contains_key(obstacle), "{obstacle}");
        }
    }
}

/// Each obstacle, with text that shows that a pod or its world gave the filter something to judge.
const FILTERS: [(&str, &str); 22] = [
    ("Cordoned", "\"unschedulable\":true"),
    ("Taint", "\"key\":\"k\""),
    ("NodeSelector", "\"nodeSelector\":{\"disk\""),
    ("NodeAffinity", "nodeAffinity"),
    ("HostPort", "hostPort"),
    ("Insufficient", "\"requests\":{\"cpu\""),
    ("PodAffinity", "podAffinity"),
    ("PodAntiAffinity", "podAntiAffinity"),
    ("OthersAntiAffinity", "podAntiAffinity"),
    ("TopologySpread", "DoNotSchedule"),
    ("NoTopologyLabel", "DoNotSchedule"),
    ("ClaimMissing", "claimName"),
    ("ClaimUnbound", "claimName"),
    ("ClaimInUse", "ReadWriteOncePod"),
    ("ClaimTiedToNode", "selected-node"),
    ("VolumeAffinity", "\"required\":"),
    ("VolumeZone", "/zone\":"),
    ("NoVolume", "no-provisioner"),
    ("StorageClassTopology", "allowedTopologies"),
    ("StorageCapacity", "\"provisioner\":\"local.example.com"),
    ("AttachLimit", "\"count\":"),
    ("DiskInUse", "pdName"),
];

#[derive(Debug, Default)]
struct Seen {
    nodes_passed: u64,
    nodes_failed: u64,
    /// By obstacle, the nodes on which it was the only kind, and so decided the verdict.
    failing: BTreeMap<&'static str, u64>,
    passing: BTreeMap<&'static str, u64>,
}

impl Seen {
    fn note(&mut self, pod: &Value, world: &[Value], obstacles: &BTreeMap<String, BTreeSet<&'static str>>) {
        let named = |kind: &str, name: &Value| {
            world.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == *name)
        };
        let volumes = items(&pod["spec"]["volumes"]).iter();
        let claims: Vec<_> = volumes
            .filter_map(|it| named("PersistentVolumeClaim", &it["persistentVolumeClaim"]["claimName"]))
            .collect();
        let sources = claims.iter().filter_map(|claim| match &claim["spec"]["volumeName"] {
            Value::Null => named("StorageClass", &claim["spec"]["storageClassName"]),
            name => named("PersistentVolume", name),
        });
        let own = json!([pod["spec"], claims, sources.collect::<Vec<_>>()]).to_string();
        for (node, found) in obstacles {
            if let Some(only) = found.first().filter(|_| found.len() == 1) {
                *self.failing.entry(only).or_default() += 1;
            }
            *if found.is_empty() { &mut self.nodes_passed } else { &mut self.nodes_failed } += 1;
            let neighbours: Vec<_> = world.iter().filter(|it| it["spec"]["nodeName"] == **node).collect();
            for (obstacle, sign) in FILTERS.iter().filter(|_| found.is_empty()) {
                let evidence = match *obstacle {
                    "Cordoned" | "Taint" => json!(named("Node", &json!(node))).to_string(),
                    "OthersAntiAffinity" => json!(neighbours).to_string(),
                    "AttachLimit" if !claims.is_empty() => json!(named("CSINode", &json!(node))).to_string(),
                    _ => own.clone(),
                };
                if evidence.contains(sign) {
                    *self.passing.entry(obstacle).or_default() += 1;
                }
            }
        }
    }
}

/// By node. The three ways of asking must agree.
fn obstacles(cluster: &Cluster, pod: &Value) -> BTreeMap<String, BTreeSet<&'static str>> {
    let pod = cluster.pods().find(|it| *it.key.name == pod["metadata"]["name"]).unwrap();
    let (mut layout, incoming) = (Layout::whole(cluster), IncomingPod::new(cluster, pod.clone()));
    let node_filter = layout.node_filter(&incoming);
    let mut first = None;
    let by_node = cluster.nodes().enumerate().map(|(at, node)| {
        let obstacles = node_filter.obstacles(at);
        first = first.or(obstacles.is_empty().then_some(at));
        if cluster.pods_on(&node.name).count() + cluster.attachments().count() == 0 {
            let others = cluster.nodes().filter(|other| *other != node).cloned();
            let mut without = Layout::of_nodes(cluster, others, |_| true);
            let (incoming, host) = (
                IncomingPod::new(cluster, pod.clone()),
                Host::new(node.clone(), cluster.drivers_of(&node.name).cloned()),
            );
            assert_eq!(
                without.node_filter(&incoming).fits_new(&host),
                obstacles.is_empty(),
                "{} as new on {}",
                pod.key,
                node.name
            );
        }
        (node.name.to_string(), obstacles.iter().map(|obstacle| obstacle.label()).collect())
    });
    let by_node = by_node.collect();
    assert_eq!(node_filter.first_fit(&mut Search::default()), first, "{}", pod.key);
    by_node
}

pub fn cache<'a>(objects: impl Iterator<Item = &'a Value>) -> Cluster {
    let mut cluster = Cluster::default();
    for object in objects {
        let kind = Kind::named(text(&object["apiVersion"]), text(&object["kind"])).unwrap();
        cluster.apply(kind, kind.decode(&object.to_string()).unwrap());
    }
    cluster
}

/// Returns the objects that every world needs.
fn set_up(api: &Api) -> Vec<Value> {
    let runtime =
        json!({"metadata": {"name": "heavy"}, "handler": "heavy", "overhead": {"podFixed": {"cpu": "250m"}}});
    api.post("/apis/node.k8s.io/v1/runtimeclasses", &runtime).unwrap();
    let namespaces = NAMESPACES.map(|(name, team)| {
        api.add_namespace(name);
        api.patch(&format!("/api/v1/namespaces/{name}"), json!({"metadata": {"labels": {"team": team}}}))
    });
    let drivers = DRIVERS.map(|(name, tracks)| {
        api.post(
            "/apis/storage.k8s.io/v1/csidrivers",
            &json!({"metadata": {"name": name}, "spec": {"storageCapacity": tracks}}),
        )
        .unwrap()
    });
    namespaces.into_iter().chain(drivers).collect()
}

/// Returns each object as the API server holds it.
fn create(api: &Api, world: World) -> Vec<Value> {
    let mut stored = Vec::<Value>::new();
    for Step { mut object, status, is_deleted } in world.steps {
        if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0") {
            owner["uid"] = stored.iter().rfind(|it| it["kind"] == "Pod").unwrap()["metadata"]["uid"].clone();
        }
        let object = Object(object);
        let mut latest = api
            .post(&object.collection(), &object.0)
            .unwrap_or_else(|refusal| panic!("{}: {refusal:?}", object.0));
        if let Some(status) = status {
            latest = api.patch(&format!("{}/status", object.path()), json!({"status": status}));
        }
        if is_deleted {
            api.delete(&object.path());
            latest = api.get(&object.path());
        }
        stored.push(latest);
    }
    stored
}
