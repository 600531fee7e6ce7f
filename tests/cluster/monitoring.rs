//! The metrics, the alerts and the dashboard, put to a real Prometheus.

use std::{fs, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    FAST,
    testbed::{
        Testbed, items,
        objects::{Object, deployment, machine_deployment, object, vpa},
        text, wait_for, wait_until,
    },
};

/// The objects of the manifests with every component.
fn with_components(bed: &Testbed) -> Vec<Value> {
    let folder = bed.scratch().join("overlay");
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/manifests"), folder.join("base"))
        .unwrap();
    let components = ["service-monitor", "alerts", "grafana", "network-policy"]
        .map(|name| format!("base/components/{name}"));
    fs::write(
        folder.join("kustomization.yaml"),
        json!({"resources": ["base"], "components": components}).to_string(),
    )
    .unwrap();
    let built = bed.kubectl(&["kustomize", folder.to_str().unwrap()]);
    serde_yaml::Deserializer::from_str(&built).map(|document| Value::deserialize(document).unwrap()).collect()
}

#[test]
fn prometheus_scrapes_it_and_the_shipped_alerts_and_dashboard_work() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let daemon = bed.start_daemon();
    let objects = with_components(&bed);
    let shipped = |kind: &str, name: &str| {
        objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name).unwrap()
    };
    let (monitor, service) = (&shipped("ServiceMonitor", "plimsoll")["spec"], shipped("Service", "plimsoll"));
    assert_eq!(monitor["selector"]["matchLabels"], service["metadata"]["labels"]);
    assert!(
        items(&service["spec"]["ports"]).iter().any(|port| port["name"] == monitor["endpoints"][0]["port"])
    );

    bed.dry_run(&Object(shipped("NetworkPolicy", "plimsoll").clone())).unwrap();

    fs::write(bed.scratch().join("rules.yml"), shipped("PrometheusRule", "plimsoll")["spec"].to_string())
        .unwrap();
    let target = json!({"job_name": "plimsoll", "static_configs": [{"targets": [format!("127.0.0.1:{}", daemon.http_port)]}]});
    let pace = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
    let configuration = json!({"global": pace, "rule_files": ["rules.yml"], "scrape_configs": [target]});
    let prometheus = bed.start_prometheus_with(&configuration.to_string(), &[]);
    let values = |query: &str| {
        prometheus.query(query).iter().map(|it| text(&it["value"][1]).to_owned()).collect::<Vec<_>>()
    };

    let group = machine_deployment("workers", 1, "2", "4Gi");
    bed.create(&group);
    bed.create(&deployment("huge", 1, "100", "1Gi"));
    for (name, mode) in [("web", "Recreate"), ("still", "InPlace")] {
        bed.create(&deployment(name, 2, "100m", "50Mi").using("500m", "60Mi"));
        bed.wait_until_ready(name, 2);
        bed.create(&vpa(name, mode));
    }
    bed.create(&vpa("typo", "Recreate"));
    for (query, expected) in [
        (
            r#"plimsoll_vpa_recommendation_cpu_cores{vpa_name="web", container="app", bound="target"}"#,
            "0.587",
        ),
        (r#"plimsoll_vpa_requested_cpu_cores{vpa_name="web"}"#, "1.174"),
        (r#"plimsoll_vpa_saved_cpu_cores{vpa_name="still"}"#, "-0.974"),
        ("plimsoll_reclaimable_cpu_cores", "0"),
        (r#"ALERTS{alertname="VpaMisconfigured", vpa_name="typo", reason="TargetMissing"}"#, "1"),
        (r#"ALERTS{alertname="PodsGetNoNode", reason="Insufficient"}"#, "1"),
        ("count(ALERTS)", "2"),
        ("(process_resident_memory_bytes > bool 1e6) * (process_cpu_seconds_total > bool 0)", "1"),
    ] {
        wait_until(query, [expected], || values(query));
    }

    let dashboard: Value =
        serde_json::from_str(text(&shipped("ConfigMap", "plimsoll-dashboard")["data"]["plimsoll.json"]))
            .unwrap();
    for target in items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])) {
        let query = text(&target["expr"]).replace("$namespace", ".*").replace("$__rate_interval", "1m");
        wait_for(&query, || prometheus.query(&query).pop().ok_or(()));
    }
    // An alert on a misspelt series would be silent for ever.
    let rules = prometheus.api.get("/api/v1/rules");
    for rule in items(&rules["data"]["groups"][0]["rules"]) {
        assert_eq!(rule["health"], "ok", "{rule}");
        let words = text(&rule["query"]).split(|it: char| !(it.is_alphanumeric() || it == '_'));
        for name in words.filter(|word| word.starts_with("plimsoll_")) {
            assert!(include_str!("../../docs/monitoring.md").contains(&format!("`{name}`")), "{name}");
        }
    }

    let stale = json!({"metadata": {"annotations": {"sandbox/sampled-at": "2020-01-01T00:00:00Z"}}});
    bed.api.patch(
        &format!("/api/v1/namespaces/default/pods/{}", text(&bed.pods("still")[0]["metadata"]["name"])),
        stale,
    );
    wait_until("the alert on stale samples", ["1"], || values(r#"ALERTS{alertname="PlimsollUsageIsStale"}"#));

    let leases = ["vpa-admission-controller", "cluster-autoscaler"].map(|name| {
        let renewed = format!("{:.6}", jiff::Timestamp::now() + Duration::from_mins(4));
        let lease = object("coordination.k8s.io/v1", "Lease", name).with("spec.renewTime", renewed);
        lease.with("metadata.namespace", "kube-system")
    });
    leases.iter().for_each(|lease| drop(bed.create(lease)));
    wait_until("the alerts on yielding", ["1", "1"], || values(r#"ALERTS{alertname=~"PlimsollYieldsTo.*"}"#));
    leases.iter().for_each(|lease| bed.api.delete(&lease.path()));

    bed.api.delete(&vpa("web", "Off").path());
    bed.api.delete(&group.path());
    wait_until("the series of what is gone", 0, || {
        values(r#"count({vpa_name="web"}) or count(plimsoll_node_group_size)"#).len()
    });
    bed.configure(&format!("{FAST}metrics: {{perVpa: false}}"));
    wait_until("the series that name a VPA", 0, || values(r#"count({vpa_name!=""})"#).len());
    assert_eq!(values("plimsoll_requested_cpu_cores"), ["1.174"]);
}
