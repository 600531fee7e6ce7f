//! What the nodes of a generated cluster cost, against the least that room for its pods could cost.

use std::{
    collections::BTreeSet,
    ops::Range,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    testbed::{
        PodState, Testbed,
        objects::{deployment, machine_deployment, thousandths, vpa},
        text,
    },
    until,
    workload::checkpoint,
};

/// The search was tuned on lower seeds.
pub const FIRST_UNTUNED_SEED: u64 = 201;
const APPS: usize = 36;
/// GiB for each core, and the price of a core for an hour.
const FAMILIES: [(u32, f64); 3] = [(2, 0.0425), (4, 0.048), (8, 0.063)];
/// The DaemonSet's millicores and mebibytes. Every node's room is a multiple of them.
const AGENT: [u32; 2] = [250, 512];
/// With the timers below, a cluster that has not changed for this long has nothing left to wait for.
const QUIET: Duration = Duration::from_secs(30);

fn settings(consolidate: bool, dry_run: bool) -> String {
    let scale_down = json!({
        "enabled": true, "consolidate": consolidate, "unneededTime": "3s", "delayAfterAdd": "3s", "delayAfterTaint": "1s",
        "maxEvictionTime": "10s", "delayAfterFailure": "3s",
    });
    let settings = json!({
        "dryRun": dry_run,
        "recommender": {"interval": "2s"},
        "updater": {"interval": "1s", "minPodAge": "0s", "canaryPeriod": "1s", "surge": {"minReadyTime": "1s"}},
        "nodes": {"interval": "1s", "clusterApi": {"enabled": true}, "scaleDown": scale_down},
    });
    settings.to_string()
}

struct Group {
    name: String,
    /// Millicores and mebibytes.
    size: [u32; 2],
    price: f64,
}

fn groups() -> impl Iterator<Item = Group> {
    [4, 8, 16].into_iter().flat_map(|cores| {
        FAMILIES.map(|(gibibytes, price)| Group {
            name: format!("c{cores}-m{}", cores * gibibytes),
            size: [cores * 1000, cores * gibibytes * 1024],
            price: price * f64::from(cores),
        })
    })
}

struct App {
    name: String,
    replicas: u32,
    /// Millicores and mebibytes.
    usage: [u64; 2],
    excess: f64,
}

fn apps(seed: u64) -> Vec<App> {
    let mut random = fastrand::Rng::with_seed(seed);
    let app = |at| {
        let cpu = random.u64(100..=1500);
        let memory = cpu * random.u64(1024..=10_240) / 1000;
        let (replicas, excess) = (random.u32(1..=10), 1.5 + 2.5 * random.f64());
        App { name: format!("app-{at}"), replicas, usage: [cpu, memory], excess }
    };
    (0..APPS).map(app).collect()
}

/// The first three are multiples of the bound.
struct Outcome {
    first: f64,
    settled: f64,
    /// The forecast over the bill that was reached.
    forecast: f64,
    restarts: f64,
}

pub fn measure(seeds: Range<u64>) {
    println!("                      with consolidation          without");
    println!("seed  first bought    bill restarts forecast      bill restarts forecast");
    for seed in seeds {
        let beds = Testbed::pair();
        let [with, without] = thread::scope(|scope| {
            let runs = [(&beds.0, true), (&beds.1, false)];
            runs.map(|(bed, consolidate)| scope.spawn(move || run(bed, &apps(seed), consolidate)))
                .map(|run| run.join().unwrap())
        });
        let columns = |it: &Outcome| {
            format!("{:8.3} {:8.2} {:+7.1}%", it.settled, it.restarts, 100.0 * (it.forecast - 1.0))
        };
        println!(
            "{seed:4}  {:.3} {:.3} {}  {}",
            with.first,
            without.first,
            columns(&with),
            columns(&without)
        );
    }
}

fn run(bed: &Testbed, apps: &[App], consolidate: bool) -> Outcome {
    create_cluster(bed, apps);
    let pods = apps.iter().map(|app| app.replicas as usize).sum();
    until(|| app_pods(bed).iter().filter(|pod| PodState::of(pod) == PodState::Unschedulable).count() == pods);
    bed.configure("nodes: {interval: 1s, clusterApi: {enabled: true}}");
    let daemon = bed.start_daemon();
    wait_until_settled(bed, pods, QUIET / 6);
    let first = bill(bed) / bound(bed);

    bed.configure(&settings(consolidate, true));
    daemon.wait_for_log("dry_run=true");
    for App { name, replicas, usage: [cpu, memory], .. } in apps {
        bed.create(&checkpoint(name, "app", *cpu..cpu + 1, *memory, *replicas as usize, 8, Timestamp::now()));
        bed.create(&vpa(name, "InPlaceOrRecreate"));
    }
    apps.iter().for_each(|app| until(|| bed.target(&app.name).is_object()));
    let plan: Value = serde_json::from_str(&bed.plimsoll(&["plan", "-o", "json"])).unwrap();
    let forecast = plan["forecast"]["after"]["hourlyCost"].as_f64().unwrap();

    bed.configure(&settings(consolidate, false));
    wait_until_settled(bed, pods, QUIET);
    let started = apps.iter().flat_map(|app| bed.kubelets.history(&app.name));
    let started: BTreeSet<_> = started.map(|it| text(&it.pod["metadata"]["uid"]).to_owned()).collect();

    let restarts = (started.len() - pods) as f64 / pods as f64;
    Outcome { first, settled: bill(bed) / bound(bed), forecast: forecast / bill(bed), restarts }
}

fn create_cluster(bed: &Testbed, apps: &[App]) {
    let quantities = |[cpu, memory]: [u64; 2]| (format!("{cpu}m"), format!("{memory}Mi"));
    bed.install();
    bed.install_cluster_api(Duration::from_secs(2));
    for Group { name, size, price } in groups() {
        let (cpu, memory) = quantities(size.map(u64::from));
        let group = machine_deployment(&name, 100, &cpu, &memory);
        bed.create(&group.annotated("plimsoll.dev/hourly-price", &format!("{price:.4}")));
    }
    let (cpu, memory) = quantities(AGENT.map(u64::from));
    bed.create(&deployment("agent", 1, &cpu, &memory).with("kind", "DaemonSet").with("spec.replicas", ()));
    for App { name, replicas, usage, excess } in apps {
        let (written, used) = (quantities(usage.map(|it| (it as f64 * excess) as u64)), quantities(*usage));
        bed.create(&deployment(name, *replicas, &written.0, &written.1).using(&used.0, &used.1));
    }
}

fn app_pods(bed: &Testbed) -> Vec<Value> {
    let mut pods = bed.kubelets.pods();
    pods.retain(|pod| text(&pod["metadata"]["labels"]["app"]).starts_with("app-"));
    pods
}

/// Waits until all pods are Ready, no node is tainted for removal, and no pod or node has changed for `quiet`.
fn wait_until_settled(bed: &Testbed, replicas: usize, quiet: Duration) {
    let (mut last, mut since) = (Vec::new(), Instant::now());
    until(|| {
        sleep(Duration::from_secs(1));
        let (pods, nodes) = (app_pods(bed), bed.api.list("/api/v1/nodes"));
        let specs: Vec<_> = pods.iter().chain(&nodes).map(|object| object["spec"].clone()).collect();
        if specs != last {
            (last, since) = (specs, Instant::now());
        }
        let is_ready = |pod| PodState::of(pod) == PodState::Ready;
        let is_untainted = |node: &Value| node["spec"]["taints"].is_null();
        since.elapsed() > quiet
            && nodes.iter().all(is_untainted)
            && pods.len() == replicas
            && pods.iter().all(is_ready)
    });
}

fn bill(bed: &Testbed) -> f64 {
    let price = |node: &Value| {
        let (name, _) = text(&node["metadata"]["name"]).rsplit_once('-').unwrap();
        groups().find(|group| group.name == name).unwrap().price
    };
    bed.api.list("/api/v1/nodes").iter().map(price).sum()
}

/// The price of the cheapest set of nodes whose summed room holds the pods' summed requests. It is exact, and shares no
/// code with the daemon's.
fn bound(bed: &Testbed) -> f64 {
    let pods = app_pods(bed);
    let steps = |name: &str, step: f64| {
        let request = |pod: &Value| thousandths(&pod["spec"]["containers"][0]["resources"]["requests"][name]);
        (pods.iter().map(request).sum::<f64>() / step).ceil() as usize
    };
    let (cpu, memory) =
        (steps("cpu", AGENT[0].into()), steps("memory", f64::from(AGENT[1]) * 1024.0 * 1024.0 * 1000.0));
    let room = |group: Group| ([0, 1].map(|at| (group.size[at] / AGENT[at] - 1) as usize), group.price);
    let (offers, mut cheapest): (Vec<_>, _) =
        (groups().map(room).collect(), vec![vec![0.0; memory + 1]; cpu + 1]);
    for (cpu, memory) in (0..=cpu).flat_map(|cpu| (0..=memory).map(move |memory| (cpu, memory))).skip(1) {
        let with = |(room, price): &([usize; 2], f64)| {
            price + cheapest[cpu.saturating_sub(room[0])][memory.saturating_sub(room[1])]
        };
        cheapest[cpu][memory] = offers.iter().map(with).fold(f64::INFINITY, f64::min);
    }
    cheapest[cpu][memory]
}
