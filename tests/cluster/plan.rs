use std::{fs, process::Command, time::Duration};

use serde_json::{Value, json};

use crate::testbed::{
    PodState, Testbed, items,
    objects::{deployment, machine_deployment, vpa},
    text, wait_until,
};
use crate::{FAST, history::checkpoint};

#[test]
fn a_live_cluster_and_its_dump_give_the_same_plan_and_nothing_is_written() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure("nodes: {clusterApi: {enabled: true}}");
    bed.create(&machine_deployment("big", 5, "16", "64Gi"));
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "Recreate"));
    bed.create(&deployment("batch", 2, "12", "1Gi"));
    bed.wait_until_ready("web", 2);
    wait_until("the unschedulable pods", 2, || {
        bed.pods("batch")
            .iter()
            .filter(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
            .count()
    });
    wait_until("the pods with usage", 2, || bed.api.list("/apis/metrics.k8s.io/v1beta1/pods").len());
    bed.metrics.stop_the_clock();

    let plan = |source: &str, path: &std::path::Path| -> Value {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plimsoll"));
        let output = command.env_clear().args(["plan", "-o", "json", source]).arg(path).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    };
    let proxy = bed.proxy();
    let live = plan("--kubeconfig", &proxy.kubeconfig);
    assert_eq!(proxy.count("GET "), proxy.count(""));
    let web = &live["workloads"][0];
    assert_eq!(
        web["changes"][0],
        json!({"container": "app", "resource": "cpu", "field": "request", "from": "100m", "to": "587m"})
    );
    assert_eq!([&web["pods"][0]["action"], &web["pods"][1]["action"]], ["evict", "keep"]);
    assert_eq!(
        live["scaleUps"],
        json!([{"group": "MachineDeployment/default/big", "from": 0, "to": 2, "max": 5}])
    );

    let kinds = "nodes,pods,deployments,replicasets,vpa,limitranges,resourcequotas,configmaps,machinedeployments,pods.metrics.k8s.io";
    for format in ["yaml", "json"] {
        let dump = bed.scratch().join("dump");
        fs::write(&dump, bed.kubectl(&["get", kinds, "--all-namespaces", "-o", format])).unwrap();
        assert_eq!(plan("-f", &dump), live, "{format}");
    }
}

fn report(arguments: &[&str]) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plimsoll"));
    let output = command.env_clear().args(arguments).args(["-o", "json"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn the_plan_of_a_dump_is_what_the_daemon_then_does() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let group = machine_deployment("big", 5, "16", "64Gi");
    bed.create(&group);
    let apps =
        [("evicted", 2, "Recreate"), ("resized", 2, "InPlace"), ("lonely", 1, "Recreate"), ("off", 2, "Off")];
    for (app, replicas, mode) in apps {
        let strategy = if app == "lonely" { "Recreate" } else { "RollingUpdate" };
        bed.create(
            &deployment(app, replicas, "100m", "50Mi")
                .using("500m", "60Mi")
                .with("spec.strategy.type", strategy),
        );
        bed.create(&vpa(app, mode));
    }
    bed.create(&checkpoint("resized"));
    bed.create(&deployment("batch", 2, "12", "1Gi"));
    apps.iter().for_each(|(app, replicas, _)| drop(bed.wait_until_ready(app, *replicas as usize)));
    let unschedulable =
        || bed.pods("batch").iter().filter(|it| PodState::of(it) == PodState::Unschedulable).count();
    wait_until("the unschedulable pods", 2, unschedulable);
    wait_until("the pods with usage", 7, || bed.api.list("/apis/metrics.k8s.io/v1beta1/pods").len());
    let kinds = "nodes,pods,deploy,rs,vpa,vpacheckpoint,cm,machinedeployments,pods.metrics.k8s.io";
    let dump = bed.scratch().join("dump.yaml");
    fs::write(&dump, bed.kubectl(&["get", kinds, "-A", "-o", "yaml"])).unwrap();
    let plan = report(&["plan", "-f", dump.to_str().unwrap()]);

    let daemon = bed.start_daemon();
    wait_until("the pods at the right size", 4.0, || {
        daemon.metric("plimsoll_updater_pods{reason=\"RightSize\"}")
    });
    bed.wait_until_ready("batch", 2);
    assert_eq!(bed.api.get(&group.path())["spec"]["replicas"], plan["scaleUps"][0]["to"]);
    let mut foretold = Vec::new();
    for workload in items(&plan["workloads"]) {
        let (app, first) = (text(&workload["vpa"]), &workload["pods"][0]);
        let (side, pods) = (if first["action"] == "keep" { "current" } else { "proposed" }, bed.pods(app));
        let live = || pods.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
        for (pod, size) in
            live().flat_map(|pod| items(&workload["sizes"]).iter().map(move |size| (pod, size)))
        {
            let requests = &pod["spec"]["containers"][0]["resources"]["requests"];
            assert_eq!(requests[text(&size["resource"])], size[side]["request"], "{app}");
        }
        let is_still_there = live().any(|pod| pod["metadata"]["name"] == first["name"]);
        assert_eq!(is_still_there, first["action"] != "evict", "{app}");
        foretold.push(format!("{app} {} {}", text(&first["action"]), text(&first["reason"])));
    }
    // The workload that grows least comes first.
    let expected = [
        "lonely keep TooFewReplicas",
        "evicted evict BelowLowerBound",
        "off keep UpdateMode",
        "resized resize BelowLowerBound",
    ];
    assert_eq!(foretold, expected);
}

#[test]
fn with_nothing_installed_prometheus_gives_a_plan_an_explanation_and_a_backtest() {
    let bed = Testbed::empty();
    bed.add_node("node-1", "16", "64Gi");
    bed.add_namespace("shop");
    bed.create(&deployment("web", 2, "4", "8Gi").using("100m", "300Mi"));
    bed.wait_until_ready("web", 2);
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    prometheus.record_usage("web-5d8f7c9b64-x7k2p", 24..72, 2.0, 2 << 30);
    prometheus.record_usage("web-6d8f7c9b64-b7k2p", 0..24, 2.0, 2 << 30);
    prometheus.record_usage("web-api-0", 0..48, 7.0, 20 << 30);
    // Each of these pods ran for a minute, at one core.
    bed.create(&deployment("brief", 1, "4", "8Gi"));
    for run in 1..=24 {
        let labels = [("container", "app"), ("job", "kubelet"), ("metrics_path", "/metrics/cadvisor")];
        let pod = format!(
            "brief-5d8f7c9b64-x7k{}{}",
            ["b", "c", "d", "f"][run % 4],
            ["b", "c", "d", "f", "g", "h"][run / 4 % 6]
        );
        let (labels, start) = ([&labels[..], &[("pod", &pod)]].concat(), run as i64 * 1810);
        prometheus.record_seconds(
            "container_cpu_usage_seconds_total",
            &labels,
            start..start + 60,
            |seconds| seconds as f64,
        );
    }
    let config = bed.scratch().join("settings.yaml");
    let with = |model: &str, arguments: &[&str]| {
        fs::write(
            &config,
            format!("recommender: {{model: {model}, prometheus: {{caFile: {:?}}}}}", prometheus.ca_file),
        )
        .unwrap();
        report(
            &[arguments, &["--prometheus", &prometheus.url, "--config", config.to_str().unwrap()]].concat(),
        )
    };
    let kubeconfig = format!("--kubeconfig={}", bed.kubeconfig().display());

    let plan = with("classic", &["plan", "--all-workloads", &kubeconfig]);
    assert_eq!(
        [&plan["workloads"][0]["target"], &plan["workloads"][0]["vpa"]],
        [&json!("Deployment/web"), &Value::Null]
    );
    let proposed = [0, 1].map(|at| &plan["workloads"][at]["totals"]["cpuMillicores"]["proposed"]);
    assert_eq!(proposed, [2 * 2406, 1168]);
    let story = with("adaptive", &["explain", "deploy/web", &kubeconfig]);
    let app = &story["containers"][0];
    assert_eq!(
        [&app["history"]["serving"]["memory"], &app["memory"]["steps"][0]["amount"]],
        [&json!("adaptive"), &json!(2_u64 << 30)]
    );

    let scores = with("classic", &["backtest", "--model=classic"]);
    let traces: Vec<_> =
        items(&scores["traces"]).iter().map(|it| (text(&it["name"]), it["days"].as_u64())).collect();
    assert_eq!(traces, [("default_web-api_app", Some(1)), ("default_web_app", Some(2))]);

    bed.create(&deployment("sparse", 1, "1", "1Gi"));
    let labels = [
        ("container", "app"),
        ("job", "kubelet"),
        ("metrics_path", "/metrics/cadvisor"),
        ("pod", "sparse-5d8f7c9b64-x7k2p"),
    ];
    prometheus.record("container_memory_working_set_bytes", &labels, &(0..2), |_| 1e8);
    let source = ["--prometheus", &prometheus.url, "--config", config.to_str().unwrap()];
    let stderr = bed.try_plimsoll(&[&["explain", "deploy/sparse"][..], &source].concat()).stderr;
    assert!(String::from_utf8_lossy(&stderr).contains("memory but no CPU usage of 1 container"));

    // As a kubectl plugin, in the namespace of the context.
    let (own, plugin) = (bed.scratch().join("own.kubeconfig"), bed.scratch().join("kubectl-plimsoll"));
    fs::copy(bed.kubeconfig(), &own).unwrap();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_plimsoll"), plugin).unwrap();
    let kubectl = |words: &str| {
        let mut command = Command::new(bed.kubectl_path());
        command
            .env_clear()
            .env("KUBECONFIG", &own)
            .env("PATH", bed.scratch())
            .args(words.split(' '))
            .output()
            .unwrap()
    };
    kubectl("config set-context --current --namespace=shop");
    let lost = String::from_utf8(kubectl("plimsoll explain deploy/web").stderr).unwrap();
    assert!(lost.contains("no deploy web in namespace shop; there is one in namespace default"), "{lost}");
    assert!(
        kubectl("plimsoll explain deploy/web -n default")
            .stdout
            .starts_with(b"Deployment/default/web has no VPA")
    );
}
