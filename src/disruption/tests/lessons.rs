use super::*;
use crate::{
    model::Mishap,
    sizing::{Sizer, Untouched},
};

/// As a successor would read it.
fn restarted(world: &World, memory: &Memory) -> Memory {
    Memory::recall(&world.cluster.with_updates(serde_json::from_value(json!(memory.updates)).unwrap()))
}

fn replace(world: &mut World, cpu: &str) {
    world.add(replica("web-0", cpu).with("metadata.uid", world.now.to_string() + cpu));
}

#[test]
fn one_pod_goes_first_and_the_rest_follow_its_success() {
    let mut world = web(4, starved());
    let memory = &mut Memory::recall(&world.cluster);
    assert_eq!(next(&world, memory), ["evict", "FirstOutcome", "FirstOutcome", "FirstOutcome"]);
    assert_eq!(next(&world, memory), ["FirstOutcome"; 3]);
    replace(&mut world, "587m");
    assert_eq!(next(&world, memory), ["RightSize", "evict", "evict", "Budget"]);
}

#[test]
fn a_replacement_at_the_old_size_pauses_evictions_ever_longer_across_restarts() {
    let mut world = web(2, starved());
    let mut memory = Memory::recall(&world.cluster);
    for almost in ["9m59s", "19m59s", "39m59s"] {
        assert_eq!(next(&world, &mut memory), ["evict", "Budget"]);
        replace(&mut world, "100m");
        for wait in ["0s", almost] {
            memory = restarted(world.advance(wait), &memory);
            assert_eq!(next(&world, &mut memory), ["CameBackUnchanged"; 2]);
        }
        world.advance("1s");
    }
}

#[test]
fn a_target_that_has_moved_back_is_not_blamed_on_admission() {
    let mut world = web(2, starved());
    let memory = &mut Memory::recall(&world.cluster);
    next(&world, memory);
    replace(world.add(vpa("web").recommends("app", "100m", "250Mi")), "100m");
    assert_eq!(next(&world, memory), ["RightSize"; 2]);
    assert_eq!(next(world.add(starved()), memory), ["evict", "Budget"]);
}

#[test]
fn pods_that_a_policy_refuses_are_left_as_written_until_the_vpa_is_edited() {
    let is_left_alone = |message: &str, edit: fn(Draft) -> Draft| {
        let mut world = web(2, starved());
        world.cluster.remove(Kind::Pod, &Key::new("shop", "web-1"));
        let report = object("v1", "Event", "e").with("message", message);
        let report = report.with("involvedObject", json!({"kind": "ReplicaSet", "name": "web-1"}));
        world.cluster.apply(Kind::FailedCreate, Kind::FailedCreate.decode(&report.0.to_string()).unwrap());
        let mut memory = Memory::recall(&world.cluster);
        memory.review(&world.cluster, &world.settings, world.now);
        world.advance("1m").add(edit(starved()));
        let cluster = restarted(&world, &memory).review(&world.cluster, &world.settings, world.now);
        matches!(
            Sizer::new(&cluster, &world.settings).size(&world.pod("web-0")),
            Err(Untouched::PodsRefused(_))
        )
    };
    let denial = "pods \"web-1\" is forbidden: ValidatingAdmissionPolicy 'small' denied request";
    assert!(is_left_alone(denial, |it| it));
    assert!(!is_left_alone(denial, |it| it.with("metadata.generation", 2)));
    assert!(!is_left_alone("pods \"web-1\" is forbidden: exceeded quota: q", |it| it));
    assert!(!is_left_alone("Internal error occurred: failed calling webhook", |it| it));
}

#[test]
fn no_pod_is_evicted_before_admission_has_heard_that_a_refusal_has_lapsed() {
    let mut world = web(2, starved());
    let memory = &mut seasoned(&world);
    let record = memory.updates.vpas.values_mut().next().unwrap();
    crate::disruption::lessons::pause(record, Mishap::PodsRefused, "denied".into(), world.now);
    world.cluster = world.cluster.with_updates(memory.updates.clone());
    assert_eq!(next(world.advance("1h"), memory), ["PodsRefused"; 2]);
    world.cluster = world.cluster.with_updates(memory.updates.clone());
    assert_eq!(next(&world, memory), ["evict", "Budget"]);
}

/// Minute by minute, what happens to `web-0`, whose resizes alone are refused with this code.
fn with_refusals(code: u16) -> Vec<&'static str> {
    let mut world = web(2, starved().mode("InPlaceOrRecreate"));
    let (mut memory, mut seen) = (seasoned(&world), Vec::new());
    for _ in 0..9 {
        let cluster = memory.review(&world.cluster, &world.settings, world.now);
        for verdict in plan(&cluster, &world.settings, &Facts::default(), world.now) {
            let is_first = &*verdict.pod.key.name == "web-0";
            seen.extend(labels(std::slice::from_ref(&verdict)).into_iter().filter(|_| is_first));
            match verdict.decision.as_ref().ok().filter(|it| !memory.is_refused(&verdict.vpa, it)) {
                Some(action) if is_first => {
                    memory.note_refusal(&verdict, action, (code, "denied"), world.now)
                }
                Some(action) => assert!(
                    world.add(replica("web-1", "587m")).cluster.pods().count() == 2
                        && action.patch().is_some()
                ),
                None => {}
            }
        }
        world.advance("1m");
    }
    assert!(code == 429 || world.pod("web-1").spec != world.pod("web-0").spec, "the sibling had its turn");
    seen
}

#[test]
fn a_refused_resize_becomes_an_eviction_only_when_it_has_lasted_and_only_for_that_pod() {
    let (tried, paused) = ("resize", "ResizeRefused");
    assert_eq!(with_refusals(403), [tried, tried, paused, tried, paused, paused, paused, tried, "evict"]);
    assert_eq!(with_refusals(429)[7..], [tried, paused]);
}

#[test]
fn what_is_published_is_bounded_and_keeps_what_others_act_on() {
    let mut updates = crate::model::Updates::default();
    for at in 0..100 {
        let mishap = if at == 99 { Mishap::PodsRefused } else { Mishap::EvictionRefused };
        let record = updates.vpas.entry(Key::new("shop", format!("v{at}"))).or_default();
        crate::disruption::lessons::pause(record, mishap, "x".repeat(500).into(), World::default().now);
    }
    let published = updates.within(5000);
    assert!(json!(published).to_string().len() < 5000 && published.vpas.len() > 5);
    assert!(published.pause(&Key::new("shop", "v99"), Mishap::PodsRefused).is_some());
}

#[test]
fn a_record_goes_once_it_holds_nothing() {
    let mut world = web(2, starved());
    let mut memory = seasoned(&world);
    memory.review(&world.cluster, &world.settings, world.now);
    assert_eq!(memory.updates.vpas.len(), 1);
    world.advance("1h");
    memory.review(&world.cluster, &world.settings, world.now);
    assert_eq!(memory.updates.vpas.len(), 0);
}
