//! What a VPA can target, and what its status says about that.

use serde_json::{Value, json};

use crate::testbed::{
    Testbed,
    objects::{Object, deployment, object, vpa},
    wait_for, wait_until,
};

/// No full pass but the first, so that only news moves a status.
const SLOW: &str = "recommender: {interval: 1h}";

fn aimed_at(target: &Object, name: &str) -> Object {
    let reference = json!({"apiVersion": target.0["apiVersion"], "kind": target.0["kind"], "name": name});
    vpa(name, "Initial").with("spec.targetRef", reference)
}

fn template(name: &str) -> Value {
    deployment(name, 1, "100m", "50Mi").using("500m", "1Gi").0["spec"]["template"].take()
}

fn owned(child: Object, owner: &Value) -> Object {
    let [name, uid] = ["name", "uid"].map(|field| &owner["metadata"][field]);
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true});
    child.with("metadata.ownerReferences", [reference])
}

#[test]
fn every_kind_of_target_is_recommended_for_and_sized_without_waiting_for_an_interval() {
    let bed = Testbed::new();
    bed.configure(SLOW);
    bed.define("example.com/v1", "Fleet", true);
    bed.define("example.com/v1", "Squad", false);
    let daemon = bed.start_daemon();
    wait_until("the first pass", 1.0, || daemon.metric("vpa_recommender_execution_latency_seconds_count"));

    let workload = |version, kind: &str| {
        let name = kind.to_lowercase();
        let selector = json!({"app": name});
        let selector = if version == "v1" { selector } else { json!({"matchLabels": selector}) };
        object(version, kind, &name).with("spec.selector", selector).with("spec.template", template(&name))
    };
    let job = |name| {
        let job = object("batch/v1", "Job", name).with("spec.template", template(name));
        job.with("spec.template.spec.restartPolicy", "Never")
    };
    let mut targets =
        ["StatefulSet", "DaemonSet", "ReplicaSet"].map(|kind| workload("apps/v1", kind)).to_vec();
    targets.extend([workload("v1", "ReplicationController"), job("job")]);
    targets.iter().for_each(|target| drop(bed.create(target)));

    let cron = object("batch/v1", "CronJob", "cron").with("spec.schedule", "0 0 29 2 *");
    let cron = cron.with("spec.jobTemplate.spec", &job("cron").0["spec"]);
    bed.create(&owned(job("cron"), &bed.create(&cron)));
    // The Deployment is targeted although a custom resource stands above it.
    let managed =
        owned(workload("apps/v1", "Deployment"), &bed.create(&object("example.com/v1", "Squad", "boss")));
    bed.create(&managed);
    // A Fleet reaches its pod through a Squad, which plimsoll may not read.
    let fleet = object("example.com/v1", "Fleet", "fleet").with("spec.replicas", 1);
    let squad = bed.create(&owned(object("example.com/v1", "Squad", "squad"), &bed.create(&fleet)));
    bed.api.patch(&format!("{}/status", fleet.path()), json!({"status": {"selector": "app in (fleet)"}}));
    let member = Object(template("fleet")).with("apiVersion", "v1").with("kind", "Pod");
    bed.create(&owned(member.with("metadata.name", "member").with("metadata.namespace", "default"), &squad));
    targets.extend([cron, managed, fleet]);

    let names: Vec<_> = targets.iter().map(|it| it.0["metadata"]["name"].as_str().unwrap()).collect();
    targets.iter().zip(&names).for_each(|(target, name)| drop(bed.create(&aimed_at(target, name))));
    for name in names {
        wait_until(name, json!({"cpu": "587m", "memory": "1238659775"}), || bed.target(name));
        let running = bed.wait_until_ready(name, 1).remove(0);
        let next = object("v1", "Pod", "next").with("spec", &template(name)["spec"]);
        let next = ["labels", "ownerReferences"]
            .into_iter()
            .fold(next, |next, field| next.with(&format!("metadata.{field}"), &running["metadata"][field]));
        wait_until(name, "587m", || {
            bed.dry_run(&next).unwrap()["spec"]["containers"][0]["resources"]["requests"]["cpu"].take()
        });
    }

    for (kind, name, cause) in [
        ("Fleet", "absent", "Fleet absent does not exist"),
        ("Squad", "idle", "has no /scale"),
        ("Flet", "misspelt", "serves no kind Flet"),
    ] {
        bed.create(&aimed_at(&object("example.com/v1", kind, name), name));
        let message = bed.wait_for_condition(name, "ConfigUnsupported", "True");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn no_pods_matched_follows_the_target_through_deletions_and_a_restart() {
    let bed = Testbed::new();
    bed.configure(SLOW);
    let (web, autoscaler) = (deployment("web", 1, "100m", "50Mi").using("500m", "1Gi"), vpa("web", "Off"));
    let wait_for_pods = |exist: bool| {
        wait_for("NoPodsMatched to follow", || {
            let status = bed.vpa("web")["status"].to_string();
            let is_written = status.contains("RecommendationProvided");
            if is_written && status.contains("NoPodsMatched") != exist { Ok(()) } else { Err(status) }
        });
    };
    bed.create(&web);
    let mut daemon = bed.start_daemon();
    for _ in 0..2 {
        bed.create(&autoscaler);
        wait_for_pods(true);
        bed.api.delete(&web.path());
        wait_for_pods(false);
        drop(daemon);
        daemon = bed.start_daemon();
        bed.create(&web);
        wait_for_pods(true);
        bed.api.delete(&autoscaler.path());
    }
}

#[test]
fn a_request_that_an_hpa_scales_on_falls_by_one_step_but_follows_usage_under_an_average_value() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1h, minHistory: 0s}");
    let hpa = |target: Value| {
        object("autoscaling/v2", "HorizontalPodAutoscaler", "replicas")
            .with("spec", json!({"maxReplicas": 5, "scaleTargetRef": vpa("web", "").0["spec"]["targetRef"]}))
            .with(
                "spec.metrics",
                [json!({"type": "Resource", "resource": {"name": "cpu", "target": target}})],
            )
    };
    bed.create(&hpa(json!({"type": "Utilization", "averageUtilization": 80})));
    bed.create(&deployment("web", 1, "1", "50Mi").using("5m", "60Mi"));
    bed.wait_until_ready("web", 1);
    bed.create(&vpa("web", "Initial"));
    let _daemon = bed.start_daemon();
    let wait_for_next_pod = |cpu: &str| {
        let next = object("v1", "Pod", "next")
            .with("spec", &deployment("web", 1, "1", "50Mi").0["spec"]["template"]["spec"]);
        let next = next.with(
            "metadata.ownerReferences",
            &bed.wait_until_ready("web", 1)[0]["metadata"]["ownerReferences"],
        );
        wait_until("the next pod", json!({"cpu": cpu, "memory": "250Mi"}), || {
            bed.dry_run(&next).unwrap()["spec"]["containers"][0]["resources"]["requests"].take()
        });
    };
    assert!(bed.wait_for_condition("web", "SizedForHpa", "True").contains("replicas scales on cpu"));
    wait_for_next_pod("700m");

    let by_value = hpa(json!({"type": "AverageValue", "averageValue": "500m"}));
    bed.api.patch(&by_value.path(), json!({"spec": by_value.0["spec"]}));
    wait_until("the condition", false, || bed.vpa("web")["status"].to_string().contains("Hpa"));
    wait_for_next_pod("25m");
}
