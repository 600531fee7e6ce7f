//! The work that grows with the cluster, without I/O: `cargo bench --bench hot_paths -- [PODS]...`.

#[allow(dead_code, reason = "the cluster tests use the rest")]
#[path = "../tests/testbed/objects.rs"]
mod objects;
#[allow(dead_code, reason = "the daemon's benchmark uses the rest")]
#[path = "daemon/workload.rs"]
mod workload;

use std::{hint::black_box, time::Instant};

use jiff::{SignedDuration, Timestamp};
use plimsoll::internals::{
    Cluster, Histories, Inputs, Kind, Ledgers, Planner, Pod, PodScope, PodUsage, Settings, Sizer, Task,
};
use serde_json::{Value, json};

use self::{
    objects::{Object, object},
    workload::{App, PODS_PER_NODE, REPLICAS, RIGHT, UID, WRITTEN},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn main() {
    let sizes: Vec<usize> = std::env::args().filter_map(|it| it.parse().ok()).collect();
    for pods in if sizes.is_empty() { vec![15_000, 150_000] } else { sizes } {
        println!("{pods} pods");
        measure(pods);
    }
    [15, 1500].into_iter().for_each(measure_quota);
    count_status_writes();
}

/// Prints the median of five runs, each of which does `count` things.
fn time<T>(what: &str, count: u32, mut work: impl FnMut() -> T) {
    let mut times = [(); 5].map(|()| {
        let began = Instant::now();
        (0..count).for_each(|_| drop(black_box(work())));
        began.elapsed() / count
    });
    times.sort();
    println!("  {what:<64}{:>10.1?}", times[2]);
}

fn measure(pods: usize) {
    let (settings, now) = (&Settings::default(), Timestamp::now());
    let (apps, mut cluster) = ((0..pods / REPLICAS).map(App), build(pods, now));
    let (app, mut histories) = (App(7), Histories::default());

    let json = running(app, 0, pods, now).0.to_string();
    time("decode a pod", 1000, || Kind::Pod.decode(&json));
    time("decode a pod and store it", 1000, || cluster.apply(Kind::Pod, Kind::Pod.decode(&json).unwrap()));
    time("take a snapshot", 1000, || cluster.clone());

    let new = app.new_pod(&format!("{}-{}", app.name(), app.hash(0)), &app.hash(0), 0.5);
    let new: Pod = serde_json::from_str(&new.to_string()).unwrap();
    let size = |cluster: &Cluster| assert!(Sizer::new(cluster, settings).size(&new).is_ok());
    time("size a pod", 1000, || size(&cluster));

    let samples =
        apps.clone().flat_map(|app| (0..REPLICAS).map(move |it| app.usage(&name(app, it), "{}", now)));
    let mut samples: Vec<PodUsage> = samples.map(|json| serde_json::from_str(&json).unwrap()).collect();
    time("recommender: take in a sample of every pod", 1, || {
        samples.iter_mut().for_each(|sample| sample.time += SignedDuration::from_secs(60));
        histories.observe(&cluster, settings, &samples, now);
        cluster.vpas().for_each(|vpa| histories.expire(&cluster, settings, vpa, now));
    });
    time("recommender: derive every status", 1, || {
        let sizer = Sizer::new(&cluster, settings);
        for vpa in cluster.vpas() {
            black_box(sizer.with_status(vpa, histories.status(&cluster, settings, vpa, None, now), now));
        }
    });

    for (mode, share) in
        [("Recreate", RIGHT), ("InPlaceOrRecreate", RIGHT), ("Recreate", 2.0), ("InPlaceOrRecreate", 2.0)]
    {
        let cluster = with(&cluster, Kind::Vpa, apps.clone().map(|app| recommended(app, mode, share)));
        let inputs = Inputs { cluster: &cluster, settings, facts: &Default::default(), now };
        let plan = || Planner::new(&cluster).step(inputs, Task::UpdatePods(PodScope::AllPods)).pods;
        let actions = plan().iter().filter(|verdict| verdict.decision.is_ok()).count();
        let state = if share == RIGHT { "all right" } else { "all too small" };
        time(&format!("updater: {mode}, {state}, {actions} actions"), 1, plan);
    }
}

/// Each admission follows a change to a pod, as in a burst, under a quota that holds back every workload.
fn measure_quota(workloads: usize) {
    let (settings, now, app) = (&Settings::default(), Timestamp::now(), App(7));
    let (apps, here) =
        ((0..workloads).map(App), |object: Object| object.with("metadata.namespace", app.namespace()));
    let cluster = with(
        &Cluster::new("plimsoll".into()),
        Kind::Deployment,
        apps.clone().map(|it| here(it.deployment(0, RIGHT))),
    );
    let cluster = with(
        &cluster,
        Kind::ReplicaSet,
        apps.clone().map(|it| here(it.replica_set(0, RIGHT, REPLICAS, &json!(UID)))),
    );
    let cluster =
        with(&cluster, Kind::Vpa, apps.clone().map(|it| here(recommended(it, "Recreate", 2.0 * WRITTEN))));
    let pods = apps.flat_map(|it| (0..REPLICAS).map(move |at| here(running(it, at, 30_000, now))));
    let limit = json!({"hard": {"cpu": 24 * workloads}, "used": {"cpu": "1"}});
    let quota = here(object("v1", "ResourceQuota", "all")).with("spec", &limit).with("status", &limit);
    let mut cluster = with(&with(&cluster, Kind::Pod, pods), Kind::ResourceQuota, [quota]);

    let new = app.new_pod(&format!("{}-{}", app.name(), app.hash(0)), &app.hash(0), RIGHT);
    let new: Pod = serde_json::from_str(&new.to_string()).unwrap();
    let (sibling, mut ledgers) = (here(running(app, 0, 30_000, now)).0.to_string(), Ledgers::default());
    time(&format!("store a pod and size another, {workloads} workloads under a quota"), 1000, || {
        let record = Kind::Pod.decode(&sibling).unwrap();
        cluster.remove(Kind::Pod, &record.key());
        cluster.apply(Kind::Pod, record);
        let sizer = Sizer::new(&cluster, settings).with_ledgers(std::mem::take(&mut ledgers));
        assert!(sizer.size(&new).unwrap().caps.iter().any(|cap| cap.source.label() == "ResourceQuota"));
        ledgers = sizer.into_ledgers();
    });
}

/// The daemon's benchmark sees only the first minutes of a new history. This runs on a virtual clock.
fn count_status_writes() {
    let (settings, mut now, pods) = (&Settings::default(), Timestamp::now(), 12_000);
    let (apps, mut histories) = ((0..pods / REPLICAS).map(App), Histories::default());
    let mut cluster = with(&build(pods, now), Kind::Vpa, apps.clone().map(App::vpa));
    for hour in 1..=4 {
        let mut writes = 0;
        for _ in 0..60 {
            now += SignedDuration::from_mins(1);
            let samples = apps
                .clone()
                .flat_map(|app| (0..REPLICAS).map(move |it| app.usage(&name(app, it), "{}", now)));
            let samples: Vec<PodUsage> = samples.map(|json| serde_json::from_str(&json).unwrap()).collect();
            let before = cluster.clone();
            histories.observe(&before, settings, &samples, now);
            let sizer = Sizer::new(&before, settings);
            for (app, vpa) in apps.clone().zip(before.vpas()) {
                let latest = histories.status(&before, settings, vpa, None, now);
                let next = sizer.with_status(
                    vpa,
                    histories.worth_publishing(&before, settings, vpa, latest, now),
                    now,
                );
                if next.status.supersedes(&vpa.status) {
                    cluster = with(&cluster, Kind::Vpa, [app.vpa().with("status", next.status)]);
                    writes += 1;
                }
            }
        }
        println!("status writes for {pods} pods in hour {hour} of a new history: {} a minute", writes / 60);
    }
}

fn build(pods: usize, now: Timestamp) -> Cluster {
    let apps = || (0..pods / REPLICAS).map(App);
    let namespace = |app: App| Object(json!({"metadata": {"name": app.namespace()}}));
    let cluster = with(&Cluster::new("plimsoll".into()), Kind::Namespace, apps().map(namespace));
    let cluster =
        with(&cluster, Kind::Node, (0..pods / PODS_PER_NODE).map(|at| workload::node(at, &json!({}))));
    let cluster = with(&cluster, Kind::Deployment, apps().map(|app| app.deployment(0, RIGHT)));
    let cluster =
        with(&cluster, Kind::ReplicaSet, apps().map(|app| app.replica_set(0, RIGHT, REPLICAS, &json!(UID))));
    let cluster = with(&cluster, Kind::Vpa, apps().map(|app| recommended(app, "Recreate", RIGHT)));
    with(&cluster, Kind::Pod, apps().flat_map(|app| (0..REPLICAS).map(move |it| running(app, it, pods, now))))
}

fn with(cluster: &Cluster, kind: Kind, objects: impl IntoIterator<Item = Object>) -> Cluster {
    let mut cluster = cluster.clone();
    objects.into_iter().for_each(|it| cluster.apply(kind, kind.decode(&it.0.to_string()).unwrap()));
    cluster
}

fn name(app: App, replica: usize) -> String {
    format!("{}-{}-{replica:05}", app.name(), app.hash(0))
}

fn running(app: App, replica: usize, pods: usize, now: Timestamp) -> Object {
    app.running_pod(0, RIGHT, now)
        .with("metadata.name", name(app, replica))
        .with("spec.nodeName", workload::node_name((app.0 * REPLICAS + replica) % (pods / PODS_PER_NODE)))
}

fn recommended(app: App, mode: &str, share: f64) -> Object {
    let [lower, target, upper] = [0.9, 1.02, 2.0].map(|it| app.resources(it * share)["requests"].take());
    let entry = |name| json!({"containerName": name, "lowerBound": lower, "target": target, "uncappedTarget": target, "upperBound": upper});
    app.vpa()
        .with("spec.updatePolicy.updateMode", mode)
        .with("status.recommendation.containerRecommendations", ["app", "proxy"].map(entry))
}
