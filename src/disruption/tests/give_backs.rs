use super::*;

/// Four pods that were written with 100m and have grown to 500m, and a refused workload that lacks some of 1 core.
fn crowded(mode: &str, hard: &str, missing: u32) -> World {
    let mut world = web(4, vpa("web").recommends("app", "500m", "250Mi").mode(mode));
    (0..4).for_each(|at| _ = world.add(replica(&format!("web-{at}"), "500m").sized_from("100m")));
    let refusal = json!({"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "message": "pods \"api-x\" is forbidden: exceeded quota: team, requested: cpu=1"});
    let api = object("apps/v1", "ReplicaSet", "api")
        .with("spec.replicas", missing)
        .with("spec.template.spec", &pod("").requests("1", "0").0["spec"])
        .with("status.conditions", [refusal]);
    world.add(api).add(
        object("v1", "ResourceQuota", "team").with("status.hard.cpu", hard).with("status.used.cpu", "2"),
    );
    world
}

fn requests_after(world: &World) -> Vec<String> {
    let verdicts = pass(world, &mut seasoned(world), &Facts::default());
    let after = |it: &Verdict| {
        it.decision.as_ref().map_or("-".into(), |action| action.changes[0].to.unwrap().exact())
    };
    verdicts.iter().map(after).collect()
}

#[test]
fn grown_pods_give_back_equal_shares_in_place_until_the_refused_pod_fits() {
    for mode in ["InPlace", "Recreate", "Initial"] {
        assert_eq!(requests_after(&crowded(mode, "2200m", 1)), ["300m"; 4], "{mode}");
    }
    assert_eq!(requests_after(&crowded("InPlace", "2850m", 1)), ["400m", "400m", "-", "-"]);
    assert_eq!(requests_after(&crowded("Off", "2200m", 1)), ["-"; 4]);
}

#[test]
fn nothing_is_given_back_for_a_pod_that_would_be_refused_anyway() {
    assert_eq!(requests_after(&crowded("InPlace", "1300m", 1)), ["-"; 4]);
    assert_eq!(requests_after(&crowded("InPlace", "2200m", 9)), ["300m"; 4], "one of the nine fits");
}

#[test]
fn a_resize_that_is_under_way_counts_as_given() {
    let world = crowded("InPlace", "2850m", 1);
    let memory = &mut seasoned(&world);
    assert_eq!(next(&world, memory)[..2], ["resize"; 2]);
    assert!(!next(&world, memory).contains(&"resize"));
}

#[test]
fn without_in_place_resizes_only_as_many_are_evicted_as_it_takes() {
    let facts = Facts { resizing: ResizeSupport::None, ..Facts::default() };
    for (mode, expected) in [("Recreate", 1), ("Initial", 0)] {
        let world = crowded(mode, "2850m", 1);
        let outcomes = labels(&pass(&world, &mut seasoned(&world), &facts));
        assert_eq!(outcomes.iter().filter(|it| **it == "evict").count(), expected, "{outcomes:?}");
    }
}

#[test]
fn a_protected_pod_gives_nothing_and_the_others_give_more() {
    let mut world = crowded("InPlace", "2200m", 1);
    world.add(replica("web-0", "500m").sized_from("100m").annotated("plimsoll.dev/protected", "true"));
    assert_eq!(requests_after(&world), ["-", "200m", "200m", "200m"]);
}
