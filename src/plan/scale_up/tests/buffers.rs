//! Nodes for CapacityBuffers.

use serde_json::{Value, json};

use super::*;
use crate::cluster::spare_room_fixture::{buffer, pod_template};

const WEB: &str = "scalableRef: {apiGroup: apps, kind: Deployment, name: web}";
const WORKER: &str = "podTemplateRef: {name: worker}";

/// The node `a` is full with 5 pods of `web`, at 750m each. A worker takes 2 cores.
fn with_buffer(spec: &str) -> Rig {
    let mut rig = Rig::new([group("g", small())]);
    rig.join("a", small()).world.deployment("web", 5, "750m", "1Gi");
    rig.world
        .add(pod_template("worker", &pod("").requests("2", "1Gi")))
        .add(buffer("spare", &format!("{{{spec}}}")));
    rig
}

impl Rig {
    fn buffer_status(&mut self) -> Value {
        self.pass().spare_room.remove(0).write.map_or(Value::Null, |mut write| write.patch["status"].take())
    }
}

fn conditions(status: &Value) -> Vec<String> {
    let line = |it: &Value| ["type", "status", "reason"].map(|field| it[field].as_str().unwrap()).join(" ");
    status["conditions"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn the_count_is_the_greater_of_replicas_and_percentage_within_the_limits() {
    for (spec, count) in [
        (format!("{WORKER}, replicas: 3"), 3),
        (format!("{WORKER}, limits: {{cpu: 9}}"), 4),
        (format!("{WORKER}, replicas: 9, limits: {{requests.cpu: 5}}"), 2),
        (format!("{WORKER}, replicas: 9, limits: {{cpu: 100, memory: 2Gi}}"), 2),
        (format!("{WEB}, percentage: 21"), 2),
        (format!("{WEB}, percentage: 21, replicas: 1"), 2),
        (format!("{WEB}, percentage: 21, replicas: 4"), 4),
        (format!("{WEB}, percentage: 200, limits: {{cpu: 2300m}}"), 3),
        (format!("{WORKER}, replicas: 0"), 0),
    ] {
        assert_eq!(with_buffer(&spec).buffer_status()["replicas"], count, "{spec}");
    }
}

#[test]
fn room_is_ordered_once_and_again_after_real_pods_have_taken_it() {
    let mut rig = with_buffer(&format!("{WORKER}, replicas: 2"));
    assert_eq!(rig.growth(), ["g 1->2"]);
    assert_eq!(rig.join("b", small()).growth(), NOTHING);
    assert_eq!(rig.fill("b").growth(), ["g 2->3"]);
}

#[test]
fn pending_pods_get_the_last_nodes_before_a_buffer_does() {
    let mut rig = with_buffer(&format!("{WORKER}, replicas: 2"));
    rig.groups[0].max = 2;
    let plan = rig.pending(1, pod("").requests("2", "1Gi")).pass();
    assert_eq!(plan.answers[0].1.label(), "TriggersScaleUp");
    let message = plan.spare_room[0].outcome.to_string();
    assert!(
        message.starts_with("the nodes have room for 0 of 2 pods, and new nodes will have room for 1.")
            && message.contains("maximum size (2)"),
        "{message}"
    );
    assert_eq!(conditions(&rig.buffer_status())[1], "Provisioning False CapacityIsNotFound");
}

#[test]
fn placeholders_have_the_size_that_admission_would_give() {
    let spec = format!("{WEB}, replicas: 4");
    assert_eq!(with_buffer(&spec).growth(), ["g 1->2"]);
    let mut rig = with_buffer(&spec);
    rig.world.add(vpa("web").mode("Initial").recommends("app", "3", "1Gi"));
    assert_eq!(rig.growth(), ["g 1->5"]);

    let mut rig = with_buffer("podTemplateRef: {name: bare}, replicas: 2");
    let limits = object("v1", "LimitRange", "defaults")
        .with_yaml("spec.limits", "[{type: Container, defaultRequest: {cpu: 3}}]");
    rig.world.add(pod_template("bare", &pod(""))).add(limits);
    assert_eq!(rig.growth(), ["g 1->3"]);
}

#[test]
fn a_runtime_class_adds_its_overhead_and_its_nodes() {
    let mut rig = with_buffer("podTemplateRef: {name: kata}, replicas: 2");
    rig.groups.push(group("metal", small().labelled("runtime", "kata")));
    let class = object("node.k8s.io/v1", "RuntimeClass", "kata")
        .with("overhead.podFixed.cpu", "250m")
        .with("scheduling.nodeSelector.runtime", "kata");
    rig.world
        .add(class)
        .add(pod_template("kata", &pod("").requests("2", "1Gi").with("spec.runtimeClassName", "kata")));
    assert_eq!(rig.growth(), ["metal 0->2"]);
}

#[test]
fn another_controllers_condition_is_written_back_whole() {
    let other = json!({"type": "Audited", "status": "True", "reason": "Done", "message": "", "observedGeneration": 3});
    let mut rig = with_buffer("");
    rig.world.add(buffer("spare", &format!("{{{WORKER}, replicas: 1}}")).with("status.conditions", [&other]));
    assert_eq!(rig.buffer_status()["conditions"][2], other);
}

#[test]
fn no_room_is_kept_for_pods_that_a_quota_would_refuse() {
    let mut rig = with_buffer(&format!("{WORKER}, replicas: 8"));
    let hard = json!({"requests.cpu": "8"});
    rig.world.add(
        object("v1", "ResourceQuota", "team")
            .with("spec.hard", &hard)
            .with("status", json!({"hard": hard, "used": {"requests.cpu": "3750m"}})),
    );
    let status = rig.buffer_status();
    assert_eq!((&status["replicas"], rig.groups[0].target), (&json!(2), 2));
    assert_eq!(conditions(&status)[2], "LimitedByQuotas True ResourceQuotasAllocated");
}

#[test]
fn an_invalid_buffer_says_why_and_does_not_stop_the_others() {
    for (spec, reason) in [
        ("podTemplateRef: {name: typo}, replicas: 1", "FailedToGetPodTemplate"),
        ("scalableRef: {apiGroup: apps, kind: Deployment, name: typo}, replicas: 1", "TargetMissing"),
        (&format!("{WORKER}, {WEB}, replicas: 1"), "InvalidSpec"),
        (&format!("{WORKER}, percentage: 50"), "InvalidSpec"),
        (&format!("{WORKER}, limits: {{nvidia.com/gpu: 1}}"), "InvalidSpec"),
    ] {
        let mut rig = with_buffer(spec);
        rig.world.add(buffer("valid", &format!("{{{WORKER}, replicas: 1}}")));
        assert_eq!(
            conditions(&rig.buffer_status())[0],
            format!("ReadyForProvisioning False {reason}"),
            "{spec}"
        );
        assert_eq!(rig.groups[0].target, 2);
    }
}

#[test]
fn a_status_is_written_once_and_never_for_another_strategy() {
    let spec = format!("{WORKER}, replicas: 1");
    let mut rig = with_buffer(&spec);
    let status = rig.buffer_status();
    rig.world.add(buffer("spare", &format!("{{{spec}}}")).with("status", status)).advance("1m");
    assert_eq!(rig.buffer_status(), Value::Null);

    let mut rig = with_buffer(&format!("{spec}, provisioningStrategy: example.com/standby"));
    assert_eq!((rig.buffer_status(), rig.groups[0].target), (Value::Null, 1));
}
