//! Watches of different kinds deliver their events in any order.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Clone, Copy, Debug)]
enum Event {
    Vpa(bool),
    Deployment(bool),
    ReplicaSet(bool),
    /// `None` deletes it.
    Pod(usize, Option<&'static str>),
    Restart,
}

fn event() -> impl Strategy<Value = Event> {
    let exists = || prop::bool::weighted(0.75);
    let state = prop::sample::select(&["Pending", "Running", "Succeeded", "Failed", "Terminating"]);
    prop_oneof![
        exists().prop_map(Event::Vpa),
        exists().prop_map(Event::Deployment),
        exists().prop_map(Event::ReplicaSet),
        (0..2_usize, prop::option::of(state)).prop_map(|(index, state)| Event::Pod(index, state)),
        Just(Event::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The status is refreshed only when the cache marks the VPA dirty, as happens between full passes.
    #[test]
    fn no_pods_matched_holds_exactly_while_the_target_has_no_live_pod(events in prop::collection::vec(event(), 1..60)) {
        let mut rig = Rig { world: World::default(), histories: Histories::default() };
        let (mut controllers, mut live, mut dirty_seen) = ([false; 2], [false; 2], 0);
        for event in events {
            let (kind, name, object) = match event {
                Event::Vpa(exists) => (Kind::Vpa, "web", exists.then(|| vpa("web").with("metadata.uid", dirty_seen.to_string()))),
                Event::Deployment(exists) => {
                    controllers[0] = exists;
                    (Kind::Deployment, "web", exists.then(|| object("apps/v1", "Deployment", "web")))
                }
                Event::ReplicaSet(exists) => {
                    controllers[1] = exists;
                    let set = object("apps/v1", "ReplicaSet", "web-1").owned_by("Deployment", "web");
                    (Kind::ReplicaSet, "web-1", exists.then_some(set))
                }
                Event::Pod(index, state) => {
                    live[index] = matches!(state, Some("Pending" | "Running"));
                    let name = ["web-0", "web-1"][index];
                    let pod = state.map(|state| match (pod(name).owned_by("ReplicaSet", "web-1"), state) {
                        (pod, "Terminating") => pod.running_on("a").with("metadata.deletionTimestamp", rig.world.now),
                        (pod, phase) => pod.with("status.phase", phase),
                    });
                    (Kind::Pod, name, pod)
                }
                Event::Restart => {
                    (rig.histories, dirty_seen) = (Histories::default(), 0);
                    (Kind::Pod, "stranger", Some(pod("stranger").running_on("a")))
                }
            };
            match object {
                Some(object) => _ = rig.world.add(object),
                None => rig.world.cluster.remove(kind, &Key::new("shop", name)),
            }
            rig.run(1, "500m", "1Gi");

            let Some(known) = rig.world.cluster.vpa(&Key::new("shop", "web")).cloned() else { continue };
            if rig.world.cluster.dirty_vpas().since(dirty_seen).any(|key| *key == known.key) {
                rig.world.add(vpa("web").with("metadata.uid", &known.uid).with("status", rig.status()));
            }
            dirty_seen = rig.world.cluster.dirty_vpas().count();
            let has_pods = controllers == [true; 2] && live.contains(&true);
            prop_assert_eq!(rig.world.vpa("web").status.holds(Condition::NO_PODS_MATCHED), !has_pods);
        }
    }
}
