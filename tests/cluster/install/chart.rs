//! The Helm chart, with real Helm.

use std::collections::BTreeMap;

use super::*;

fn helm(home: &std::path::Path, arguments: &str) -> Command {
    let mut helm = Command::new(programs::helm());
    helm.env_clear().env("HOME", home).args(arguments.split(' '));
    helm
}

fn render(values: &str) -> Result<BTreeMap<String, Value>, String> {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("values.yaml"), values).unwrap();
    let arguments =
        "template any manifests/chart --include-crds --kube-version=1.30.0 --namespace=autoscaling -f";
    run(helm(home.path(), arguments).arg(home.path().join("values.yaml"))).map(|text| by_name(&text))
}

fn by_name(manifests: &str) -> BTreeMap<String, Value> {
    let objects = serde_yaml::Deserializer::from_str(manifests).map(|it| Value::deserialize(it).unwrap());
    let name = |object: &Value| format!("{}/{}", text(&object["kind"]), text(&object["metadata"]["name"]));
    objects.filter(|object| !object.is_null()).map(|object| (name(&object), object)).collect()
}

#[test]
fn the_chart_and_the_plain_manifests_give_the_same_objects() {
    let folder = tempfile::tempdir().unwrap();
    let components =
        ["service-monitor", "alerts", "grafana", "network-policy"].map(|it| format!("base/components/{it}"));
    let kustomization = json!({"namespace": "autoscaling", "resources": ["base"], "components": components});
    let overlay = overlay(folder.path(), &kustomization.to_string());
    let mut plain = by_name(
        &run(Command::new(programs::locate().join("kubectl")).args(["kustomize", &overlay])).unwrap(),
    );
    let switches = ["serviceMonitor", "alerts", "grafanaDashboard", "networkPolicy"];
    let mut chart = render(&switches.map(|it| format!("{it}: {{enabled: true}}\n")).concat()).unwrap();

    // Helm deletes no CRD and no namespace, and it owns the settings.
    for only_plain in [
        "Namespace/autoscaling",
        "ValidatingAdmissionPolicy/plimsoll-keep-history",
        "ValidatingAdmissionPolicyBinding/plimsoll-keep-history",
        "ConfigMap/plimsoll-config",
    ] {
        plain.remove(only_plain).unwrap();
    }
    assert_eq!(chart.remove("ConfigMap/plimsoll-config").unwrap()["data"], json!({"config.yaml": "{}\n"}));
    assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(plain.keys()));
    for (name, mut object) in plain {
        // kustomize does not know that these have no namespace. The API server ignores the one that it adds.
        if name.starts_with("ValidatingAdmissionPolicy") {
            object["metadata"].as_object_mut().unwrap().remove("namespace");
        }
        assert_eq!(chart[&name], object, "{name} differs; copy the change to manifests/chart");
    }
    let about = yaml(&fs::read_to_string(format!("{ROOT}/manifests/chart/Chart.yaml")).unwrap());
    assert_eq!([&about["version"], &about["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}

#[test]
fn the_schema_has_every_setting_and_no_other() {
    fn schema_of(default: &Value) -> Value {
        match default {
            Value::Object(keys) if keys.is_empty() => json!({"type": "object"}),
            Value::Object(keys) => {
                let properties: Value = keys.iter().map(|(key, it)| (key.clone(), schema_of(it))).collect();
                json!({"type": "object", "additionalProperties": false, "properties": properties})
            }
            Value::Array(_) => json!({"type": "array"}),
            Value::Bool(_) => json!({"type": "boolean"}),
            _ => json!({"type": ["string", "number"]}),
        }
    }
    let read = |path: &str| yaml(&fs::read_to_string(format!("{ROOT}/{path}")).unwrap());
    let mut expected = schema_of(&read("config/default.yaml"));
    expected["properties"]["rules"]["items"] = json!({"properties": {"mode": {"type": "string"}}});
    assert_eq!(read("manifests/chart/values.schema.json")["properties"]["settings"], expected);
}

#[test]
fn a_mistake_in_the_values_is_refused_by_name() {
    for (values, named) in [
        ("settings: {updater: {minReplica: 1}}", "minReplica"),
        ("settings: {dryRun: }", "dryRun"),
        ("settings: {rules: [{mode: Off}]}", "mode"),
        ("dryRun: true", "dryRun"),
        ("image: {tag: 1.10}", "tag"),
        ("hostNetwork: true", "set webhookPort"),
    ] {
        let refusal = render(values).unwrap_err();
        assert!(refusal.contains(named), "{values}: {refusal}");
    }
}

#[test]
fn each_value_reaches_its_field() {
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = json!({
        "image": {"repository": "example.com/p", "digest": digest}, "imagePullSecrets": [{"name": "pull"}], "replicas": 3,
        "tolerations": [{"operator": "Exists"}], "podLabels": {"team": "a"}, "podAnnotations": {"prometheus.io/scrape": "false"},
        "env": [{"name": "A", "value": "b: c"}], "serviceAccount": {"annotations": {"role": "x"}},
        "credentialsSecret": "mine", "hostNetwork": true, "webhookPort": 9443, "httpPort": 9080,
        "alerts": {"enabled": true, "labels": {"release": "prometheus"}}, "settings": {"nodes": {"maxMemoryTotal": 2_000_000_000}},
    });
    let objects = render(&values.to_string()).unwrap();
    let (deployment, pod) = ("Deployment/plimsoll", "/spec/template/spec");
    for (object, field, expected) in [
        (deployment, "/spec/replicas".into(), json!(3)),
        (
            deployment,
            "/spec/template/metadata/labels".into(),
            json!({"team": "a", "app.kubernetes.io/name": "plimsoll"}),
        ),
        (deployment, "/spec/template/metadata/annotations/prometheus.io~1scrape".into(), json!("false")),
        (deployment, format!("{pod}/containers/0/image"), json!(format!("example.com/p@{digest}"))),
        (deployment, format!("{pod}/containers/0/env/2/value"), json!(":9443")),
        (deployment, format!("{pod}/containers/0/env/3/value"), json!(":9080")),
        (deployment, format!("{pod}/containers/0/ports/1/containerPort"), json!(9080)),
        (deployment, format!("{pod}/containers/0/env/4"), values["env"][0].clone()),
        (deployment, format!("{pod}/containers/0/ports/0/containerPort"), json!(9443)),
        (deployment, format!("{pod}/imagePullSecrets"), values["imagePullSecrets"].clone()),
        (deployment, format!("{pod}/tolerations"), values["tolerations"].clone()),
        (deployment, format!("{pod}/hostNetwork"), json!(true)),
        (deployment, format!("{pod}/volumes/0/secret/secretName"), json!("mine")),
        ("ServiceAccount/plimsoll", "/metadata/annotations/role".into(), json!("x")),
        ("PrometheusRule/plimsoll", "/metadata/labels/release".into(), json!("prometheus")),
        (
            "ConfigMap/plimsoll-config",
            "/data/config.yaml".into(),
            json!("nodes:\n  maxMemoryTotal: 2000000000\n"),
        ),
    ] {
        assert_eq!(objects[object].pointer(&field), Some(&expected), "{field}");
    }
}

#[test]
fn helm_installs_upgrades_rolls_back_and_uninstalls_and_the_history_stays() {
    let bed = Testbed::empty();
    bed.add_node("node-1", "8", "32Gi");
    bed.add_namespace("autoscaling");
    bed.kubectl(&["label", "namespace", "autoscaling", "pod-security.kubernetes.io/enforce=restricted"]);
    let helm = |arguments: &str| {
        run(helm(bed.scratch(), arguments).arg("--namespace=autoscaling").env("KUBECONFIG", bed.kubeconfig()))
            .unwrap()
    };
    let fast = "--set=settings.recommender.interval=1s,settings.updater.interval=1s";
    helm(&format!("install first manifests/chart --wait --timeout=2m {fast} --set=settings.dryRun=true"));
    let mut daemon = bed.start_daemon_in("autoscaling");
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "InPlace"));
    bed.wait_for_condition("web", "RecommendationProvided", "True");
    assert_eq!(daemon.metric("plimsoll_dry_run"), 1.0);

    helm(&format!("upgrade first manifests/chart --wait --timeout=2m {fast} --set=image.tag=next"));
    bed.wait_for_event("InPlaceResizedByVPA", "100m -> 587m");
    bed.wait_for_admission(&daemon);
    helm("rollback first --wait --timeout=2m");
    wait_until("dryRun", 1.0, || daemon.metric("plimsoll_dry_run"));
    for switch in ["updater.paused", "sizing.restore"] {
        let notes =
            helm(&format!("upgrade first manifests/chart --dry-run=client --set=settings.{switch}=true"));
        assert!(notes.contains(&format!("{switch} is on")) && !notes.contains("now acts"), "{notes}");
    }
    let manifests = bed.scratch().join("rendered.yaml");
    fs::write(&manifests, helm("get manifest first")).unwrap();
    for file in [manifests.to_str().unwrap(), &format!("{ROOT}/manifests/chart/values.yaml")] {
        assert!(bed.plimsoll(&["config", "check", file]).ends_with(": valid\n"));
    }

    daemon.signal("TERM");
    assert!(daemon.wait_for_exit().success());
    helm("uninstall first --wait --timeout=2m");
    let samples = bed.samples_saved("web-app");
    assert!(samples > 0 && bed.target("web").is_object());
    assert!(bed.api.get("/api/v1/namespaces/autoscaling")["metadata"]["deletionTimestamp"].is_null());
    let left = bed.kubectl(&[
        "get",
        "-o=name",
        "clusterroles,priorityclasses,mutatingwebhookconfigurations,validatingadmissionpolicies",
    ]);
    assert!(!left.contains("plimsoll"), "{left}");

    helm(&format!("install second manifests/chart {fast} --set=settings.recommender.checkpointInterval=1s"));
    let _daemon = bed.start_daemon_in("autoscaling");
    wait_until("more history", true, || bed.samples_saved("web-app") > samples);
}
