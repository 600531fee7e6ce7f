//! How long it takes until every workload has a recommendation, after all namespaces are labelled at once.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use parking_lot::Mutex;
use serde_json::json;

use crate::{
    meter::{Page, cpu_seconds},
    testbed::{Testbed, objects::deployment, text},
    until,
};

const PER_NAMESPACE: usize = 100;

pub fn measure(workloads: usize) {
    let bed = Testbed::empty();
    bed.install();
    let namespaces: Vec<_> = (0..workloads / PER_NAMESPACE).map(|at| format!("team-{at}")).collect();
    let running = || bed.kubelets.map_running(|_| Some(())).len();
    for (done, namespace) in namespaces.iter().enumerate() {
        bed.add_namespace(namespace);
        bed.add_node(namespace, "64", "256Gi");
        for at in 0..PER_NAMESPACE {
            let workload = deployment(&format!("service-{at}"), 1, "500m", "1Gi").using("100m", "300Mi");
            bed.create(&workload.with("metadata.namespace", namespace));
        }
        until(|| running() + 500 >= done * PER_NAMESPACE);
    }
    let workloads = namespaces.len() * PER_NAMESPACE;
    until(|| running() == workloads);

    let recommended = Arc::<Mutex<BTreeSet<_>>>::default();
    let seen = recommended.clone();
    bed.api.follow("/apis/autoscaling.k8s.io/v1/verticalpodautoscalers", move |vpa, _| {
        let has_one = vpa["status"]["recommendation"].is_object();
        seen.lock().extend(has_one.then(|| text(&vpa["metadata"]["uid"]).to_owned()));
    });
    let daemon = bed.start_daemon();
    until(|| daemon.metric("vpa_recommender_execution_latency_seconds_count") > 0.0);

    let (before, cpu, began) = (Page::of(&daemon), cpu_seconds(&daemon), Instant::now());
    for namespace in &namespaces {
        let labels = json!({"metadata": {"labels": {"plimsoll.dev/mode": "InPlaceOrRecreate"}}});
        bed.api.patch(&format!("/api/v1/namespaces/{namespace}"), labels);
    }
    until(|| recommended.lock().len() == workloads);
    let (took, after) = (began.elapsed(), Page::of(&daemon));
    let count = |series| after.sum(series) - before.sum(series);
    println!(
        "{workloads} workloads are recommended after {took:.0?}, with {:.1} s of CPU",
        cpu_seconds(&daemon) - cpu
    );
    println!(
        "API requests: {} ({} generated VPAs, {} statuses, {} checkpoints)",
        count("plimsoll_api_requests_total"),
        count("plimsoll_generated_vpa_writes_total"),
        count("plimsoll_status_writes_total"),
        count("plimsoll_checkpoint_writes_total")
    );
}
