//! Nodes for ProvisioningRequests.

use super::*;
use crate::{
    cluster::spare_room_fixture::{pod_template, request},
    model::ProvisioningRequest,
};

const ATOMIC: &str = ProvisioningRequest::ATOMIC_SCALE_UP;
const CHECK: &str = ProvisioningRequest::CHECK_CAPACITY;

/// Each worker needs a node of its own.
fn with_workers() -> Rig {
    let mut rig = Rig::new([group("g", small())]);
    rig.world.add(pod_template("worker", &worker()));
    rig
}

fn worker() -> Draft {
    pod("").requests("3", "1Gi")
}

fn consumer() -> Draft {
    worker().annotated("autoscaling.x-k8s.io/consume-provisioning-request", "batch")
}

impl Rig {
    /// Runs a pass and applies its write to the request. Returns the request's last condition.
    fn advance_request(&mut self, request: &mut Draft) -> String {
        self.world.add(request.clone());
        let verdict = self
            .pass()
            .spare_room
            .into_iter()
            .find(|it| request.0["metadata"]["name"] == *it.object.key.name);
        if let Some(mut write) = verdict.unwrap().write {
            request.0["status"] = write.patch["status"].take();
        }
        self.world.add(request.clone());
        let last = request.0["status"]["conditions"].as_array().and_then(|all| all.last());
        last.map_or(String::new(), |it| {
            ["type", "status", "reason"].map(|field| it[field].as_str().unwrap()).join(" ")
        })
    }
}

#[test]
fn all_nodes_are_ordered_at_once_and_the_request_is_provisioned_when_they_are_ready() {
    let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 2));
    assert_eq!(rig.advance_request(batch), "Provisioned False AwaitsNodes");
    assert_eq!(batch.0["status"]["conditions"][0]["type"], "Accepted");
    assert_eq!(rig.join("a", small()).advance_request(batch), "Provisioned False AwaitsNodes");
    assert_eq!(rig.join("b", small()).advance_request(batch), "Provisioned True CapacityIsProvisioned");
    assert_eq!((rig.growth().len(), rig.groups[0].target), (0, 2));
    assert!(rig.world.cluster.state().provisionings.is_empty());
}

#[test]
fn no_node_is_ordered_unless_all_can_be_and_the_request_is_tried_again_later() {
    let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 11));
    assert_eq!(
        (&*rig.advance_request(batch), rig.groups[0].target),
        ("Provisioned False CapacityIsNotFound", 0)
    );
    rig.world.advance("61s");
    assert_eq!(rig.growth(), NOTHING);
    rig.groups[0].max = 11;
    rig.world.advance("119s");
    assert_eq!(rig.growth(), NOTHING, "the second wait is 2 minutes");
    rig.world.advance("2s");
    assert_eq!(rig.growth(), ["g 0->11"]);
}

#[test]
fn a_request_may_span_groups_and_one_that_is_too_large_does_not_hold_up_the_next() {
    let mut rig = with_workers();
    rig.groups.push(group("h", small()));
    rig.world.add(request("a-huge", ATOMIC, 21)).add(request("batch", ATOMIC, 20));
    assert_eq!(rig.growth(), ["g 0->10", "h 0->10"]);
}

#[test]
fn a_request_fails_after_seven_days_or_without_its_template() {
    let mut rig = with_workers();
    rig.world.advance("169h");
    assert_eq!(rig.advance_request(&mut request("batch", ATOMIC, 1)), "Failed True Expired");

    let (mut rig, batch) = (Rig::new([group("g", small())]), &mut request("batch", ATOMIC, 1));
    assert_eq!(rig.advance_request(batch), "Provisioned False FailedToCreatePods");
    rig.world.advance("61s");
    assert_eq!(rig.advance_request(batch), "Failed True FailedToCreatePods");
}

#[test]
fn a_check_orders_nothing_and_books_its_room_against_later_checks_for_ten_minutes() {
    let mut rig = with_workers();
    let (first, second) = (&mut request("batch", CHECK, 1), &mut request("second", CHECK, 1));
    assert_eq!(rig.join("a", small()).advance_request(first), "Provisioned True CapacityIsFound");
    assert_eq!(rig.advance_request(second), "Provisioned False CapacityIsNotFound");
    let once = &mut request("third", CHECK, 1).with("spec.parameters.noRetry", "true");
    assert_eq!(rig.advance_request(once), "Failed True CapacityIsNotFound");
    rig.world.advance("10m");
    assert_eq!(rig.advance_request(second), "Provisioned True CapacityIsFound");
    assert_eq!(rig.advance_request(first), "BookingExpired True CapacityReservationTimeExpired");
    assert_eq!(rig.groups[0].target, 1);
}

#[test]
fn its_pods_order_no_node_and_end_the_booking_once_they_are_scheduled() {
    for key in ["autoscaling.x-k8s.io", "cluster-autoscaler.kubernetes.io"] {
        let mut rig = with_workers();
        rig.pending(1, worker().annotated(&format!("{key}/consume-provisioning-request"), "batch"));
        assert!(
            rig.answer().contains("That request has ended or does not exist") && rig.groups[0].target == 0
        );
    }
    let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 2));
    rig.join("a", small()).join("b", small()).advance_request(batch);
    rig.world.add(consumer().named("w-0").running_on("a"));
    assert_eq!(rig.advance_request(batch), "Provisioned True CapacityIsProvisioned");
    rig.world.add(consumer().named("w-1").running_on("b"));
    assert_eq!(
        (&*rig.advance_request(batch), rig.groups[0].target),
        ("BookingExpired True CapacityBookingConsumed", 2)
    );
}

#[test]
fn booked_room_that_another_pod_takes_is_ordered_again() {
    let mut rig = with_workers();
    rig.join("a", small()).advance_request(&mut request("batch", ATOMIC, 1));
    assert_eq!(rig.fill("a").growth(), ["g 1->2"]);
}

#[test]
fn a_missing_machine_is_ordered_from_another_group_or_else_the_delivery_is_taken_back() {
    for (other_max, condition, taken_back) in [(1, "AwaitsNodes", None), (0, "CapacityIsNotFound", Some(2))] {
        let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 2));
        rig.advance_request(batch);
        rig.join("a", small()).pass();
        rig.groups.push(NodeGroup { max: other_max, ..group("h", small()) });
        rig.world.advance("16m");
        assert_eq!(rig.advance_request(batch), format!("Provisioned False {condition}"));
        assert_eq!([rig.groups[0].target, rig.groups[1].target], [1, other_max]);
        assert_eq!(rig.world.cluster.state().groups["g"].take_back.map(|it| it.nodes), taken_back);
    }
}

#[test]
fn the_room_of_a_pod_that_is_slow_to_stop_does_not_count() {
    for (seconds, expected) in [(30, "True CapacityIsFound"), (3000, "False CapacityIsNotFound")] {
        let mut rig = with_workers();
        let due = rig.world.now + jiff::SignedDuration::from_secs(seconds);
        rig.join("a", small())
            .world
            .add(worker().named("old").running_on("a").with("metadata.deletionTimestamp", due));
        assert_eq!(rig.advance_request(&mut request("batch", CHECK, 1)), format!("Provisioned {expected}"));
    }
}

#[test]
fn a_pod_that_suits_one_node_gets_it_before_a_larger_pod_that_suits_any() {
    let mut rig = with_workers();
    rig.join("a", small().labelled("disk", "ssd")).join("b", small());
    rig.world
        .add(pod_template("pinned", &pod("").requests("2", "1Gi").with("spec.nodeSelector.disk", "ssd")));
    let sets = "[{podTemplateRef: {name: worker}, count: 1}, {podTemplateRef: {name: pinned}, count: 1}]";
    assert_eq!(
        rig.advance_request(&mut request("batch", CHECK, 1).with_yaml("spec.podSets", sets)),
        "Provisioned True CapacityIsFound"
    );
}

#[test]
fn a_request_of_another_class_is_left_alone() {
    let mut rig = with_workers();
    assert_eq!(
        (&*rig.advance_request(&mut request("batch", "queued.example.com", 1)), rig.groups[0].target),
        ("", 0)
    );
}

#[test]
fn a_scheduled_pod_with_a_sidecar_counts_against_the_set_of_the_nearest_size() {
    let sets = "[{podTemplateRef: {name: launcher}, count: 1}, {podTemplateRef: {name: worker}, count: 2}]";
    let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 0).with_yaml("spec.podSets", sets));
    rig.world.add(pod_template("launcher", &pod("").requests("500m", "1Gi")));
    rig.advance_request(batch);
    assert_eq!(
        rig.join("a", small()).join("b", small()).advance_request(batch),
        "Provisioned True CapacityIsProvisioned"
    );
    rig.world.add(consumer().named("worker-0").requests("3100m", "1Gi").running_on("a"));
    assert_eq!(rig.growth(), NOTHING);
}

#[test]
fn no_node_is_ordered_for_pods_that_a_limit_range_would_refuse_and_a_booking_for_them_ends() {
    let range =
        || object("v1", "LimitRange", "small").with_yaml("spec.limits", "[{type: Container, max: {cpu: 2}}]");
    let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 1));
    rig.world.add(range());
    assert_eq!(
        (&*rig.advance_request(batch), rig.groups[0].target),
        ("Provisioned False FailedToCreatePods", 0)
    );

    let (mut rig, batch) = (with_workers(), &mut request("batch", ATOMIC, 1));
    rig.advance_request(batch);
    rig.join("a", small()).advance_request(batch);
    rig.world.add(range()).advance("2m");
    assert_eq!(rig.advance_request(batch), "BookingExpired True FailedToCreatePods");
}
