use std::{fs, process::Command, time::Duration};

use serde_json::{Value, json};

use crate::testbed::{
    Testbed,
    objects::{deployment, machine_deployment, vpa},
    wait_until,
};

#[test]
fn a_live_cluster_and_its_dump_give_the_same_plan_and_nothing_is_written() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure("nodes: {clusterApi: {enabled: true}}");
    bed.create(&machine_deployment("big", 5, "16", "64Gi"));
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500m", "40Mi"));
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
