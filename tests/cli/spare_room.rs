//! `plan` and `explain` on files with resource claims, a CapacityBuffer and a ProvisioningRequest.

use super::*;

const GROUP: &str = r#"
apiVersion: v1
kind: ConfigMap
metadata: {namespace: plimsoll, name: plimsoll-config}
data: {config.yaml: "nodes: {clusterApi: {enabled: true}}"}
---
apiVersion: cluster.x-k8s.io/v1beta1
kind: MachineDeployment
metadata:
  name: gpus
  annotations:
    plimsoll.dev/hourly-price: "1"
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "9"
    capacity.cluster-autoscaler.kubernetes.io/cpu: "8"
    capacity.cluster-autoscaler.kubernetes.io/memory: 32Gi
    capacity.cluster-autoscaler.kubernetes.io/dra-driver: gpu.example.com
    capacity.cluster-autoscaler.kubernetes.io/gpu-count: "2"
spec: {replicas: 0}
"#;

/// Runs on the group and on the manual's example of this kind.
fn on_example(arguments: &[&str], page: &str, kind: &str, edit: impl Fn(&str) -> String) -> String {
    let page = read(page);
    let mut blocks = page.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let example = blocks.find(|block| block.contains(&format!("\nkind: {kind}\n"))).unwrap();
    let outcome = with_file(&[arguments, &["-f"]].concat(), &format!("{GROUP}---\n{}", edit(example)));
    assert_eq!((outcome.code, &*outcome.stderr), (0, ""));
    outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn plan(page: &str, kind: &str, edit: impl Fn(&str) -> String) -> Value {
    serde_json::from_str(&on_example(&["plan", "-o", "json"], page, kind, edit)).unwrap()
}

#[test]
fn a_buffer_is_planned_priced_and_explained() {
    let (page, kind) = ("docs/spare-room.md", "CapacityBuffer");
    let plan = plan(page, kind, str::to_owned);
    assert_eq!(
        json!([plan["scaleUps"][0]["to"], plan["spareRoom"][0]["reason"]]),
        json!([2, "FakePodsInjected"])
    );
    let obstacle = &plan["forecast"]["obstacles"][0];
    assert_eq!(
        json!([obstacle["subject"], obstacle["monthlyCost"]]),
        json!(["CapacityBuffer/default/spare", 1460.0])
    );
    let story = on_example(&["explain", "capacitybuffer/spare"], page, kind, str::to_owned);
    assert!(
        story.contains("the nodes have room for 0 of 4 pods, and new nodes will have room for 4"),
        "{story}"
    );
}

#[test]
fn a_request_is_planned_whole_or_not_at_all() {
    let (page, kind) = ("docs/spare-room.md", "ProvisioningRequest");
    assert_eq!(plan(page, kind, str::to_owned)["scaleUps"][0]["to"], 8);
    let larger = |example: &str| example.replace("count: 8", "count: 10");
    assert_eq!(plan(page, kind, larger)["scaleUps"], json!([]));
    let story = on_example(&["explain", "provisioningrequest/training"], page, kind, larger);
    assert!(story.contains("no node is added, because 1 of its 10 pods would have none"), "{story}");
}

#[test]
fn a_pod_with_a_claim_is_planned_and_told_which_selector_fails() {
    let (page, kind) = ("docs/devices.md", "ResourceClaimTemplate");
    let pending = |example: &str| {
        format!(
            "{example}status: {{conditions: [{{type: PodScheduled, status: 'False', reason: Unschedulable}}]}}\n"
        )
    };
    assert_eq!(plan(page, kind, pending)["scaleUps"][0]["to"], 1);
    let story = on_example(&["explain", "pod/train"], page, kind, |example| {
        pending(&example.replace("== 'gpu'", "== 'tpu'"))
    });
    assert!(
        story.contains("resource claim gpu needs 1 device of class gpu") && story.contains(".type == 'tpu'`"),
        "{story}"
    );
}
