//! Replacing nodes by cheaper ones, and what `plan` and the metrics say about the bill.

use super::*;
use crate::testbed::PodState;

const PRICE: &str = "plimsoll.dev/hourly-price";

/// One node of 16 cores at 0.8 runs two pods of 3 cores. Two nodes of the empty group `small` would cost 0.4.
fn oversized() -> (Testbed, Object, Object) {
    let (bed, small) = (cluster(), group("small", "").annotated(PRICE, "0.2"));
    let large = machine_deployment("large", 5, "16", "64Gi").with("spec.replicas", 1).annotated(PRICE, "0.8");
    bed.create(&large);
    bed.create(&large_pods("web", 2));
    bed.wait_until_ready("web", 2);
    (bed, large, small)
}

fn consolidate(bed: &Testbed) {
    configure(bed, &PROMPT_SCALE_DOWN.replace('}', ", consolidate: true}"));
}

#[test]
fn one_node_gives_way_to_two_cheaper_ones_as_forecast_although_the_leader_changes() {
    let (bed, large, small) = oversized();
    bed.create(&small.clone().annotated("sandbox/real", "so that no node comes by itself"));
    let forecast = yaml(&bed.plimsoll(&["plan", "-o", "json"]))["forecast"].take();
    let figures = ["now", "after"].map(|when| json!([forecast[when]["nodes"], forecast[when]["hourlyCost"]]));
    assert_eq!(figures, [json!([1, 0.8]), json!([2, 0.4])]);

    consolidate(&bed);
    let daemon = bed.start_daemon();
    bed.wait_for_event(
        "ConsolidationStarted",
        "removes 1 node and adds 2 of group MachineDeployment/default/small, to save 0.400 an hour",
    );
    await_node_reason(&bed, "large-1", "waits for the new nodes");
    drop(daemon);
    let daemon = bed.start_daemon();
    assert_eq!(settled_sizes(&bed, &daemon, [&large, &small]), [1, 2]);
    assert!(!bed.kubelets.was_ever("web", PodState::Terminating));

    // The pods may have been unschedulable before the first node came.
    let earlier = bed.kubelets.history("web").len();
    for name in ["small-1", "small-2"] {
        bed.register(
            crate::testbed::objects::node(name, "4", "16Gi")
                .with("spec.providerID", format!("sandbox://{name}")),
        );
    }
    bed.wait_for_event("ConsolidationFinished", "");
    wait_until("the bill", 0.4, || daemon.metric("plimsoll_cluster_hourly_cost"));
    assert_eq!(settled_sizes(&bed, &daemon, [&large, &small]), [0, 2]);
    assert_eq!(bed.kubelets.fewest_ready("web", 2), Some(1));
    assert!(bed.kubelets.history("web")[earlier..].iter().all(|it| it.state != PodState::Unschedulable));
    assert_eq!(daemon.metric("plimsoll_cluster_bound_hourly_cost"), 0.4);
}

#[test]
fn a_stock_out_ends_the_consolidation_and_moves_no_pod() {
    let (bed, large, small) = oversized();
    bed.create(&small.clone().annotated("sandbox/failure", "no capacity in this zone"));
    consolidate(&bed);
    let daemon = bed.start_daemon();
    bed.wait_for_event("ConsolidationAbandoned", "no capacity in this zone");
    wait_until("the sizes", [1, 0], || settled_sizes(&bed, &daemon, [&large, &small]));
    wait_until("the old node's taints", Value::Null, || {
        bed.api.get("/api/v1/nodes/large-1")["spec"]["taints"].take()
    });
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 2.0);
    assert!(!bed.kubelets.was_ever("web", PodState::Terminating));
}
