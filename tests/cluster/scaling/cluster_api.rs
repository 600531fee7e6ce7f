use super::*;
use crate::testbed::Cloud;

#[test]
fn every_kind_of_group_grows_in_a_separate_v1beta2_management_cluster() {
    let (management, bed) = Testbed::pair();
    management.install();
    bed.install();
    Cloud {
        management: management.api.clone(),
        workload: bed.api.clone(),
        version: "v1beta2",
        boot_time: Duration::ZERO,
    }
    .start();
    management.define("infrastructure.cluster.x-k8s.io/v1beta2", "SandboxMachineTemplate", false);
    let template = object("infrastructure.cluster.x-k8s.io/v1beta2", "SandboxMachineTemplate", "arm");
    management.create(&template);
    let status = json!({"capacity": {"cpu": "4", "memory": "16Gi"}, "nodeInfo": {"architecture": "arm64"}});
    management.api.patch(&format!("{}/status", template.path()), json!({"status": status}));

    let of_kind = |kind: &str, name: &str, cluster: &str| {
        group(name, &format!("pool={name}"))
            .with("apiVersion", "cluster.x-k8s.io/v1beta2")
            .with("kind", kind)
            .with("spec.clusterName", cluster)
    };
    let reference = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "SandboxMachineTemplate", "name": "arm"});
    let node = "{metadata: {labels: {kubernetes.io/arch: arm64}}, status: {capacity: &size {cpu: 4, memory: 16Gi}, allocatable: *size}}";
    let mut arm = of_kind("MachineDeployment", "arm", "prod")
        .whose("infrastructureRef", &reference.to_string())
        .annotated("sandbox/node", node);
    arm.0["metadata"]["annotations"].as_object_mut().unwrap().retain(|key, _| !key.starts_with(CAPACITY));
    let groups = [
        arm,
        of_kind("MachineSet", "set", "prod"),
        of_kind("MachinePool", "pool", "prod"),
        of_kind("MachineDeployment", "failing", "prod").annotated("sandbox/failure", "no capacity"),
        of_kind("MachineDeployment", "elsewhere", "staging"),
    ];
    groups.iter().for_each(|group| drop(management.create(group)));
    std::fs::copy(management.kubeconfig_of("plimsoll", "plimsoll"), bed.scratch().join("management"))
        .unwrap();
    let provider = json!({"enabled": true, "kubeconfig": "management", "discovery": [{"namespace": "default", "clusterName": "prod"}]});
    bed.configure(&json!({"nodes": {"interval": "1s", "clusterApi": provider}}).to_string());
    let selectors =
        ["kubernetes.io/arch: arm64", "pool: set", "pool: pool", "pool: failing", "pool: elsewhere"];
    for (group, selector) in groups.iter().zip(selectors) {
        bed.create(&large_pods(text(&group.0["metadata"]["name"]), 2).whose("nodeSelector", selector));
    }

    wait_until("the nodes that plan would add", 8, || {
        let plan: Value = serde_json::from_str(&bed.plimsoll(&["plan", "-o=json"])).unwrap();
        items(&plan["scaleUps"]).iter().filter_map(|up| up["to"].as_u64()).sum::<u64>()
    });
    let daemon = bed.start_daemon();
    ["arm", "set", "pool"].into_iter().for_each(|app| drop(bed.wait_until_ready(app, 2)));
    refusal(&bed, "failing", "failed: no capacity");
    refusal(&bed, "elsewhere", "lacks the nodeSelector label pool=elsewhere");
    assert_eq!(settled_sizes(&management, &daemon, groups.each_ref()), [2, 2, 2, 0, 0]);
}
