//! The room of CapacityBuffers and ProvisioningRequests.

use super::{consolidations::with_cheaper_group, *};
use crate::{
    cluster::spare_room_fixture::{buffer, pod_template, request},
    model::ProvisioningRequest,
};

impl Rig {
    fn keep_room(&mut self, count: u32, cpu: &str) -> &mut Self {
        self.world.add(pod_template("worker", &pod("").requests(cpu, "1Gi")));
        self.world.add(buffer("spare", &format!("{{podTemplateRef: {{name: worker}}, replicas: {count}}}")));
        self
    }

    /// The group's size once the removals that can begin have ended.
    fn nodes_left(&mut self) -> usize {
        (0..8).for_each(|_| drop(self.pass()));
        self.world.cluster.nodes().count() - self.removed.len()
    }
}

#[test]
fn as_many_empty_nodes_stay_as_the_buffer_needs() {
    for (count, expected) in [(0, 0), (2, 1), (3, 2)] {
        let mut rig = Rig::new(&["a", "b", "c"], "");
        assert_eq!(rig.keep_room(count, "2").outlook().0, expected);
        assert_eq!(rig.nodes_left(), expected);
    }
    let mut rig = Rig::new(&["a"], "");
    assert_eq!(rig.keep_room(1, "2").message("a"), "its room is needed by the CapacityBuffer shop/spare");
}

#[test]
fn no_pod_is_moved_into_the_buffers_room() {
    for (count, is_kept) in [(0, false), (3, true)] {
        let mut rig = two_nodes("");
        let decision = rig
            .app("web", "900m", &["a"])
            .keep_room(count, "1")
            .pass()
            .verdicts
            .remove("a")
            .unwrap()
            .decision;
        assert_eq!(matches!(decision, NodeDecision::Stays(KeepReason::KeptFor(_))), is_kept, "{decision}");
    }
}

#[test]
fn large_placeholders_that_follow_a_small_one_keep_their_nodes() {
    let mut rig = Rig::new(&["a", "b", "c"], "");
    ["a", "b", "c"].iter().for_each(|name| _ = rig.world.add(member(name).with("metadata.labels.zone", "z")));
    let term = "[{topologyKey: zone, labelSelector: {matchLabels: {role: leader}}}]";
    let follower = pod("")
        .requests("3", "1Gi")
        .with_yaml("spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution", term);
    rig.keep_room(2, "3").world.add(pod_template("worker", &follower));
    rig.world.add(pod_template("leader", &small().with("metadata.labels.role", "leader")));
    rig.world.add(buffer("lead", "{podTemplateRef: {name: leader}, replicas: 1}"));
    assert_eq!(rig.nodes_left(), 2);
}

#[test]
fn a_consolidation_buys_room_for_the_buffer_too() {
    let mut rig = with_cheaper_group("0.4", "");
    rig.other_groups[0].declared.capacity =
        serde_json::from_value(json!({"cpu": "3200m", "memory": "16Gi"})).unwrap();
    assert_eq!(rig.keep_room(2, "1").ordered(), 3);
}

#[test]
fn the_forecast_shows_what_each_buffer_costs() {
    let mut rig = two_nodes("");
    rig.group.prices.annotated = Some("1".into());
    rig.keep_room(3, "2").world.add(buffer("more", "{podTemplateRef: {name: worker}, replicas: 1}"));
    let World { cluster, settings, now, .. } = &rig.world;
    let outlook = Outlook::of(cluster, settings, &rig.listing().groups, &[], false, *now);
    let costs = Vec::from_iter(outlook.obstacles.iter().map(|it| (&*it.subject, it.cost.get())));
    assert_eq!(outlook.after().nodes, 3);
    assert_eq!(costs, [("CapacityBuffer/shop/spare", 1.5), ("CapacityBuffer/shop/more", 0.5)]);
}

#[test]
fn booked_nodes_stay_through_a_change_of_leader_until_the_booking_ends() {
    let mut rig = Rig::new(&["a", "b", "c"], "");
    let provisioned = json!([{"type": "Provisioned", "status": "True", "lastTransitionTime": rig.world.now}]);
    let batch =
        request("batch", ProvisioningRequest::CHECK_CAPACITY, 2).with("status.conditions", provisioned);
    rig.world.add(pod_template("worker", &pod("").requests("3", "1Gi"))).add(batch);
    rig.change_leader();
    rig.world.advance("9m");
    assert_eq!(rig.labels().iter().filter(|label| **label == "Draining").count(), 1);
    rig.world.advance("1m");
    assert!(["a", "b", "c"].iter().all(|node| !rig.message(node).contains("ProvisioningRequest")));
}

#[test]
fn only_the_unused_nodes_of_a_partial_delivery_are_taken_back_even_with_scale_down_off() {
    let mut rig = Rig::new(&["old"], "enabled: false, unneededTime: 1h");
    rig.world.add(pod_template("worker", &pod("").requests("3", "1Gi")));
    rig.world.add(request("batch", ProvisioningRequest::ATOMIC_SCALE_UP, 4));
    rig.pass();
    assert_eq!(rig.group.target, 4);
    for name in ["unused", "used"] {
        rig.world.add(member(name).with("metadata.creationTimestamp", rig.world.now));
        rig.group.instances.push(Instance {
            id: name.into(),
            node: Some(name.into()),
            ..Instance::default()
        });
    }
    rig.app("web", "100m", &["used"]).pass();
    rig.world.advance("16m");
    rig.nodes_left();
    rig.world.add(member("by-hand").with("metadata.creationTimestamp", rig.world.now));
    rig.group.instances.push(Instance {
        id: "by-hand".into(),
        node: Some("by-hand".into()),
        ..Instance::default()
    });
    rig.group.target += 1;
    rig.nodes_left();
    assert_eq!(rig.removed, ["unused"]);
}

#[test]
fn a_buffer_that_spreads_over_hosts_keeps_only_the_nodes_that_it_fills() {
    let spread = "[{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: w}}}]";
    let worker = small().with("metadata.labels.app", "w").with_yaml("spec.topologySpreadConstraints", spread);
    let mut rig = Rig::new(&["a", "b", "c"], "");
    for name in ["a", "b", "c"] {
        rig.world.add(member(name).with("metadata.labels", json!({"kubernetes.io/hostname": name})));
    }
    rig.keep_room(3, "100m").world.add(pod_template("worker", &worker));
    assert_eq!(rig.nodes_left(), 1);
}

#[test]
fn a_bookings_pending_pods_keep_no_more_nodes_than_the_booking() {
    let mut rig = Rig::new(&["a", "b", "c"], "");
    let provisioned = json!([{"type": "Provisioned", "status": "True", "lastTransitionTime": rig.world.now}]);
    let worker = pod("").requests("3", "1Gi");
    rig.world
        .add(request("batch", ProvisioningRequest::CHECK_CAPACITY, 1).with("status.conditions", provisioned));
    rig.world.add(pod_template("worker", &worker));
    rig.world.add(worker.named("w").annotated("autoscaling.x-k8s.io/consume-provisioning-request", "batch"));
    assert_eq!(rig.nodes_left(), 1);
}
