//! What an admission costs when all workloads share one namespace and one ResourceQuota.

use std::{sync::atomic::Ordering, thread};

use serde_json::json;

use crate::{
    Source, empty_cluster,
    meter::{Caller, cpu_seconds, latencies},
    start,
    synthetic::Synthetic,
    testbed::objects::object,
    workload::{APPS_PER_NAMESPACE, App, REPLICAS},
};

const REVIEWS: u32 = 10_000;
const BURST_CONNECTIONS: usize = 200;

pub fn measure(workloads: usize) {
    APPS_PER_NAMESPACE.store(workloads, Ordering::Relaxed);
    let (app, pods) = (App(7), workloads * REPLICAS);
    let bed = &empty_cluster(pods);
    let hard = json!({"cpu": 24 * workloads, "memory": format!("{}Gi", 48 * workloads)});
    let quota = object("v1", "ResourceQuota", "all").with("metadata.namespace", app.namespace());
    bed.create(&quota.with("spec.hard", hard));
    let source = Synthetic::new(bed, pods);
    let daemon = &start(bed, &source, pods);
    // The pod is too small, so that it asks the quota for room.
    let pod = app.new_pod(&source.replica_set(app), "", 0.5);
    let dial = || Caller::new(bed.dial_webhook(daemon), &pod);

    // `review` fails on a pod that was not sized.
    let callers: Vec<_> = (0..BURST_CONNECTIONS).map(|_| dial()).collect();
    let burst = thread::scope(|scope| {
        let call = |mut caller: Caller<_>| scope.spawn(move || [caller.review(), caller.review()]);
        let threads: Vec<_> = callers.into_iter().map(call).collect();
        threads.into_iter().flat_map(|it| it.join().unwrap()).collect()
    });
    println!("{workloads} workloads under a quota: a burst is all sized; {}", latencies(burst));

    let (mut caller, cpu) = (dial(), cpu_seconds(daemon));
    for _ in 0..REVIEWS {
        source.replace_a_pod(app);
        caller.review();
    }
    let each = 1000.0 * (cpu_seconds(daemon) - cpu) / f64::from(REVIEWS);
    println!(
        "{workloads} workloads under a quota: {each:.3} ms of CPU to see a pod replaced and size another"
    );
}
