//! `config import` on dumps as people have them.

use super::*;

fn deployment(name: &str, image: &str, command: &[&str]) -> Value {
    let pod = json!({"containers": [{"name": "main", "image": image, "command": command}]});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": "ops", "name": name}, "spec": {"template": {"spec": pod}}})
}

fn stopped(mut deployment: Value) -> Value {
    deployment["spec"]["replicas"] = 0.into();
    deployment
}

/// The settings and the messages.
fn import(objects: &[Value]) -> (Value, String) {
    let outcome = with_file(&["config", "import"], &json!({"kind": "List", "items": objects}).to_string());
    (serde_yaml::from_str(&outcome.stdout).unwrap(), outcome.stderr)
}

#[test]
fn a_component_is_found_under_any_name_or_its_object_is_named() {
    for (name, image, program) in [
        ("x", "example.com/platform/acme-cluster-autoscaler:v1.33.0", "run"),
        ("x", "example.com:5000/mirror@sha256:00", "./cluster-autoscaler"),
        ("prod-cluster-autoscaler", "mirror", "run"),
    ] {
        let (settings, notes) = import(&[deployment(name, image, &[program, "--max-nodes-total=40"])]);
        assert_eq!(settings["nodes"]["maxNodesTotal"], 40, "{image}: {notes}");
    }
    let updater = deployment("vpa-1", "mirror", &["/updater", "--min-replicas=3"]);
    let others = ["cluster-autoscaler-operator", "dns-autoscaler"]
        .map(|name| deployment(name, name, &["--min-replicas=9"]));
    let (settings, notes) = import(&[&others[..], &[updater]].concat());
    assert_eq!(settings, json!({"updater": {"minReplicas": 3}}));
    assert!(
        notes.contains("ops/dns-autoscaler is passed over") && notes.contains("found no recommender"),
        "{notes}"
    );
}

#[test]
fn two_installs_are_not_merged() {
    let autoscaler = |name, flag| deployment(name, "cluster-autoscaler", &[flag]);
    let (a, b) = (autoscaler("a", "--max-nodes-total=1"), autoscaler("b", "--max-nodes-total=2"));
    let (settings, error) = import(&[a.clone(), b.clone()]);
    assert!(
        settings.is_null() && error.contains("Deployment ops/a and Deployment ops/b each run"),
        "{error}"
    );
    assert_eq!(import(&[stopped(a), b]).0["nodes"]["maxNodesTotal"], 2);

    let vpa =
        |role: &str, scope| deployment(role, &format!("vpa-{role}"), &["--vpa-object-namespace", scope]);
    assert!(import(&[autoscaler("a", "--kubeconfig=/k"), vpa("updater", "x")]).1.contains("another cluster"));
    assert_eq!(
        import(&[vpa("recommender", "x"), vpa("updater", "y")]).0["namespaces"]["include"],
        json!(["y"])
    );
}

#[test]
fn what_was_off_stays_off() {
    let [recommender, updater, admission, autoscaler] =
        ["vpa-recommender", "vpa-updater", "vpa-admission-controller", "cluster-autoscaler"]
            .map(|it| deployment(it, it, &[]));
    for (objects, expected) in [
        (vec![recommender.clone(), updater.clone(), admission.clone()], json!({})),
        (vec![recommender.clone(), stopped(updater.clone())], json!({"updater": {"paused": true}})),
        (vec![recommender.clone()], json!({"updater": {"paused": true}, "sizing": {"restore": true}})),
        (vec![recommender, admission.clone()], json!({"updater": {"paused": true}})),
        (vec![updater, stopped(admission)], json!({"sizing": {"restore": true}})),
        (vec![stopped(autoscaler)], json!({"nodes": {"scaleDown": {"enabled": false}}})),
    ] {
        assert_eq!(import(&objects).0, expected);
    }
}

#[test]
fn helm_values_are_refused_with_the_way_to_render_them() {
    for values in [
        "updater:\n  extraArgs:\n    min-replicas: 3\n",
        "updater:\n  enabled: false\n  args:\n  - --min-replicas=3\n",
    ] {
        let outcome = with_file(&["config", "import"], values);
        assert!(outcome.code == 2 && outcome.stderr.contains("`helm template CHART"), "{}", outcome.stderr);
    }
}

#[test]
fn an_updater_with_a_quoted_zero_for_its_replicas_does_not_run() {
    let mut updater = deployment("vpa-updater", "mirror", &["/updater"]);
    updater["spec"]["replicas"] = "0".into();
    assert_eq!(import(&[updater]).0["updater"]["paused"], true);
}
