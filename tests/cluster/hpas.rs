//! A service under the real HPA controller.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use serde_json::json;

use crate::testbed::{
    Testbed,
    objects::{deployment, object, thousandths, vpa, yaml},
    wait_for, wait_until,
};

#[test]
fn a_quiet_service_requests_less_and_then_keeps_up_with_a_peak() {
    let bed = Testbed::new();
    bed.add_node("node-2", "64", "256Gi");
    bed.configure("recommender: {interval: 1s, minHistory: 3s}\nupdater: {interval: 1s, canaryPeriod: 2s}");
    bed.start_controllers(
        "horizontalpodautoscaling --horizontal-pod-autoscaler-sync-period=1s \
         --horizontal-pod-autoscaler-cpu-initialization-period=0s",
    );
    // The millicores of all pods, and how many pods share them.
    let [demand, replicas] = [600, 4].map(|count| Arc::new(AtomicU64::new(count)));
    let (total, sharing) = (demand.clone(), replicas.clone());
    bed.metrics.use_source(move |pod, now| {
        let cpu = format!("{}m", total.load(Ordering::Relaxed) / sharing.load(Ordering::Relaxed));
        let [namespace, name, labels] = ["namespace", "name", "labels"].map(|key| &pod["metadata"][key]);
        Some(json!({
            "metadata": {"namespace": namespace, "name": name, "labels": labels}, "timestamp": now, "window": "1s",
            "containers": [{"name": "app", "usage": {"cpu": cpu, "memory": "100Mi"}}],
        }))
    });
    let web = deployment("web", 4, "1", "250Mi");
    let follow = replicas.clone();
    bed.api.follow(&web.collection(), move |web, _| {
        follow.store(web["spec"]["replicas"].as_u64().unwrap(), Ordering::Relaxed)
    });
    bed.create(&web);
    let spec = "{scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, minReplicas: 4, maxReplicas: 20, \
                metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}]}";
    let hpa = object("autoscaling/v2", "HorizontalPodAutoscaler", "web").with("spec", yaml(spec));
    let written = bed.create(&hpa)["spec"].take();
    bed.create(&vpa("web", "InPlace"));
    let _daemon = bed.start_daemon();
    let requests = || -> Vec<u64> {
        let pods = bed.pods("web");
        pods.iter()
            .map(|pod| thousandths(&pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]) as u64)
            .collect()
    };
    wait_until("smaller pods", vec![500; 4], requests);
    assert!(bed.wait_for_condition("web", "SizedForHpa", "True").contains("total demand"));
    wait_for("an export to leave out a request that could be halved again", || {
        let stderr = String::from_utf8_lossy(&bed.try_plimsoll(&["export"]).stderr).into_owned();
        stderr.contains("no checkpoint has a day of its demand").then_some(()).ok_or(stderr)
    });

    // The second peak is too much for 20 replicas of the smaller size.
    for (peak, most_replicas) in [(5000, 19), (12_000, 20)] {
        demand.store(peak, Ordering::Relaxed);
        wait_for("the service to keep up", || {
            let requests = requests();
            let utilization = 100 * peak / requests.iter().sum::<u64>();
            (utilization <= 77 && requests.len() <= most_replicas).then_some(()).ok_or(requests)
        });
    }
    assert_eq!(bed.api.get(&hpa.path())["spec"], written);
}
