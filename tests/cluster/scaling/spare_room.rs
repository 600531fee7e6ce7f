//! CapacityBuffers and ProvisioningRequests, from no node to running pods and back.

use super::*;
use crate::testbed::PodState;

const ATOMIC: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";

/// Each pod of the PodTemplate `worker` needs a node of its own.
fn with_template() -> Testbed {
    let bed = cluster();
    bed.create(
        &object("v1", "PodTemplate", "worker")
            .with("template", &large_pods("worker", 0).0["spec"]["template"]),
    );
    bed
}

fn request(name: &str, class: &str, count: u32) -> Object {
    let sets = json!([{"podTemplateRef": {"name": "worker"}, "count": count}]);
    object("autoscaling.x-k8s.io/v1", "ProvisioningRequest", name)
        .with("spec", json!({"provisioningClassName": class, "podSets": sets}))
}

/// `expected` is the type, the status and the reason. Returns the message.
fn await_condition(bed: &Testbed, object: &Object, expected: &str) -> String {
    wait_for(expected, || {
        let conditions = bed.api.get(&object.path())["status"]["conditions"].take();
        let found = items(&conditions)
            .iter()
            .find(|it| ["type", "status", "reason"].map(|field| text(&it[field])).join(" ") == expected);
        found.map(|it| text(&it["message"]).to_owned()).ok_or(conditions.to_string())
    })
}

#[test]
fn a_buffer_gets_nodes_keeps_them_is_refilled_and_leaves_none_behind() {
    let (bed, workers) = (with_template(), group("workers", ""));
    bed.create(&workers);
    configure(&bed, PROMPT_SCALE_DOWN);
    let daemon = bed.start_daemon();
    bed.define("autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", false);
    let buffer = object("autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", "spare")
        .with("spec", yaml("{podTemplateRef: {name: worker}, replicas: 2}"));
    bed.create(&buffer);
    let await_room = || {
        wait_until("room", "the nodes have room for 2 pods", || {
            await_condition(&bed, &buffer, "Provisioning True FakePodsInjected")
        })
    };
    await_room();
    assert_eq!(bed.api.get(&buffer.path())["status"]["replicas"], 2);
    await_node_reason(&bed, "workers-1", "its room is needed by the CapacityBuffer default/spare");
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [2]);

    let web = large_pods("web", 1);
    bed.create(&web);
    bed.wait_until_ready("web", 1);
    wait_until("a third node", 3, || node_names(&bed).len());
    await_room();
    assert!(bed.kubelets.history("web").iter().all(|it| it.state != PodState::Unschedulable));
    let obstacles = yaml(&bed.plimsoll(&["plan", "-o", "json"]))["forecast"]["obstacles"].take();
    assert_eq!(obstacles[0]["subject"], "CapacityBuffer/default/spare", "{obstacles}");

    bed.api.delete(&buffer.path());
    bed.api.patch(&web.path(), json!({"spec": {"replicas": 0}}));
    wait_until("no node", 0, || node_names(&bed).len());
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 3.0);
}

#[test]
fn a_batch_gets_all_its_nodes_keeps_them_through_a_failover_and_leaves_none_behind() {
    let (bed, workers) = (with_template(), group("workers", ""));
    bed.define("autoscaling.x-k8s.io/v1", "ProvisioningRequest", false);
    bed.create(&workers);
    configure(&bed, PROMPT_SCALE_DOWN);
    let consuming = |name, count, request: &str| {
        large_pods(name, count).with(
            "spec.template.metadata.annotations",
            json!({"autoscaling.x-k8s.io/consume-provisioning-request": request}),
        )
    };
    let (huge, early) = (request("huge", ATOMIC, 11), consuming("early", 1, "huge"));
    for object in [&huge, &early] {
        bed.create(object);
    }
    let daemon = bed.start_daemon();
    let message = await_condition(&bed, &huge, "Provisioned False CapacityIsNotFound");
    assert!(
        message.starts_with("no node is added, because 1 of its 11 pods would have none")
            && message.contains("maximum size (10)"),
        "{message}"
    );
    refusal(&bed, "early", "belongs to the ProvisioningRequest huge");
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [0]);
    bed.api.patch(&early.path(), json!({"spec": {"replicas": 0}}));
    wait_until("no pod", 0, || bed.pods("early").len());

    let batch = request("batch", ATOMIC, 3);
    bed.create(&batch);
    await_condition(&bed, &batch, "Provisioned True CapacityIsProvisioned");
    assert_eq!(node_names(&bed).len(), 3);
    drop(daemon);
    let daemon = bed.start_daemon();
    let check =
        request("check", "check-capacity.autoscaling.x-k8s.io", 1).with("spec.parameters.noRetry", "true");
    bed.create(&check);
    await_condition(&bed, &check, "Failed True CapacityIsNotFound");
    await_node_reason(&bed, "workers-1", "its room is needed by the ProvisioningRequest default/batch");
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [3]);

    let train = consuming("train", 3, "batch");
    bed.create(&train);
    bed.wait_until_ready("train", 3);
    await_condition(&bed, &batch, "BookingExpired True CapacityBookingConsumed");
    bed.api.patch(&train.path(), json!({"spec": {"replicas": 0}}));
    wait_until("no node", 0, || node_names(&bed).len());
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 0.0);
}

#[test]
fn a_partial_delivery_is_taken_back_while_scale_down_is_off() {
    let bed = with_template();
    bed.define("autoscaling.x-k8s.io/v1", "ProvisioningRequest", false);
    configure(&bed, "scaleDown: {delayAfterTaint: 1s}");
    let stocked = machine_deployment("stocked", 2, "4", "16Gi");
    let sold_out = machine_deployment("sold-out", 1, "4", "16Gi").annotated("sandbox/failure", "no capacity");
    let batch = request("batch", ATOMIC, 3);
    for object in [&stocked, &sold_out, &batch] {
        bed.create(object);
    }
    let daemon = bed.start_daemon();
    let message = await_condition(&bed, &batch, "Provisioned False CapacityIsNotFound");
    assert!(message.contains("1 of its 3 pods"), "{message}");
    wait_until("two nodes taken back", 2.0, || daemon.metric("plimsoll_nodes_removed_total"));
    wait_until("no node", 0, || node_names(&bed).len());
    assert_eq!(settled_sizes(&bed, &daemon, [&stocked, &sold_out]), [0, 0]);
}
