//! The chapter in which consolidation lowers the bill.

use serde_json::json;

use super::Narrator;
use crate::testbed::{
    Daemon, PodState, Testbed,
    objects::{CAPACITY, deployment, machine_deployment, yaml},
    wait_until,
};

const SETTINGS: &str = "\
recommender: {interval: 2s, minHistory: 3s}
updater: {interval: 2s}
nodes:
  interval: 1s
  clusterApi: {enabled: true}
  scaleDown: {enabled: true, consolidate: true, unneededTime: 2s, delayAfterAdd: 0s, delayAfterTaint: 1s}
";

pub fn lower_the_bill(bed: &Testbed, daemon: &Daemon, narrator: &Narrator) {
    println!("\nNodes that cost too much");
    let group = |name, cpu, memory, price| {
        let group = machine_deployment(name, 5, cpu, memory).annotated("plimsoll.dev/hourly-price", price);
        bed.create(&group.annotated(&format!("{CAPACITY}labels"), "pool=zebra"));
    };
    group("high-memory", "8", "64Gi", "0.504");
    bed.create(
        &deployment("zebra", 2, "3", "2Gi").with("spec.template.spec.nodeSelector", json!({"pool": "zebra"})),
    );
    bed.wait_until_ready("zebra", 2);
    group("compute", "4", "8Gi", "0.17");
    narrator.say(
        "2 zebra pods keep a high-memory node busy, at 0.504 an hour. Added a group of small nodes at 0.170.",
    );
    let bill = || {
        let now = yaml(&bed.plimsoll(&["plan", "-o", "json"]))["forecast"]["now"].take();
        (now["nodes"].as_u64().unwrap(), now["hourlyCost"].as_f64().unwrap())
    };
    let (nodes, before) = bill();
    narrator.say(format!("The bill: {nodes} nodes at {before:.3} an hour, the earlier nodes at estimated prices. Turned on consolidation."));

    let unschedulable =
        || bed.kubelets.history("zebra").iter().filter(|it| it.state == PodState::Unschedulable).count();
    let earlier = unschedulable();
    bed.configure(SETTINGS);
    narrator.say(format!("Event: {}", bed.wait_for_event("ConsolidationStarted", "compute")));
    bed.wait_for_event("ConsolidationFinished", "compute");
    wait_until("the old node", false, || bed.api.try_get("/api/v1/nodes/high-memory-1").is_ok());
    daemon.wait_for_passes("scaler", 1);
    let (nodes, after) = bill();
    assert!(after < before - 0.16 && unschedulable() == earlier, "{before} became {after}");
    narrator.say(format!(
        "The bill: {nodes} nodes at {after:.3} an hour. The new nodes came first, so no zebra waited for one."
    ));
}
