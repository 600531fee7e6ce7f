//! What `plan` says in money.

use super::*;

/// No provider is enabled. Each of four nodes at 0.2 runs one pod of each app.
fn forecast(apps: &[(&str, Value)], more: &[Value]) -> Value {
    let mut objects = more.to_vec();
    for (app, _) in apps {
        let spec = json!({"replicas": 4, "selector": {"matchLabels": {"app": app}}, "template": {"metadata": {"labels": {"app": app}}, "spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "900m"}}}]}}});
        objects.push(json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": app, "uid": app}, "spec": spec}));
    }
    for node in ["a", "b", "c", "d"] {
        let (size, ready) = (
            json!({"cpu": "4", "memory": "16Gi", "pods": "110"}),
            json!([{"type": "Ready", "status": "True"}]),
        );
        let metadata =
            json!({"name": node, "uid": node, "annotations": {"plimsoll.dev/hourly-price": "0.2"}});
        objects.push(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": size, "allocatable": size, "conditions": ready}}));
        for (app, volumes) in apps {
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": app, "controller": true});
            objects.push(json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"name": format!("{app}-{node}"), "labels": {"app": app}, "ownerReferences": [owner]},
                "spec": {"nodeName": node, "volumes": volumes, "containers": [{"name": "app", "resources": {"requests": {"cpu": "900m"}}}]},
                "status": {"phase": "Running", "conditions": ready},
            }));
        }
    }
    let outcome = with_file(
        &["plan", "-o", "json", "-f"],
        &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    );
    assert_eq!((outcome.code, &*outcome.stderr), (0, ""));
    serde_json::from_str::<Value>(&outcome.stdout).unwrap()["forecast"].take()
}

#[test]
fn before_anything_is_installed_the_forecast_counts_the_nodes_that_would_go() {
    let forecast = forecast(&[("web", json!([]))], &[]);
    assert_eq!(
        forecast["now"],
        json!({"nodes": 4, "hourlyCost": 0.8, "monthlyCost": 584.0, "estimated": false})
    );
    assert_eq!(
        forecast["after"],
        json!({"nodes": 1, "hourlyCost": 0.2, "monthlyCost": 146.0, "estimated": false})
    );
    assert_eq!(forecast["obstacles"], json!([]));
}

#[test]
fn a_pause_of_the_whole_cluster_is_one_obstacle() {
    let metadata = json!({"namespace": "plimsoll", "name": "plimsoll-config"});
    let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"config.yaml": "updater: {paused: true}"}});
    let alone = forecast(&[("web", json!([])), ("api", json!([]))], std::slice::from_ref(&settings));
    let [obstacle] = &alone["obstacles"].as_array().unwrap()[..] else { panic!("{alone}") };
    assert_eq!(json!([obstacle["subject"], obstacle["shared"]]), json!(["Cluster", false]));
    assert!(obstacle["message"].as_str().unwrap().ends_with("updater.paused is true; set it to false"));
    let shared = forecast(&[("web", json!([{"name": "tmp", "emptyDir": {}}]))], &[settings]);
    assert!(shared["obstacles"][0]["shared"] == true && shared["obstacles"][1]["shared"] == true, "{shared}");
}

#[test]
fn each_obstacle_has_its_monthly_cost_and_what_to_change() {
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "strict"},
        "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}},
        "status": {"disruptionsAllowed": 0, "currentHealthy": 4, "desiredHealthy": 4, "expectedPods": 4},
    });
    let cases = [
        (
            forecast(&[("web", json!([]))], &[budget]),
            "PodDisruptionBudget/default/strict",
            "let the budget allow one disruption",
        ),
        (
            forecast(&[("web", json!([{"name": "tmp", "emptyDir": {}}]))], &[]),
            "ReplicaSet/default/web",
            "safe-to-evict-local-volumes",
        ),
    ];
    for (forecast, subject, advice) in cases {
        let obstacle = &forecast["obstacles"][0];
        assert_eq!(
            json!([forecast["after"]["nodes"], obstacle["subject"], obstacle["monthlyCost"]]),
            json!([4, subject, 438.0])
        );
        assert!(obstacle["message"].as_str().unwrap().contains(advice), "{obstacle}");
    }
}

/// One pod that has `resources`, under a VPA whose target is 100m and 1Gi.
fn plan_of_one_pod(resources: Value, annotations: Value, conditions: Value) -> Value {
    let (size, target) =
        (json!({"cpu": "4", "memory": "16Gi", "pods": "110"}), json!({"cpu": "100m", "memory": "1Gi"}));
    let ready = json!([{"type": "Ready", "status": "True"}]);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
    let containers = json!([{"name": "app", "resources": resources}]);
    let objects = json!([
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a", "annotations": {"plimsoll.dev/hourly-price": "0.2"}},
            "status": {"capacity": size, "allocatable": size, "conditions": ready}},
        {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "web", "uid": "web"},
            "spec": {"template": {"spec": {"containers": containers}}}},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web-0", "annotations": annotations, "ownerReferences": [owner]},
            "spec": {"nodeName": "a", "containers": containers}, "status": {"phase": "Running", "conditions": ready}},
        {"apiVersion": "autoscaling.k8s.io/v1", "kind": "VerticalPodAutoscaler", "metadata": {"name": "web"},
            "spec": {"targetRef": {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web"}, "updatePolicy": {"updateMode": "InPlace"}},
            "status": {"conditions": conditions, "recommendation": {"containerRecommendations": [{"containerName": "app", "target": target}]}}},
    ]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    serde_json::from_str(&with_file(&["plan", "-o", "json", "-f"], &list.to_string()).stdout).unwrap()
}

#[test]
fn what_a_guaranteed_pod_keeps_above_its_target_is_priced_and_the_message_says_what_is_missing() {
    let size = json!({"cpu": "2", "memory": "8Gi"});
    let no_signals = json!([{"type": "SignalsUnavailable", "status": "True"}]);
    for (conditions, missing) in [(json!([]), "8d of history"), (no_signals, "signals cannot be read")] {
        let plan = plan_of_one_pod(json!({"requests": size, "limits": size}), json!({}), conditions);
        let obstacle = &plan["forecast"]["obstacles"][0];
        let (message, cost) =
            (obstacle["message"].as_str().unwrap(), obstacle["monthlyCost"].as_f64().unwrap());
        assert!(message.contains("cpu 1.9 and memory 7Gi") && message.contains(missing), "{message}");
        // The node costs 146 a month, and the excess is 47.5% of its CPU and 43.75% of its memory.
        assert!(obstacle["reason"] == "Guaranteed" && (64.0..70.0).contains(&cost), "{obstacle}");
    }
}

#[test]
fn low_confidence_proposes_no_growth_for_a_pod_that_has_already_shrunk() {
    let written = json!({"plimsoll.dev/original-resources": r#"{"app": {"requests": {"cpu": "1"}}}"#});
    let conditions = json!([{"type": "LowConfidence", "status": "True"}]);
    let plan = plan_of_one_pod(json!({"requests": {"cpu": "100m", "memory": "1Gi"}}), written, conditions);
    assert_eq!(plan["totals"]["cpuMillicores"]["proposed"], 100, "{plan}");
    assert!(
        plan["workloads"][0]["notes"]
            .to_string()
            .contains("a new pod gets app cpu request 1 instead of 100m")
    );
}

#[test]
fn the_plan_names_a_pause_a_restore_and_the_generated_vpas_that_it_leaves_out() {
    let plan = |settings: &str| {
        let objects = format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{namespace: plimsoll, name: plimsoll-config}}, data: {{config.yaml: '{settings}'}}}}
---
{{apiVersion: v1, kind: Namespace, metadata: {{name: default}}}}
---
apiVersion: autoscaling.k8s.io/v1
kind: VerticalPodAutoscaler
metadata: {{name: plimsoll-deployment-web, annotations: {{plimsoll.dev/generated-from: a rule}}}}
spec: {{targetRef: {{apiVersion: apps/v1, kind: Deployment, name: web}}}}"
        );
        with_file(&["plan", "-f"], &objects)
    };
    for (settings, line) in [
        ("updater: {paused: true}", "updater.paused is on, so running pods are left alone."),
        ("sizing: {restore: true}", "sizing.restore is on"),
        ("{updater: {paused: true}, sizing: {restore: true}}", "sizing.restore reaches only new pods"),
    ] {
        let Outcome { stdout, stderr, .. } = plan(settings);
        assert!(stdout.contains(line) && stderr.contains("leaves out 1 generated VPA"), "{stdout}{stderr}");
    }
}
