//! A state ConfigMap that is old, damaged or large.

use super::{failovers::*, removals::*, *};
use crate::testbed::{STATE, objects::vpa};

fn store(bed: &Testbed, documents: Value) {
    let data: serde_json::Map<_, _> =
        documents.as_object().unwrap().iter().map(|(key, it)| (key.clone(), it.to_string().into())).collect();
    bed.create(
        &object("v1", "ConfigMap", "plimsoll-state")
            .with("metadata.namespace", "plimsoll")
            .with("data", data),
    );
}

#[test]
fn the_first_format_opens_in_the_middle_of_a_drain_and_keeps_its_learnt_templates() {
    let (bed, workers) = lopsided();
    let (now, pool) = (jiff::Timestamp::now(), group("pool", "pool=pool"));
    bed.create(&pool);
    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "value": now.as_second().to_string(), "effect": "NoSchedule"});
    let node = bed.api.patch(
        "/api/v1/nodes/workers-2",
        json!({"metadata": {"annotations": {"plimsoll.dev/scale-down": "leaving,cordoned"}},
               "spec": {"taints": [taint], "unschedulable": true}}),
    );
    let removal = json!({"uid": node["metadata"]["uid"], "group": "MachineDeployment/default/workers", "cause": "Underutilized",
                         "began": now, "stage": "Draining", "progressed": now, "pods": 3});
    let size_of_node = json!({"cpu": "4", "memory": "16Gi", "pods": "110"});
    let learnt = json!({"allocatable": size_of_node, "capacity": size_of_node, "drivers": null, "model": "pool-0",
        "labels": {"learnt": "yes", "pool": "pool"}, "nameLabels": ["kubernetes.io/hostname"],
        "shape": "cpu=4 labels=pool=pool memory=16Gi", "staticPods": [], "taints": [], "zones": []});
    let removals = json!({"failures": {}, "lastAdded": null, "lastFailed": null, "lastRemoved": null,
                          "underWay": {"workers-2": removal}, "unneeded": {}});
    let groups = json!({"MachineDeployment/default/pool": {"learnt": learnt}});
    store(
        &bed,
        json!({"state.json": {"addableNodes": [], "groups": groups, "removals": removals, "replies": {}}}),
    );
    super::configure(&bed, PROMPT_SCALE_DOWN);
    let daemon = bed.start_daemon();

    bed.wait_for_event("ScaleDownUndone", "a change of leader interrupted it");
    wait_until("the drained group's size", 1, || size(&bed, &workers));
    assert_eq!(bed.kubelets.fewest_ready("web", 3), Some(2));
    // Only the stored template has this label.
    bed.create(&large_pods("picky", 1).whose("nodeSelector", "{learnt: 'yes'}"));
    bed.wait_for_event("TriggeredScaleUp", "MachineDeployment/default/pool 0->1");
    let data = bed.api.get(STATE)["data"].take();
    assert_eq!((&data["version"], &data["state.json"]), (&json!("2"), &Value::Null));
    assert_eq!(daemon.metric("plimsoll_state_unreadable_records_total"), 0.0);
}

#[test]
fn the_first_format_opens_in_the_middle_of_an_order_and_an_unreadable_record_costs_no_other() {
    let bed = cluster();
    let (workers, now) = (outgrown(&bed, ""), jiff::Timestamp::now());
    bed.api.patch(&workers.path(), json!({"spec": {"replicas": 1}}));
    bed.recommend(vpa("refused", "Recreate"), "app: {cpu: 500m}");
    let (id, uid) = ("MachineDeployment/default/workers", |name| bed.vpa(name)["metadata"]["uid"].take());
    let until = now + jiff::SignedDuration::from_hours(1);
    let pause = json!({"until": until, "isOver": false, "count": 1, "evidence": "house rules", "pod": null});
    let vpas = json!({
        "default/web": {"uid": uid("web"), "generation": 1, "demand": {"pod": bed.pods("web")[0]["metadata"]["name"], "since": now}},
        "default/refused": {"uid": uid("refused"), "generation": 1, "pauses": {"PodsRefused": pause}},
        "default/later": {"uid": "u", "generation": 1, "pauses": {"FromALaterRelease": pause}},
    });
    let state = json!({
        "groups": {id: {"order": {"opened": now, "raised": now, "target": 1}}},
        "replies": {"default/web": {"since": now, "outlook": {"Coming": id}, "ordered": [id, now]}},
    });
    store(&bed, json!({"state.json": state, "updates.json": {"vpas": vpas}}));
    let daemon = bed.start_daemon();

    bed.wait_for_event("StateUnreadable", "FromALaterRelease");
    wait_until("the stored step", ["AwaitNode"], || bed.stored_steps("replacement"));
    assert_eq!(bed.stored("replacement")[0]["operation"]["target"]["order"]["at"], json!(now));
    assert!(text(&bed.api.get(STATE)["data"]["unreadable.jsonl"]).contains("default/later"));
    bed.create(&deployment("refused", 1, "100m", "50Mi"));
    assert_eq!(
        bed.wait_until_ready("refused", 1)[0]["spec"]["containers"][0]["resources"]["requests"]["cpu"],
        "100m"
    );
    boot_the_node(&bed);
    assert_replaced_on_one_node(&bed, &daemon, &workers);
}

#[test]
fn with_many_groups_of_many_labels_an_empty_node_still_goes() {
    let bed = cluster();
    let labels = (0..100).map(|at| format!("feature.node.kubernetes.io/cpu-cpuid.FEATURE{at}=true"));
    let labels = labels.collect::<Vec<_>>().join(",");
    // As plain text, the templates of these groups would take more than a ConfigMap holds.
    for at in 0..120 {
        let minimum = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
        let pool = group(&format!("pool-{at}"), &labels).with("spec.replicas", 1);
        bed.create(&pool.annotated(minimum, if at == 0 { "0" } else { "1" }));
    }
    wait_until("the nodes", 120, || bed.api.list("/api/v1/nodes").len());
    configure(&bed, PROMPT_SCALE_DOWN);
    let daemon = bed.start_daemon();
    wait_until("the idle group's size", 0, || size(&bed, &group("pool-0", "")));
    let records = [bed.stored("group"), bed.stored("addableNode")];
    assert!(records.iter().all(|it| it.len() == 120) && json!(records).to_string().len() > 1 << 20);
    assert_eq!(daemon.metric("plimsoll_state_saved"), 1.0);
}
