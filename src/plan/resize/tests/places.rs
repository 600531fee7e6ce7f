use super::*;
use crate::{
    model::{Declared, Instance, NodeGroup},
    plan::scale_up,
};

/// Two replicas of 1 core that should have 3, on a full node, beside a group of 4-core nodes.
struct Rig {
    world: World,
    planner: Planner,
    group: NodeGroup,
}

impl Rig {
    fn new(mode: &str) -> Self {
        let mut world = web(0, vpa("web").mode(mode).recommends("app", "3", "250Mi"));
        world.configure("nodes: {clusterApi: {enabled: true}}").add(node("a", "4", "16Gi"));
        world.deployment("web", 2, "1", "250Mi").add(pod("hog").requests("2", "1Gi").running_on("a"));
        let capacity = serde_json::from_value(json!({"cpu": 4, "memory": "16Gi", "pods": 110})).unwrap();
        let declared = Declared { capacity, ..Declared::default() };
        let group = NodeGroup { id: "workers".into(), max: 9, declared, ..NodeGroup::default() };
        Self { planner: proven_planner(&world), world, group }
    }

    fn scale(&mut self) -> scale_up::Plan {
        self.planner.scale_up(&self.world, std::slice::from_mut(&mut self.group))
    }

    /// A pass of the scaler and one of the updater. Returns the group's size and the first verdict.
    fn round(&mut self) -> (u32, &'static str) {
        self.scale();
        (self.group.target, next(&self.world, &mut self.planner)[0])
    }

    fn join(&mut self, node: Draft) -> &mut Self {
        self.world.add(node.named("new").with("metadata.creationTimestamp", self.world.now));
        self.group.instances =
            vec![Instance { id: "new".into(), node: Some("new".into()), ..Instance::default() }];
        self
    }
}

fn worker() -> Draft {
    node("", "4", "16Gi")
}

#[test]
fn a_replacement_needs_a_place_that_no_other_can_take() {
    let mut world = web(4, starved());
    world.add(node("a", "900m", "4Gi"));
    assert_eq!(outcomes(&world), ["evict", "OthersFirst", "OthersFirst", "OthersFirst"]);
    world.add(node("b", "600m", "4Gi"));
    assert_eq!(outcomes(&world), ["evict", "evict", "Budget", "Budget"]);
    assert_eq!(outcomes(world.add(node("a", "800m", "4Gi")).add(node("b", "500m", "4Gi"))), ["NoPlace"; 4]);
}

#[test]
fn a_pending_pod_has_the_first_claim_to_freed_room() {
    let mut world = web(2, starved());
    world.add(node("a", "700m", "4Gi"));
    assert_eq!(outcomes(&world)[0], "evict");
    assert_eq!(outcomes(world.add(pod("early").requests("550m", "1Mi").unschedulable()))[0], "NoPlace");
    assert_eq!(outcomes(world.add(pod("early").requests("100m", "1Mi")))[0], "OthersFirst");
}

#[test]
fn a_pending_pod_that_could_not_use_the_freed_room_blocks_no_eviction() {
    let elsewhere = pod("early").requests("550m", "1Mi").with("spec.nodeSelector.pool", "gpu");
    for pending in [elsewhere, pod("early").requests("650m", "1Mi")] {
        let mut world = web(2, starved());
        assert_eq!(outcomes(world.add(node("a", "700m", "4Gi")).add(pending.unschedulable()))[0], "evict");
    }
}

#[test]
fn one_node_is_ordered_and_the_pod_goes_when_it_is_usable() {
    let mut rig = Rig::new("Recreate");
    assert_eq!(
        [rig.round(), rig.round(), rig.round()],
        [(0, "AwaitsNode"), (1, "AwaitsNode"), (1, "AwaitsNode")]
    );
    let starting =
        worker().with_yaml("spec.taints", "[{key: node.cilium.io/agent-not-ready, effect: NoSchedule}]");
    assert_eq!(rig.join(starting).round(), (1, "AwaitsNode"));
    assert_eq!(rig.join(worker()).round(), (1, "evict"));
    assert_eq!(rig.round(), (1, "Budget"));
}

#[test]
fn if_others_take_the_room_no_second_node_is_ordered_for_a_while() {
    let mut rig = Rig::new("Recreate");
    (0..2).for_each(|_| _ = rig.round());
    rig.join(worker()).world.add(pod("thief").requests("2", "1Gi").running_on("new"));
    assert_eq!([rig.round(), rig.round()], [(1, "RoomTaken"); 2]);
    rig.world.advance("10m");
    assert_eq!([rig.round(), rig.round()], [(1, "AwaitsNode"), (2, "AwaitsNode")]);
}

#[test]
fn if_no_node_can_come_the_pod_stays_and_is_told_why() {
    let mut rig = Rig::new("Recreate");
    rig.group.max = 0;
    assert_eq!([rig.round(), rig.round()], [(0, "AwaitsNode"), (0, "NoNodeCanCome")]);
    let verdicts = pass(&rig.world, &mut rig.planner, &Facts::default());
    assert!(verdicts[0].decision.as_ref().unwrap_err().to_string().contains("is at its maximum size (0)"));
}

#[test]
fn no_node_is_asked_for_a_pod_that_may_not_be_evicted() {
    let mut rig = Rig::new("Recreate");
    rig.world.add(vpa("web").recommends("app", "3", "250Mi").with("spec.updatePolicy.minReplicas", 3));
    assert_eq!([rig.round(), rig.round()], [(0, "TooFewReplicas"); 2]);
    let mut rig = Rig::new("InPlace");
    assert_eq!([rig.round(), rig.round()], [(0, "Capped"); 2]);
}

#[test]
fn decreases_go_first_but_do_not_hold_up_a_pending_pod() {
    let mut rig = Rig::new("Recreate");
    rig.world.cluster.remove(Kind::Pod, &Key::new("shop", "hog"));
    rig.world
        .deployment("zoo", 1, "2", "250Mi")
        .add(vpa("zoo").mode("InPlace").recommends("app", "100m", "250Mi"));
    rig.world.add(vpa("web").recommends("app", "2", "250Mi"));
    assert_eq!([rig.round(), rig.round()], [(0, "RoomBeingFreed"); 2]);
    rig.world.add(pod("late").requests("1", "1Gi").unschedulable());
    assert_eq!(rig.round().0, 1);
}

#[test]
fn no_node_is_ordered_for_room_that_a_predecessor_is_leaving() {
    let mut rig = Rig::new("Recreate");
    rig.world.add(replica("web-0", "1").with("metadata.deletionTimestamp", rig.world.now));
    rig.world.add(pod("web-9").requests("1", "250Mi").owned_by("ReplicaSet", "web-1").unschedulable());
    let plan = rig.scale();
    assert_eq!(plan.answers[0].1.to_string(), "pod will fit the existing node a once web-0 has terminated");
    rig.world.advance("1m");
    assert_eq!(
        (plan.scale_ups.len(), rig.scale().scale_ups.len()),
        (0, 1),
        "one that is stuck holds its room"
    );
}

#[test]
fn beside_another_autoscaler_pods_go_one_at_a_time_within_its_node_size() {
    let mut world = web(4, vpa("web").recommends("app", "9", "250Mi"));
    world.add(node("a", "1", "4Gi"));
    world.configure("nodes: {otherAutoscaler: {enabled: true, largestNode: {cpu: 8, memory: 8Gi}}}");
    assert!(message(&world, &Facts::default()).ends_with("100m -> 8."));
    let planner = &mut proven_planner(&world);
    assert_eq!(next(&world, planner), ["evict", "OthersFirst", "OthersFirst", "OthersFirst"]);
    world.add(
        pod("web-0")
            .requests("8", "250Mi")
            .with("metadata.uid", "new")
            .owned_by("ReplicaSet", "web-1")
            .unschedulable(),
    );
    assert_eq!(next(&world, planner)[1..], ["OthersFirst"; 3]);
}

#[test]
fn a_node_is_ordered_for_a_replacement_that_may_not_preempt_the_pods_in_its_way() {
    for (policy, expected) in [("PreemptLowerPriority", (0, "evict")), ("Never", (1, "AwaitsNode"))] {
        let mut rig = Rig::new("Recreate");
        let filler = pod("filler").requests("4", "1Gi").with("spec.priority", -100).running_on("b");
        rig.world.add(node("b", "4", "16Gi")).add(filler);
        rig.world.deployment_of(
            "web",
            2,
            &pod("").requests("1", "250Mi").with("spec.preemptionPolicy", policy),
        );
        let rounds = [rig.round(), rig.round()];
        assert!(rounds.contains(&expected), "{policy}: {rounds:?}");
    }
}

#[test]
fn a_pending_pod_competes_for_free_room_only_where_its_resource_claims_can_be_met() {
    for (gpus, expected) in [(0, "evict"), (1, "OthersFirst")] {
        let mut rig = Rig::new("Recreate");
        rig.world.claim_template("gpu", "{requests: [{name: r, exactly: {deviceClassName: gpu}}]}");
        rig.world.add(node("b", "3", "16Gi")).gpus("b", gpus, "a100");
        rig.world.add(pod("trainer").requests("100m", "250Mi").claiming("gpu").unschedulable());
        assert_eq!(rig.round(), (0, expected));
    }
}

#[test]
fn a_replacement_needs_room_for_the_quota_share_that_other_pods_are_about_to_free() {
    let outcome = |node_cpu| {
        let mut world = web(2, vpa("web").recommends("app", "2", "250Mi"));
        let leaving = pod("leaving").requests("5", "1Mi").with("metadata.deletionTimestamp", world.now);
        let quota = object("v1", "ResourceQuota", "team")
            .with("status", json!({"hard": {"cpu": "6200m"}, "used": {"cpu": "5200m"}}));
        world
            .add(node("a", node_cpu, "4Gi"))
            .add(node("b", "5", "4Gi"))
            .add(leaving.running_on("b"))
            .add(quota);
        outcomes(&world)[0]
    };
    assert_eq!([outcome("1500m"), outcome("2100m")], ["RoomBeingFreed", "evict"]);
}

#[test]
fn at_every_step_a_new_leader_orders_one_node_and_evicts_only_once_it_is_usable() {
    use crate::state::Step;
    for failover in [Step::OrderNode, Step::AwaitNode, Step::EvictPod] {
        let (mut rig, mut steps) = (Rig::new("Recreate"), Vec::new());
        rig.world.add(replica("web-1", "1").annotated("karpenter.sh/do-not-disrupt", "true"));
        // The node joins with its labels still missing, which only scale-up can tell.
        rig.group.declared.labels = [("pool", "workers")].into_iter().collect();
        let mut look = |rig: &mut Rig| {
            let step = rig.planner.state.replacements.values().next().unwrap().step;
            steps.push(step);
            if step == failover {
                rig.planner = restarted(&rig.world, &rig.planner);
            }
        };
        assert_eq!(rig.round(), (0, "AwaitsNode"));
        look(&mut rig);
        assert_eq!(rig.round(), (1, "AwaitsNode"));
        rig.join(worker());
        look(&mut rig);
        assert_eq!(next(&rig.world, &mut rig.planner)[0], "AwaitsNode");
        assert_eq!(rig.round(), (1, "AwaitsNode"));

        rig.join(worker().with("metadata.labels.pool", "workers")).scale();
        // The leader stops between deciding on the eviction and carrying it out.
        rig.planner.update_all(&rig.world, &Facts::default(), |_| Outcome::PodGone);
        look(&mut rig);
        assert_eq!(rig.round(), (1, "evict"));
        assert_eq!(steps, [Step::OrderNode, Step::AwaitNode, Step::EvictPod]);
        assert!(rig.planner.state.replacements.is_empty());
    }
}

#[test]
fn a_refusal_that_outlasts_its_operation_stays_the_reason() {
    let mut rig = Rig::new("Recreate");
    rig.group.max = 0;
    rig.round();
    for _ in 0..3 {
        rig.world.advance("1h");
        assert_eq!(rig.round(), (0, "NoNodeCanCome"));
    }
}

#[test]
fn a_pod_that_stays_pending_beside_free_room_holds_up_no_update_for_long() {
    let pending = pod("batch").requests("100m", "250Mi");
    for (pending, expected) in [
        (pending.clone().with("spec.schedulerName", "volcano"), (0, "evict")),
        (pending.unschedulable(), (1, "AwaitsNode")),
    ] {
        let mut rig = Rig::new("Recreate");
        rig.world.add(node("b", "3", "16Gi")).add(pending).advance("11m");
        let first = rig.round();
        assert_eq!(if first.1 == "evict" { first } else { rig.round() }, expected);
    }
}

#[test]
fn an_order_outlasts_an_outage_of_its_provider() {
    let mut rig = Rig::new("Recreate");
    (0..2).for_each(|_| _ = rig.round());
    rig.planner.scale_up(&rig.world, &mut []);
    assert_eq!(next(&rig.world, &mut rig.planner)[0], "AwaitsNode");
    assert_eq!(rig.round(), (1, "AwaitsNode"));
}

#[test]
fn a_stateful_sets_replacement_gets_no_more_than_was_planned_although_its_target_has_risen() {
    let of_the_set = |autoscaler: Draft| autoscaler.with("spec.targetRef.kind", "StatefulSet");
    let member = |name| replica(name, "100m").owned_by("StatefulSet", "web");
    let mut world = web(0, of_the_set(starved()));
    world.add(object("apps/v1", "StatefulSet", "web").with("spec.replicas", 2));
    world.add(member("web-0")).add(member("web-1"));
    let mut planner = planner_of(&world);
    assert_eq!(next(&world, &mut planner)[0], "evict");

    world.add(member("web-0").with("metadata.deletionTimestamp", world.now)).store(&planner.state);
    world.add(of_the_set(vpa("web").recommends("app", "3", "250Mi")));
    let cpu_of = |world: &World, name| {
        let spec = crate::sizing::Sizer::new(&world.cluster, &world.settings).admitted_spec(&world.pod(name));
        spec.demand().get(&crate::model::Resource::Cpu.into())
    };
    assert_eq!([cpu_of(&world, "web-0"), cpu_of(&world, "web-1")], [587, 3000]);

    let written_with =
        |cpu| member("web-0").with("metadata.deletionTimestamp", World::default().now).sized_from(cpu);
    assert_eq!(cpu_of(world.add(written_with("4")), "web-0"), 3000, "the template has been raised");
    let mut state = planner.state.clone();
    state.updates.record_of(&world.vpa("web")).reserved_room.get_mut("web-0").unwrap().written.cpu = 4000;
    assert_eq!(cpu_of(world.store(&state), "web-0"), 587, "the pod was written that large all along");

    let mut planner = restarted(&world, &planner);
    world.add(member("web-0").requests("587m", "250Mi").with("metadata.uid", "new"));
    assert_eq!(cpu_of(&world, "web-0"), 3000);
    pass(&world, &mut planner, &Facts::default());
    assert_eq!(planner.state.updates.reserved_room(&world.vpa("web").key, &"web-0".into()), None);
}
