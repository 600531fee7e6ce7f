use super::*;

#[test]
fn a_pod_within_bounds_is_evicted_only_when_old_and_far_from_its_target() {
    let loose =
        |cpu| vpa("web").recommends("app", cpu, "250Mi").with(&format!("{BOUNDS}.lowerBound.cpu"), "50m");
    assert_eq!(outcomes(web(2, loose("110m")).advance("11h59m")), ["Young"; 2]);
    assert_eq!(outcomes(web(2, loose("110m")).advance("12h")), ["evict", "Budget"]);
    assert_eq!(outcomes(web(2, loose("109m")).advance("12h")), ["SmallChange"; 2]);
}

#[test]
fn a_pod_just_above_its_upper_bound_is_resized_but_not_evicted() {
    let outcome = |mode, cpu| {
        outcomes(&web(
            2,
            vpa("web")
                .mode(mode)
                .recommends("app", cpu, "250Mi")
                .with(&format!("{BOUNDS}.upperBound.cpu"), cpu),
        ))[0]
    };
    assert_eq!([outcome("Recreate", "93m"), outcome("InPlace", "93m")], ["SmallChange", "resize"]);
    assert_eq!(outcome("Recreate", "89m"), "evict");
}

#[test]
fn low_confidence_is_not_said_to_hold_a_shrunk_pod_at_its_written_size() {
    let outcome = |cpu| {
        let conditions = "[{type: LowConfidence, status: 'True'}]";
        let mut world =
            web(1, vpa("web").recommends("app", "100m", "250Mi").with_yaml("status.conditions", conditions));
        outcomes(world.add(replica("web-0", cpu).sized_from("1")))[0]
    };
    assert_eq!(["100m", "500m", "1"].map(outcome), ["RightSize", "LowConfidence", "Capped"]);
}

#[test]
fn a_pod_is_not_evicted_for_a_size_that_admission_cannot_give() {
    let mut world =
        web(2, vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "10350m", "1Gi"));
    world.deployment_of("web", 2, &pod("").requests("10", "1Gi").limits("10", "1Gi"));
    assert_eq!(outcomes(world.advance("100h")), ["Capped"; 2]);
}

#[test]
fn a_fraction_of_a_byte_causes_no_update() {
    let mut world = web(2, vpa("web").recommends("app", "100m", "1288490188800m"));
    assert_eq!(outcomes(world.deployment("web", 2, "100m", "1288490189")), ["RightSize"; 2]);
}

#[test]
fn a_well_sized_pod_is_not_evicted_into_a_full_quota() {
    let mut world = web(2, starved());
    let originals = r#"{"app": {"requests": {"cpu": "100m"}}}"#;
    let sized = pod("").requests("587m", "250Mi").annotated("plimsoll.dev/original-resources", originals);
    world.deployment_of("web", 2, &sized).advance("100h");
    world.add(
        object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {cpu: 1300m}, used: {cpu: 1174m}}"),
    );
    assert_eq!(outcomes(&world), ["WouldStarve"; 2]);
}

#[test]
fn a_startup_boost_causes_no_update() {
    let boost = "{cpu: {type: Factor, factor: 3}}";
    let mut world =
        web(2, vpa("web").recommends("app", "100m", "250Mi").with_yaml("spec.startupBoost", boost));
    assert_eq!(outcomes(world.advance("100h")), ["RightSize"; 2]);
}

#[test]
fn each_update_mode_uses_its_own_method() {
    for (mode, expected) in [
        ("Off", ["UpdateMode"; 2]),
        ("Initial", ["UpdateMode"; 2]),
        ("Recreate", ["evict", "Budget"]),
        ("Auto", ["evict", "Budget"]),
        ("InPlaceOrRecreate", ["resize"; 2]),
        ("InPlace", ["resize"; 2]),
    ] {
        assert_eq!(outcomes(&web(2, starved().mode(mode))), expected, "{mode}");
    }
}

#[test]
fn starved_pods_go_first_and_then_the_larger_difference() {
    let first = |sizes: [&str; 3]| {
        let mut world = web(3, starved());
        sizes.iter().enumerate().for_each(|(at, cpu)| _ = world.add(replica(&format!("web-{at}"), cpu)));
        outcomes(&world).iter().position(|it| *it == "evict")
    };
    assert_eq!([first(["8", "500m", "2"]), first(["2", "1", "8"])], [Some(1), Some(2)]);
}

#[test]
fn a_quick_oom_kill_causes_an_update_only_if_memory_would_grow() {
    let after = |seconds, memory, autoscaler: fn(Draft) -> Draft| {
        let within_bounds =
            vpa("web").recommends("app", "100m", memory).with(&format!("{BOUNDS}.lowerBound.memory"), 1);
        let mut world = web(2, autoscaler(within_bounds.with(&format!("{BOUNDS}.upperBound.memory"), "1Gi")));
        outcomes(world.add(replica("web-0", "100m").killed_after(seconds)))[0]
    };
    assert_eq!(after(599, "260Mi", |it| it), "evict");
    assert_eq!([after(600, "260Mi", |it| it), after(5, "240Mi", |it| it)], ["SmallChange"; 2]);
    assert_eq!(after(60, "260Mi", |it| it.with("spec.updatePolicy.evictAfterOOMSeconds", 30)), "SmallChange");
}

#[test]
fn a_pod_that_is_unschedulable_at_plimsolls_size_is_recreated_without_a_budget() {
    let stranded = |written: fn(Draft) -> Draft, target, mode| {
        let mut world = web(1, vpa("web").mode(mode).recommends("app", target, "250Mi"));
        let pending = pod("web-0").requests("6", "250Mi").owned_by("ReplicaSet", "web-1").unschedulable();
        outcomes(world.add(node("a", "4", "16Gi")).add(written(pending)))[0]
    };
    let ours = |it: Draft| it.sized_from("100m");
    // The second is capped at the node that is left.
    assert_eq!([stranded(ours, "1", "Recreate"), stranded(ours, "6", "Initial")], ["evict"; 2]);
    assert_eq!(stranded(|it| it, "1", "Recreate"), "Unscheduled");
    assert_eq!(stranded(ours, "1", "Off"), "UpdateMode");
}

#[test]
fn a_pending_pod_is_left_alone_if_it_fits_or_if_its_replacement_would_wait_as_well() {
    let mut world = web(1, vpa("web").recommends("app", "2", "250Mi"));
    world.add(
        pod("web-0")
            .requests("3", "250Mi")
            .sized_from("100m")
            .owned_by("ReplicaSet", "web-1")
            .unschedulable(),
    );
    assert_eq!(outcomes(&world), ["Unscheduled"]);
    assert_eq!(outcomes(world.add(pod("hog").requests("63", "1Gi").running_on("a"))), ["Unscheduled"]);
    assert_eq!(outcomes(world.add(pod("hog").requests("62", "1Gi").running_on("a"))), ["evict"]);
}
