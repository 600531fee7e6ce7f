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
