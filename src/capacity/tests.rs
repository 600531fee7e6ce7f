use std::rc::Rc;

use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, World, node, object, pod},
    },
    fit::{Host, IncomingPod},
    model::Key,
    sizing::Sizer,
};

fn project(world: &World) -> Projection<'_> {
    let World { cluster, settings, now } = world;
    Projection::new(cluster, settings, &Sizer::new(cluster, settings), cluster.nodes().cloned(), *now)
}

fn incoming(world: &World, draft: Draft) -> Rc<IncomingPod> {
    IncomingPod::new(&world.cluster, serde_json::from_value(draft.0).unwrap()).into()
}

fn nodes_for(projection: &mut Projection, incoming: &IncomingPod) -> Vec<String> {
    projection.node_filter(incoming).fitting().map(|(_, host)| host.node.name.to_string()).collect()
}

#[test]
fn an_expendable_pod_is_in_the_way_only_of_a_pod_that_may_not_preempt() {
    let mut world = World::default();
    world
        .add(node("a", "4", "8Gi"))
        .add(pod("filler").requests("4", "1Gi").with("spec.priority", -100).running_on("a"));
    let ordinary = incoming(&world, pod("usual").requests("1", "1Gi"));
    let never_preempts =
        incoming(&world, pod("polite").requests("1", "1Gi").with("spec.preemptionPolicy", "Never"));
    let mut projection = project(&world);
    for _ in 0..2 {
        assert_eq!(nodes_for(&mut projection, &ordinary), ["a"]);
        assert_eq!(nodes_for(&mut projection, &never_preempts), [""; 0]);
        projection.what_if(|projection| {
            projection.remove(&world.pod("filler"));
            assert_eq!(
                [nodes_for(projection, &never_preempts), nodes_for(projection, &ordinary)],
                [["a"]; 2]
            );
        });
    }
}

#[test]
fn pods_move_all_together_or_not_at_all() {
    let mut world = World::default();
    world.add(node("a", "4", "8Gi")).add(node("b", "3", "8Gi")).deployment("web", 2, "2", "1Gi");
    let pods = [world.pod("web-0"), world.pod("web-1")];
    let moves = |count| {
        let replacement =
            |pod: &crate::model::Pod| IncomingPod::like(&world.cluster, pod, pod.spec.clone()).into();
        pods.iter().take(count).map(move |pod| Move {
            pod,
            replacement: replacement(pod),
            old_pod: OldPod::Stops,
        })
    };
    let mut projection = project(&world);
    projection.set_closed(0, true);
    let unplaced = projection.move_all(moves(2), Placing::FirstFit).err().unwrap();
    assert_eq!((&*unplaced.replacement.pod.key.name, &*unplaced.nearest.unwrap().0), ("web-1", "b"));
    assert_eq!(projection.hosts().iter().map(|host| host.pods().len()).collect::<Vec<_>>(), [2, 0]);
    assert_eq!(projection.move_all(moves(1), Placing::FirstFit).ok(), Some(vec![1]));
}

#[test]
fn a_node_that_is_rolled_back_is_no_longer_a_domain_to_spread_over() {
    let in_zone = |name| node(name, "4", "8Gi").with("metadata.labels.zone", name);
    let spread = "[{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule,
                    labelSelector: {matchLabels: {app: web}}}]";
    let replica =
        pod("").with("metadata.labels.app", "web").with_yaml("spec.topologySpreadConstraints", spread);
    let mut world = World::default();
    world.add(in_zone("a")).deployment_of("web", 1, &replica);
    let (next, mut projection) = (incoming(&world, replica.named("next")), project(&world));
    projection.what_if(|projection| {
        // What an inner trial commits, the outer one still rolls back.
        let added = Host::new(serde_json::from_value(in_zone("b").0).unwrap(), None);
        assert_eq!(projection.attempt(|projection| Ok::<_, ()>(projection.add_node(added))), Ok(1));
        assert_eq!(nodes_for(projection, &next), ["b"]);
    });
    assert_eq!(nodes_for(&mut projection, &next), ["a"]);
}

#[test]
fn a_missing_replica_is_expected_unless_its_controller_cannot_create_it() {
    let expected = |world: &World| {
        let World { cluster, settings, now } = world;
        let arrivals = Arrivals::of(cluster, settings, &Sizer::new(cluster, settings), *now);
        arrivals.all.iter().map(|arrival| arrival.count).sum::<usize>()
    };
    let mut world = World::default();
    world.add(node("a", "4", "8Gi")).deployment("web", 3, "1", "1Gi");
    world.cluster.remove(Kind::Pod, &Key::new("shop", "web-0"));
    assert_eq!(expected(&world), 1);
    let terminating = pod("web-1").owned_by("ReplicaSet", "web-1").running_on("a");
    assert_eq!(expected(world.add(terminating.with("metadata.deletionTimestamp", World::default().now))), 2);

    let mut world = World::default();
    let ordered = object("apps/v1", "StatefulSet", "db").with("spec.replicas", 3);
    assert_eq!(expected(world.add(ordered)), 1, "one ordinal at a time");
    let stuck =
        pod("db-0").owned_by("StatefulSet", "db").with("metadata.deletionTimestamp", "2026-01-01T08:00:00Z");
    let mut with_stuck_pod = World::default();
    assert_eq!(expected(with_stuck_pod.add(object("apps/v1", "StatefulSet", "db")).add(stuck)), 0);
    let refusal = object("v1", "Event", "e")
        .with("lastTimestamp", world.now)
        .with("involvedObject", json!({"kind": "StatefulSet", "name": "db"}));
    world.cluster.apply(Kind::FailedCreate, Kind::FailedCreate.decode(&refusal.0.to_string()).unwrap());
    assert_eq!(expected(&world), 0);
}
