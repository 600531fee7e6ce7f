use super::*;

#[test]
fn eviction_requirements_are_honoured() {
    let only = |change| {
        let requirement = format!("[{{resources: [cpu], changeRequirement: {change}}}]");
        outcomes(&web(2, starved().with_yaml("spec.updatePolicy.evictionRequirements", &requirement)))
    };
    assert_eq!(only("TargetLowerThanRequests"), ["EvictionRequirements"; 2]);
    assert_eq!(only("TargetHigherThanRequests"), ["evict", "Budget"]);
}

#[test]
fn eviction_requirements_do_not_stop_a_resize() {
    let requirement = "[{resources: [cpu], changeRequirement: TargetLowerThanRequests}]";
    let autoscaler =
        starved().mode("InPlaceOrRecreate").with_yaml("spec.updatePolicy.evictionRequirements", requirement);
    let mut world = web(2, autoscaler);
    assert_eq!(outcomes(&world), ["resize"; 2]);
    assert_eq!(outcomes(world.deployment_of("web", 2, &pod(""))), ["EvictionRequirements"; 2]);
}

#[test]
fn annotations_pause_a_workload_and_protect_a_pod() {
    let paused = |object: Draft, value| object.annotated("plimsoll.dev/paused", value);
    assert_eq!(outcomes(&web(2, paused(starved().mode("InPlace"), "yes"))), ["Paused"; 2]);
    assert_eq!(outcomes(&web(2, paused(starved(), "false"))), ["evict", "Budget"]);

    let mut world = web(2, starved());
    let set = object("apps/v1", "ReplicaSet", "web-1").with("spec.replicas", 2).owned_by("Deployment", "web");
    world.add(paused(set, "true")).add(replica("web-0", "100m").annotated("plimsoll.dev/protected", "true"));
    assert_eq!(outcomes(&world), ["Protected", "evict"], "a ReplicaSet keeps the copy of a lifted pause");
    assert_eq!(outcomes(world.add(paused(object("apps/v1", "Deployment", "web"), "true"))), ["Paused"; 2]);
}

#[test]
fn a_pod_that_is_not_safe_to_evict_can_still_be_resized() {
    let first = |mode| {
        let careful =
            replica("web-0", "100m").annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
        outcomes(web(2, starved().mode(mode)).add(careful))[0]
    };
    assert_eq!([first("Recreate"), first("InPlaceOrRecreate")], ["Protected", "resize"]);
}

#[test]
fn outside_its_windows_only_an_oom_kill_is_worth_a_disruption() {
    let settings = "updater: {timeZone: Asia/Tokyo, windows: [{days: [Thu], from: '19:00', to: '20:00'}]}";
    let mut world = web(2, vpa("web").recommends("app", "100m", "500Mi"));
    assert!(message(world.configure(settings), &Facts::default()).ends_with("Thu 2026-01-01 at 19:00 JST"));
    assert_eq!(outcomes(world.add(replica("web-1", "100m").killed_after(3))), ["OutsideWindow", "evict"]);
    assert_eq!(outcomes(world.advance("1h")), ["evict", "Budget"]);
    assert_eq!(outcomes(web(2, starved().mode("InPlace")).configure(settings)), ["resize"; 2]);
}

#[test]
fn a_jobs_pods_are_resized_but_evicted_only_with_evict_job_pods() {
    let job = |mode| {
        let mut world = web(0, starved().mode(mode).with("spec.targetRef.kind", "Job"));
        world.add(object("batch/v1", "Job", "web").with("spec.parallelism", 2));
        ["web-0", "web-1"]
            .iter()
            .for_each(|name| _ = world.add(replica(name, "100m").owned_by("Job", "web")));
        world
    };
    assert_eq!(
        [outcomes(&job("Recreate")), outcomes(&job("InPlaceOrRecreate"))],
        [["Job"; 2], ["resize"; 2]]
    );
    assert_eq!(outcomes(job("Recreate").configure("updater: {evictJobPods: true}")), ["evict", "Budget"]);
}

#[test]
fn only_an_eviction_needs_the_webhook() {
    let facts = Facts { webhook: WebhookProbe::Failed("it is down".into()), ..Facts::default() };
    assert_eq!(message(&web(2, starved()), &facts), "its replacement would not be sized: it is down");
    assert!(
        message(&web(2, starved().mode("InPlace")), &facts)
            .ends_with("It gets app cpu request 100m -> 587m.")
    );
}

#[test]
fn every_mark_against_eviction_is_honoured_and_named_also_in_a_rescue() {
    let message_of = |key, value, victim: fn(Draft) -> Draft| {
        let mut world = web(2, vpa("web").recommends("app", "100m", "500Mi"));
        world
            .add(victim(replica("web-0", "100m").annotated(key, value)))
            .add(replica("web-1", "100m").requests("100m", "500Mi"));
        message(world.advance("10m"), &Facts::default())
    };
    for (key, value) in [
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "on-completion"),
        ("karpenter.sh/do-not-disrupt", "true"),
        ("karpenter.sh/do-not-disrupt", "1h30m"),
        ("karpenter.sh/do-not-evict", "True"),
        ("descheduler.alpha.kubernetes.io/prefer-no-eviction", ""),
    ] {
        let expected = format!("it has the annotation {key}={value}");
        assert_eq!(message_of(key, value, |pod| pod), expected);
        assert_eq!(message_of(key, value, |pod| pod.unready().killed_after(1)), expected);
    }
    for (key, value) in [
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "true"),
        ("karpenter.sh/do-not-disrupt", "false"),
        ("karpenter.sh/do-not-disrupt", "10m"),
    ] {
        assert!(message_of(key, value, |pod| pod).contains("Its replacement should get"), "{key}={value}");
    }
}

#[test]
fn no_pod_is_evicted_unless_the_live_webhook_is_known_to_cover_it() {
    let mut world = web(2, starved());
    assert_eq!(outcomes(world.own_webhook("name: probe.plimsoll.dev")), ["WebhookUnreachable"; 2]);
    assert_eq!(outcomes(world.own_webhook("name: pods.plimsoll.dev")), ["evict", "Budget"]);
    world.own_webhook("name: pods.plimsoll.dev, matchConditions: [{name: a, expression: 'true'}]");
    assert!(message(&world, &Facts::default()).contains("has matchConditions"));
    world.add(replica("web-1", "100m").annotated(Pod::SEEN_AT_ADMISSION, "app"));
    assert_eq!(outcomes(&world), ["evict", "Budget"]);
}
