//! The chapter in which one label right-sizes a namespace.

use serde_json::{Value, json};

use super::Narrator;
use crate::testbed::{
    PodState, Testbed,
    objects::{deployment, object, thousandths, yaml},
    text, wait_for, wait_until,
};

const SETTINGS: &str = "\
recommender: {interval: 1s, minHistory: 3s}
updater: {interval: 1s, minPodAge: 0s, canaryPeriod: 2s, surge: {minReadyTime: 2s}}
nodes: {interval: 2s, clusterApi: {enabled: true}}
";
const APPS: [(&str, usize); 3] = [("catalog", 3), ("frontend", 4), ("admin", 1)];

pub fn label_a_namespace(bed: &Testbed, narrator: &Narrator) {
    println!("\nA whole namespace, with one label");
    bed.configure(SETTINGS);
    bed.add_namespace("shop");
    bed.add_node("node-2", "16", "64Gi");
    bed.start_controllers("horizontalpodautoscaling --horizontal-pod-autoscaler-sync-period=1s");
    let restarts = yaml("[{resourceName: cpu, restartPolicy: RestartContainer}]");
    let hpa = "{scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: frontend}, minReplicas: 4, maxReplicas: 20, \
               metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}]}";
    let objects = [
        deployment("catalog", 3, "1", "250Mi").using("200m", "100Mi"),
        deployment("frontend", 4, "1", "250Mi").using("150m", "100Mi"),
        deployment("admin", 1, "1", "250Mi")
            .using("50m", "100Mi")
            .with("spec.template.spec.containers.0.resizePolicy", restarts),
        object("autoscaling/v2", "HorizontalPodAutoscaler", "frontend").with("spec", yaml(hpa)),
    ];
    let objects = objects.map(|object| match object.0["kind"] == "Deployment" {
        true => object.with("spec.template.spec.nodeSelector", json!({"kubernetes.io/hostname": "node-2"})),
        false => object,
    });
    let objects = objects.map(|object| object.with("metadata.namespace", "shop"));
    let written = objects.each_ref().map(|object| bed.create(object)["spec"].take());
    APPS.into_iter().for_each(|(app, replicas)| _ = wait_for_requests(bed, app, replicas, 1000));
    narrator.say("The namespace shop has 8 pods of 1 core: catalog (3), frontend (4, under an HPA), and admin (1, which cannot be resized without a restart).");

    bed.api.patch(
        "/api/v1/namespaces/shop",
        json!({"metadata": {"labels": {"plimsoll.dev/mode": "InPlaceOrRecreate"}}}),
    );
    wait_until("the generated VPAs", 3, || {
        bed.api.list("/apis/autoscaling.k8s.io/v1/namespaces/shop/verticalpodautoscalers").len()
    });
    narrator.say("Labelled it plimsoll.dev/mode=InPlaceOrRecreate. plimsoll has generated 3 VPAs.");
    let [catalog, frontend, admin] = APPS.map(|(app, replicas)| wait_for_requests(bed, app, replicas, 500));
    assert!(
        !bed.kubelets.was_ever("catalog", PodState::Terminating)
            && !bed.kubelets.was_ever("frontend", PodState::Terminating)
    );
    narrator.say(format!(
        "catalog requests {catalog}m in all. Its pods were resized in place, one of them first."
    ));
    narrator.say(format!(
        "frontend requests {frontend}m, sized from its total demand. The HPA still has it at 4 replicas."
    ));
    assert_eq!(bed.kubelets.fewest_ready("admin", 1), Some(1));
    narrator.say(format!("admin requests {admin}m. Its new pod was Ready before the old one stopped."));
    assert_eq!(objects.map(|object| bed.api.get(&object.path())["spec"].take()), written);
    narrator.say(format!(
        "The namespace requests {}m instead of 8000m. No Deployment and no HPA was written.",
        catalog + frontend + admin
    ));
}

/// Waits until the app has this many pods, all Ready and with at most this CPU request. Returns their sum.
fn wait_for_requests(bed: &Testbed, app: &str, replicas: usize, most: u64) -> u64 {
    wait_for(&format!("{app} to have {replicas} pods of at most {most}m"), || {
        let pods =
            bed.kubelets.pods().into_iter().filter(|pod| text(&pod["metadata"]["labels"]["app"]) == app);
        let cpu =
            |pod: &Value| thousandths(&pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]) as u64;
        let seen: Vec<_> = pods.map(|pod| (PodState::of(&pod), cpu(&pod))).collect();
        let is_done = seen.len() == replicas
            && seen.iter().all(|(state, cpu)| *state == PodState::Ready && *cpu <= most);
        if is_done { Ok(seen.iter().map(|(_, cpu)| cpu).sum()) } else { Err(seen) }
    })
}
