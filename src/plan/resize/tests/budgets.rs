use super::*;

#[test]
fn evicts_within_the_tolerance() {
    assert_eq!(outcomes(&web(2, starved())), ["evict", "Budget"]);
    assert_eq!(outcomes(&web(5, starved())), ["evict", "evict", "Budget", "Budget", "Budget"]);
    assert_eq!(
        outcomes(web(3, starved()).configure("updater: {evictionTolerance: 0}")),
        ["evict", "Budget", "Budget"]
    );
}

#[test]
fn the_next_pod_waits_until_the_replacement_is_ready() {
    let mut world = web(2, starved());
    let replacement = pod("web-0").requests("587m", "250Mi").owned_by("ReplicaSet", "web-1").running_on("a");
    world.add(replacement.clone().with("status.conditions.0.status", "False"));
    assert_eq!(outcomes(&world), ["RightSize", "Budget"]);
    world.add(replacement);
    assert_eq!(outcomes(&world), ["RightSize", "evict"]);
}

#[test]
fn spares_the_only_replica_unless_the_vpa_says_otherwise() {
    assert_eq!(outcomes(&web(1, starved())), ["TooFewReplicas"]);
    assert_eq!(outcomes(&web(1, starved().with("spec.updatePolicy.minReplicas", 1))), ["evict"]);
}

#[test]
fn a_rollout_is_left_to_finish() {
    let mut world = web(2, starved());
    world.add(object("apps/v1", "ReplicaSet", "web-2").owned_by("Deployment", "web"));
    world.add(pod("web-new").requests("587m", "250Mi").owned_by("ReplicaSet", "web-2").running_on("a"));
    assert_eq!(outcomes(&world), ["Rollout", "Rollout", "RightSize"]);
}

#[test]
fn a_stateful_sets_rollout_and_min_ready_seconds_are_respected() {
    let with_status = |status| {
        let mut world = web(0, starved().with("spec.targetRef.kind", "StatefulSet"));
        let set =
            object("apps/v1", "StatefulSet", "web").with_yaml("spec", "{replicas: 2, minReadySeconds: 60}");
        world.add(set.with_yaml("status", status));
        for name in ["web-0", "web-1"] {
            world.add(pod(name).requests("100m", "250Mi").owned_by("StatefulSet", "web").running_on("a"));
        }
        outcomes(&world)
    };
    assert_eq!(with_status("{replicas: 2, updatedReplicas: 1, availableReplicas: 2}"), ["Rollout"; 2]);
    assert_eq!(with_status("{replicas: 2, updatedReplicas: 2, availableReplicas: 1}"), ["Budget"; 2]);
    assert_eq!(with_status("{replicas: 2, updatedReplicas: 2, availableReplicas: 2}"), ["evict", "Budget"]);
}

#[test]
fn an_eviction_that_the_cache_does_not_show_yet_counts_against_the_budget() {
    let world = web(2, starved());
    let planner = &mut proven_planner(&world);
    assert_eq!([next(&world, planner), next(&world, planner)], [&["evict", "Budget"][..], &["Budget"]]);
}

#[test]
fn without_a_rollout_under_way_only_the_outdated_pods_are_spared() {
    let mut world = web(0, starved().with("spec.targetRef.kind", "StatefulSet"));
    let set = object("apps/v1", "StatefulSet", "web")
        .with_yaml("spec", "{replicas: 2, updateStrategy: {type: OnDelete}}");
    world.add(set.with_yaml("status", "{replicas: 2, updatedReplicas: 1, updateRevision: new}"));
    for (name, revision) in [("web-0", "old"), ("web-1", "new")] {
        let member = replica(name, "100m").owned_by("StatefulSet", "web");
        world.add(member.with("metadata.labels.controller-revision-hash", revision));
    }
    assert_eq!(outcomes(&world), ["OutdatedRevision", "evict"]);
}

#[test]
fn a_custom_resource_has_one_budget_across_its_replica_sets() {
    let target = json!({"apiVersion": "example.com/v1", "kind": "Rollout", "name": "web"});
    let mut world = web(2, starved().with("spec.targetRef", target));
    let set = |name| {
        let set = object("apps/v1", "ReplicaSet", name).with("spec.replicas", 2).owned_by("Rollout", "web");
        set.with("metadata.ownerReferences.0.apiVersion", "example.com/v1")
    };
    assert_eq!(outcomes(world.add(set("web-1"))), ["evict", "Budget"]);
    world.add(set("web-2")).add(replica("web-9", "100m").owned_by("ReplicaSet", "web-2"));
    assert_eq!(outcomes(&world), ["Rollout"; 3]);
}

#[test]
fn oom_killed_pods_that_are_down_need_no_budget_even_in_a_stalled_rollout() {
    let mut world = web(3, vpa("web").recommends("app", "100m", "500Mi"));
    world.configure("updater: {windows: [{from: '01:00', to: '02:00'}], maxDisruptions: 1}");
    world.add(object("apps/v1", "ReplicaSet", "web-2").owned_by("Deployment", "web"));
    for name in ["web-1", "web-2"] {
        world.add(replica(name, "100m").owned_by("ReplicaSet", "web-2").unready().killed_after(3));
    }
    assert_eq!(outcomes(&world), ["OutsideWindow", "evict", "evict"]);
}

#[test]
fn a_disruption_budget_is_spent_before_its_status_shows_it() {
    let budget = |name, allowed| {
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 6, "desiredHealthy": 6 - allowed});
        object("policy/v1", "PodDisruptionBudget", name)
            .with("spec.selector", json!({}))
            .with("status", status)
    };
    let mut world = web(6, starved());
    let planner = &mut proven_planner(world.add(budget("one", 1)));
    assert_eq!(next(&world, planner)[..2], ["evict", "PodDisruptionBudget"]);
    assert_eq!(next(&world, planner), ["PodDisruptionBudget"; 5]);
    assert!(
        message(world.add(budget("one", 0)), &Facts::default()).ends_with("it needs 6 healthy and has 6")
    );
    assert!(message(world.add(budget("two", 3)), &Facts::default()).contains("one, two all select it"));
}

#[test]
fn max_disruptions_holds_across_a_restart() {
    let mut world = web(2, starved());
    world.configure("updater: {maxDisruptions: 1}").deployment("zoo", 2, "100m", "250Mi");
    let planner = &mut proven_planner(world.add(vpa("zoo").recommends("app", "500m", "250Mi")));
    assert_eq!(next(&world, planner), ["evict", "Budget", "MaxDisruptions", "MaxDisruptions"]);

    let replacement = replica("web-0", "587m").with("metadata.uid", "new");
    world.add(replacement.clone().unready());
    let planner = &mut restarted(&world, planner);
    assert_eq!(next(&world, planner), ["RightSize", "Budget", "MaxDisruptions", "MaxDisruptions"]);
    assert_eq!(next(world.add(replacement), planner)[1], "evict");
}

#[test]
fn evictions_and_resizes_have_a_rate_limit_each() {
    let limited = |mode, burst| {
        let mut world = web(4, starved().mode(mode));
        world.configure(&format!("updater: {{rateLimit: {{perSecond: 0.1, burst: {burst}}}}}"));
        let planner = &mut proven_planner(&world);
        [next(&world, planner), next(world.advance("9s"), planner), next(world.advance("1s"), planner)]
    };
    assert_eq!(
        limited("Recreate", 1),
        [
            &["evict", "RateLimit", "RateLimit", "RateLimit"][..],
            &["RateLimit"; 3],
            &["evict", "Budget", "Budget"]
        ]
    );
    assert_eq!(limited("InPlace", 2)[0], ["resize", "resize", "RateLimit", "RateLimit"]);
}

#[test]
fn a_replacement_must_fit_the_quota_beside_the_old_pod_but_a_resize_need_not() {
    let full = |mode| {
        let mut world = web(2, starved().mode(mode));
        world.add(
            object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {pods: 2}, used: {pods: 2}}"),
        );
        world
    };
    assert_eq!(
        [outcomes(&full("Recreate")), outcomes(&full("InPlaceOrRecreate"))],
        [["QuotaFull"; 2], ["resize"; 2]]
    );
    assert!(message(&full("Recreate"), &Facts::default()).contains("ResourceQuota q is 1 short of pods"));
}

#[test]
fn an_ordered_stateful_set_loses_no_pod_that_it_would_not_recreate() {
    let set = |spec: &str, down: usize| {
        let mut world =
            web(0, vpa("web").recommends("app", "100m", "500Mi").with("spec.targetRef.kind", "StatefulSet"));
        let set =
            object("apps/v1", "StatefulSet", "web").with_yaml("spec", &format!("{{replicas: 4, {spec}}}"));
        world.add(set.with_yaml("status", "{replicas: 4, updatedReplicas: 4}"));
        for at in (0..4).rev() {
            let member = replica(&format!("web-{at}"), "100m").owned_by("StatefulSet", "web");
            let protected = member.clone().unready().annotated("plimsoll.dev/protected", "true");
            world.add(if at < down {
                member.unready().killed_after(1)
            } else if at == 0 {
                protected
            } else {
                member
            });
        }
        outcomes(&world)
    };
    assert_eq!(set("", 0), ["Protected", "EarlierOrdinal", "EarlierOrdinal", "EarlierOrdinal"]);
    assert_eq!(set("podManagementPolicy: Parallel", 0), ["Protected", "evict", "Budget", "Budget"]);
    assert_eq!(set("", 4), ["evict", "EarlierOrdinal", "EarlierOrdinal", "EarlierOrdinal"]);
}

#[test]
fn a_pod_below_a_partition_keeps_its_revision_and_so_may_be_evicted() {
    let mut world = web(0, starved().with("spec.targetRef.kind", "StatefulSet"));
    let spec = "{replicas: 2, updateStrategy: {rollingUpdate: {partition: 2}}}";
    let set = object("apps/v1", "StatefulSet", "web").with_yaml("spec", spec);
    world.add(set.with_yaml("status", "{replicas: 2, updateRevision: new}"));
    for name in ["web-0", "web-1"] {
        world.add(
            replica(name, "100m")
                .owned_by("StatefulSet", "web")
                .with("metadata.labels.controller-revision-hash", "old"),
        );
    }
    assert_eq!(outcomes(&world), ["evict", "Budget"]);
}

#[test]
fn when_all_pods_stay_unready_one_is_evicted_and_the_rest_are_reported_as_blocked() {
    let mut world = web(2, starved());
    world.add(replica("web-0", "100m").unready()).add(replica("web-1", "100m").unready());
    assert_eq!(outcomes(world.advance("9m")), ["Budget"; 2]);
    let verdicts = pass(world.advance("1m"), &mut proven_planner(&web(2, starved())), &Facts::default());
    let skip_reason = verdicts[1].decision.as_ref().unwrap_err();
    assert_eq!((labels(&verdicts), skip_reason.severity()), (vec!["evict", "Budget"], Severity::Blocked));
    assert!(skip_reason.to_string().ends_with("web-0 has long been unready"), "{skip_reason}");
}

#[test]
fn a_workload_that_has_no_pod_yet_has_the_first_claim_to_a_quota() {
    let mut world = web(2, starved());
    world.add(object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {pods: 3}, used: {pods: 2}}"));
    assert_eq!(outcomes(&world)[0], "evict");
    assert_eq!(outcomes(world.add(object("apps/v1", "ReplicaSet", "new"))), ["QuotaClaimed"; 2]);
}

/// A VPA for the custom resource `web`. With `replicas`, the resource has a `/scale` that reports that count.
fn custom_target(replicas: Option<u32>) -> World {
    let target = json!({"apiVersion": "example.com/v1", "kind": "Cluster", "name": "web"});
    let mut world = World::default();
    world.add(node("a", "64", "256Gi")).add(starved().with("spec.targetRef", target));
    let scale =
        replicas.map(|replicas| crate::model::Scale::Found { replicas, selector: "app=web".parse().ok() });
    world.cluster.set_scale(&world.vpa("web").target, scale.unwrap_or(crate::model::Scale::NotScalable));
    world
}

fn owned_by_custom(object: Draft, kind: &str) -> Draft {
    object
        .owned_by(kind, "web")
        .with("metadata.ownerReferences.0.apiVersion", "example.com/v1")
        .with("metadata.labels.app", "web")
}

#[test]
fn missing_pods_count_when_another_custom_resource_lies_between_the_target_and_its_pods() {
    let first = |wanted| {
        let mut world = custom_target(Some(wanted));
        for name in ["web-0", "web-1", "web-2"] {
            world.add(owned_by_custom(replica(name, "100m"), "PodSet"));
        }
        outcomes(&world)[0]
    };
    assert_eq!([first(3), first(5)], ["evict", "Budget"]);
}

#[test]
fn a_whole_workload_that_is_missing_below_the_target_counts() {
    let first = |wanted| {
        let mut world = custom_target(Some(wanted));
        let set = object("apps/v1", "StatefulSet", "east")
            .with("spec.replicas", 2)
            .with("spec.podManagementPolicy", "Parallel");
        world.add(owned_by_custom(set, "Cluster"));
        for name in ["east-0", "east-1"] {
            world.add(replica(name, "100m").owned_by("StatefulSet", "east"));
        }
        outcomes(&world)[0]
    };
    assert_eq!([first(2), first(4)], ["evict", "Budget"]);
}

#[test]
fn without_any_replica_count_an_evicted_pod_counts_until_it_is_replaced() {
    let mut world = custom_target(None);
    for name in ["web-0", "web-1", "web-2"] {
        world.add(owned_by_custom(replica(name, "100m"), "Cluster"));
    }
    let planner = &mut proven_planner(&world);
    assert_eq!(next(&world, planner), ["evict", "Budget", "Budget"]);
    world.cluster.remove(Kind::Pod, &Key::new("shop", "web-0"));
    assert_eq!(next(&world, planner), ["Budget"; 2]);
}
