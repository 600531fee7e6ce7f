//! What the whole daemon costs: `cargo bench --bench daemon -- [MODE] [PODS]`.
//!
//! `docs/performance.md` has the method and the figures.

mod bill;
mod kubelets;
mod label;
mod meter;
mod quota;
mod real;
mod synthetic;
#[allow(dead_code, unused_imports, reason = "the cluster tests use the rest")]
#[path = "../../tests/testbed/mod.rs"]
mod testbed;
mod workload;

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    path::PathBuf,
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::json;

use self::{
    meter::{Caller, Page, cpu_seconds, latencies, mebibytes},
    real::Real,
    synthetic::Synthetic,
    testbed::{Daemon, Testbed, objects},
    workload::{App, PODS_PER_NODE, POOLS, REPLICAS},
};

/// Where the daemon's cluster comes from.
trait Source: Sync {
    fn kubeconfig(&self) -> PathBuf;
    /// How many VPAs have a recommendation.
    fn recommended(&self) -> usize;
    fn replica_set(&self, app: App) -> String;
    fn expire_watches(&self);
    /// Adds a pod that needs a node, and returns when it was marked unschedulable.
    fn strand_a_pod(&self, at: usize) -> Instant;
}

const MODES: [&str; 8] =
    ["real", "new-history", "quota", "label", "synthetic", "soak", "scale-down", "webhook"];
const SETTINGS: &str = "nodes: {clusterApi: {enabled: true}}";
const ACTORS: [&str; 3] = ["recommender", "updater", "scaler"];
const REVIEWS: u32 = 40_000;
const STEADY_MINUTES: u32 = 3;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let mode = arguments.first().map_or("real", String::as_str);
    if mode == "bill" {
        let number = |at: usize, default| arguments.get(at).map_or(Ok(default), |it| it.parse());
        let (Ok(first), Ok(count)) = (number(1, bill::FIRST_UNTUNED_SEED), number(2, 10)) else {
            return usage();
        };
        bill::measure(first..first + count);
        return ExitCode::SUCCESS;
    }
    let pods = arguments.get(1).map_or(
        Ok(match mode {
            "synthetic" | "soak" | "scale-down" => 150_000,
            "label" => 5000,
            _ => 12_000,
        }),
        |it| it.parse(),
    );
    let (Ok(pods @ 600..), true) = (pods, MODES.contains(&mode)) else {
        return usage();
    };
    if mode == "quota" {
        [15, 1500].into_iter().for_each(quota::measure);
        return ExitCode::SUCCESS;
    }
    if mode == "label" {
        label::measure(pods);
        return ExitCode::SUCCESS;
    }
    let bed = empty_cluster(pods);
    match mode {
        "real" => measure(&bed, &Real::new(&bed, pods).with_a_day_of_history(pods), pods),
        "new-history" => measure(&bed, &Real::new(&bed, pods), pods),
        "synthetic" => measure(&bed, &Synthetic::new(&bed, pods), pods),
        "soak" => soak(&bed, &Synthetic::new(&bed, pods), pods),
        "scale-down" => review_every_node(&bed, &Synthetic::new(&bed, pods), pods),
        _ => {
            let source = Synthetic::new(&bed, pods);
            drop(call_flat_out(&bed, &source, &start(&bed, &source, pods)));
        }
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: cargo bench --bench daemon -- [{}] [PODS, at least 600]", MODES.join("|"));
    eprintln!("       cargo bench --bench daemon -- bill [FIRST_SEED] [SEEDS]");
    ExitCode::from(2)
}

/// With the namespaces and node groups for so many pods.
fn empty_cluster(pods: usize) -> Testbed {
    let bed = Testbed::empty();
    bed.install();
    bed.configure(SETTINGS);
    for kind in ["MachineDeployment", "MachineSet", "MachinePool", "Machine"] {
        bed.define("cluster.x-k8s.io/v1beta1", kind, kind != "Machine");
    }
    let namespaces: BTreeSet<_> = (0..pods / REPLICAS).map(|at| App(at).namespace()).collect();
    namespaces.iter().for_each(|name| bed.add_namespace(name));
    (0..POOLS).for_each(|at| drop(bed.create(&workload::pool(at, pods / PODS_PER_NODE))));
    bed
}

fn start(bed: &Testbed, source: &impl Source, pods: usize) -> Daemon {
    bed.yield_the_processor();
    let (kubeconfig, began) = (source.kubeconfig(), Instant::now());
    let daemon = bed.launch(&kubeconfig, &[]);
    eprintln!("the daemon is process {}, and logs to {}", daemon.child.id(), daemon.log.display());
    until(|| source.recommended() == pods / REPLICAS);
    println!("start until every VPA has a recommendation: {:.1?}", began.elapsed());
    bed.connect(&daemon);
    daemon
}

fn measure(bed: &Testbed, source: &impl Source, pods: usize) {
    let daemon = &start(bed, source, pods);
    // The second pass settles what the first has left.
    sleep(Duration::from_secs(75));

    let (before, cpu, mut most) = (Page::of(daemon), cpu_seconds(daemon), 0.0_f64);
    for second in 1..60 * STEADY_MINUTES + 1 {
        sleep(Duration::from_secs(1));
        most = most.max(mebibytes(daemon, "VmRSS"));
        (second % 30 == 15).then(|| Page::of(daemon));
    }
    let (cpu, after) = (cpu_seconds(daemon) - cpu, Page::of(daemon));
    let rate = |series| (after.sum(series) - before.sum(series)) / f64::from(STEADY_MINUTES);
    println!("steady memory: at most {most:.0} MiB");
    println!("steady CPU: {:.2} s a minute", cpu / f64::from(STEADY_MINUTES));
    println!(
        "steady API requests: {:.0} a minute ({:.0} checkpoints, {:.0} statuses, {:.0} evictions)",
        rate("plimsoll_api_requests_total"),
        rate("plimsoll_checkpoint_writes_total"),
        rate("plimsoll_status_writes_total"),
        rate("plimsoll_evictions_total")
    );
    println!(
        "kubelets read: {:.0} a minute, of {:.0} asked",
        rate("plimsoll_signal_reads_total{result=\"Read\"}"),
        rate("plimsoll_signal_reads_total")
    );
    println!("computing in a pass: {}", after.decisions(&before, &ACTORS));

    let mut caller = call_flat_out(bed, source, daemon);
    let mut while_calling = |work: &(dyn Fn() + Sync)| {
        thread::scope(|scope| {
            let (work, mut times) = (scope.spawn(work), Vec::new());
            while !work.is_finished() {
                times.push(caller.review());
                sleep(Duration::from_millis(2));
            }
            latencies(times)
        })
    };
    bed.configure(&format!("{SETTINGS}\nrecommender: {{interval: 1s}}\nupdater: {{interval: 1s}}"));
    println!(
        "webhook with a pass of each actor every second: {}",
        while_calling(&|| sleep(Duration::from_secs(20)))
    );
    bed.configure(SETTINGS);

    let lists = || Page::of(daemon).sum("plimsoll_lists_total{kind=\"Pod\"}");
    let earlier = lists();
    source.expire_watches();
    let relist = || {
        until(|| {
            sleep(Duration::from_secs(2));
            lists() > earlier
        })
    };
    println!("webhook during a relist: {}", while_calling(&relist));
    until(|| daemon.leads());
    daemon.wait_for_passes("scaler", 1);
    println!("peak memory, that relist included: {:.0} MiB", mebibytes(daemon, "VmHWM"));

    let page = format!("/explain?subject=deployment/{}/{}", App(7).namespace(), App(7).name());
    let times = ["/", "/?sort=risk", &page].map(|path| {
        let began = Instant::now();
        assert_eq!(daemon.get(daemon.dashboard_port, path).unwrap().0, 200);
        began.elapsed()
    });
    println!("dashboard: first page, sorted by risk, one workload: {times:.0?}");

    let delays = (0..5).map(|at| {
        sleep(Duration::from_secs(3));
        time_to_order(bed, source, at)
    });
    println!("unschedulable until resized: {:.2?}", delays.collect::<Vec<_>>());
}

fn time_to_order(bed: &Testbed, source: &impl Source, pod: usize) -> Duration {
    let size = || bed.api.get(&workload::pool(0, 0).path())["spec"]["replicas"].take();
    let (earlier, marked) = (size(), source.strand_a_pod(pod));
    until(|| size() != earlier);
    marked.elapsed()
}

/// Scale-down's hardest pass is one in which every node is a candidate.
fn review_every_node(bed: &Testbed, source: &Synthetic, pods: usize) {
    let pools: Vec<_> = (0..POOLS).map(|at| bed.api.get(&workload::pool(at, 0).path())).collect();
    for at in 0..pods / PODS_PER_NODE {
        let machine = workload::machine(at, &pools[at % POOLS]);
        bed.create(&machine);
        let status = json!({"status": {"nodeRef": {"name": workload::node_name(at)}}});
        bed.api.patch(&format!("{}/status", machine.path()), status);
    }
    let daemon = &start(bed, source, pods);
    bed.configure(
        "nodes: {clusterApi: {enabled: true}, scaleDown: {enabled: true, utilizationThreshold: 1}}",
    );
    until(|| Page::of(daemon).sum("plimsoll_scale_down_nodes{reason=\"Unneeded\"}") > 0.0);
    let (before, cpu) = (Page::of(daemon), cpu_seconds(daemon));
    sleep(Duration::from_mins(1));
    println!(
        "with every node a candidate for scale-down: {}; {:.1} s of CPU a minute; peak memory {:.0} MiB",
        Page::of(daemon).decisions(&before, &["scaler", "scale-down", "scale-down_step"]),
        cpu_seconds(daemon) - cpu,
        mebibytes(daemon, "VmHWM")
    );
    let page = daemon.scrape();
    let verdicts =
        page.lines().filter(|it| it.starts_with("plimsoll_scale_down_nodes") && !it.ends_with(" 0"));
    verdicts.for_each(|line| println!("  {line}"));

    // One pod follows another, so some are pending while each of these reviews runs.
    let reviews = || Page::of(daemon).sum("plimsoll_decision_duration_seconds_count{actor=\"scale-down\"}");
    let earlier = reviews();
    let pods = (0..).take_while(|_| reviews() < earlier + 2.0);
    let delays: Vec<_> = pods.map(|at| time_to_order(bed, source, at)).collect();
    let longest = delays.iter().max().unwrap();
    println!(
        "unschedulable until resized, through two reviews: at most {longest:.2?} for {} pods",
        delays.len()
    );

    // Under `dryRun` no node goes, and so short an `unneededTime` makes every review search.
    bed.configure("dryRun: true\nnodes: {clusterApi: {enabled: true}, scaleDown: {enabled: true, consolidate: true, unneededTime: 10s}}");
    daemon.wait_for_log("dry_run=true");
    let (before, cpu) = (Page::of(daemon), cpu_seconds(daemon));
    sleep(Duration::from_mins(1));
    println!(
        "with consolidation: {}; {:.1} s of CPU a minute; peak memory {:.0} MiB",
        Page::of(daemon).decisions(&before, &["scale-down", "scale-down_step"]),
        cpu_seconds(daemon) - cpu,
        mebibytes(daemon, "VmHWM")
    );
}

fn call_flat_out<S: Source>(
    bed: &Testbed,
    source: &S,
    daemon: &Daemon,
) -> Caller<impl Read + Write + use<S>> {
    let pod = App(7).new_pod(&source.replica_set(App(7)), "", workload::WRITTEN);
    let dial = || Caller::new(bed.dial_webhook(daemon), &pod);
    for connections in [1, 8] {
        let (callers, cpu): (Vec<_>, _) = ((0..connections).map(|_| dial()).collect(), cpu_seconds(daemon));
        let times: Vec<_> = thread::scope(|scope| {
            let call = |mut caller: Caller<_>| {
                (0..REVIEWS / connections).map(|_| caller.review()).collect::<Vec<_>>()
            };
            let threads: Vec<_> = callers.into_iter().map(|it| scope.spawn(move || call(it))).collect();
            threads.into_iter().flat_map(|it| it.join().unwrap()).collect()
        });
        let each = 1000.0 * (cpu_seconds(daemon) - cpu) / f64::from(REVIEWS);
        println!(
            "webhook, {} bytes on {connections}: {each:.3} ms of CPU each; {}",
            dial().size(),
            latencies(times)
        );
    }
    dial()
}

fn soak(bed: &Testbed, source: &Synthetic, pods: usize) {
    let daemon = &start(bed, source, pods);
    for round in 1..=20 {
        let (began, cpu) = (Instant::now(), cpu_seconds(daemon));
        source.roll_out(workload::RIGHT);
        println!(
            "round {round}: {:.0} MiB; {:.1?}, {:.1} s of CPU",
            mebibytes(daemon, "VmRSS"),
            began.elapsed(),
            cpu_seconds(daemon) - cpu
        );
    }
    println!("peak memory: {:.0} MiB", mebibytes(daemon, "VmHWM"));

    // The updater's hardest pass is the one after an install, when no pod has its size.
    bed.configure(&format!("{SETTINGS}\ndryRun: true"));
    daemon.wait_for_log("dry_run=true");
    source.roll_out(0.5);
    let before = Page::of(daemon);
    sleep(Duration::from_secs(125));
    println!(
        "computing in a pass, with every pod too small: {}",
        Page::of(daemon).decisions(&before, &ACTORS)
    );
    println!("peak memory: {:.0} MiB", mebibytes(daemon, "VmHWM"));
}

fn until(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_mins(15), "the daemon has not got there");
        sleep(Duration::from_millis(10));
    }
}
