//! Admission that does not do its part.

use super::*;

#[test]
fn nothing_is_evicted_while_the_api_server_does_not_reach_the_webhook() {
    let (daemon, bed) = start(FAST);
    let registration = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll";
    let mut webhooks = bed.api.get(registration)["webhooks"].take();
    webhooks
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["clientConfig"]["service"]["path"] = "/elsewhere".into());
    bed.api.patch(registration, json!({"webhooks": webhooks}));
    run(&bed, &small("web", 2), vpa("web", "Recreate"), "{cpu: 200m}");
    bed.wait_for_event("NotResized", "the API server does not reach plimsoll's webhook");

    bed.create(&small("idle", 1));
    bed.create(&vpa("idle", "Initial"));
    assert!(bed.wait_for_condition("idle", "WebhookUnreachable", "True").contains("any firewall"));
    assert!(daemon.scrape().contains("plimsoll_webhook_reachable 0"));

    bed.api.delete(registration);
    bed.wait_for_event("NotResized", "the MutatingWebhookConfiguration plimsoll does not exist");
    assert_eq!(daemon.metric("plimsoll_evictions_total"), 0.0);
    bed.kubectl(&["apply", "-f", "manifests/webhooks.yaml"]);
    bed.connect(&daemon);
    wait_for_cpu(&bed, "web", &["200m"; 2]);
    assert_eq!(evictions(&bed, "web"), 2);
    wait_until("the gauge", 1.0, || daemon.metric("plimsoll_webhook_reachable"));
    wait_until("the condition", false, || bed.vpa("idle").to_string().contains("WebhookUnreachable"));
}

#[test]
fn a_pod_that_the_webhooks_selectors_leave_out_is_not_evicted() {
    let (daemon, bed) = start(FAST);
    let registration = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll";
    let mut webhooks = bed.api.get(registration)["webhooks"].take();
    webhooks[0]["objectSelector"] =
        yaml("matchExpressions: [{key: app, operator: NotIn, values: [skipped]}]");
    bed.api.patch(registration, json!({"webhooks": webhooks}));
    for app in ["skipped", "web"] {
        bed.create(&small(app, 2).using("500m", "60Mi"));
        bed.wait_until_ready(app, 2);
        bed.create(&vpa(app, "Recreate"));
    }
    wait_for_cpu(&bed, "web", &["587m"; 2]);
    assert!(bed.wait_for_condition("skipped", "WebhookUnreachable", "True").contains("its objectSelector"));
    assert!(bed.wait_for_condition("skipped", "UpdateBlocked", "True").contains("would not be sized"));
    daemon.wait_for_passes("updater", 1);
    assert_eq!(evictions(&bed, "skipped"), 0);
}

#[test]
fn a_pod_that_started_while_the_webhook_was_away_grows_in_place_or_is_named() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let mut latest = Value::Null;
    for (app, mode) in [("grows", "InPlace"), ("named", "Initial")] {
        bed.recommend(vpa(app, mode), "app: {cpu: 200m}");
        let entry =
            yaml("{containerName: app, lowerBound: {cpu: 50m}, target: {cpu: 200m}, upperBound: {cpu: 1}}");
        let status = json!({"status": {"recommendation": {"containerRecommendations": [entry]}}});
        latest = bed.api.patch(&format!("{}/status", vpa(app, mode).path()), status);
    }
    let created: jiff::Timestamp = text(&latest["metadata"]["creationTimestamp"]).parse().unwrap();
    wait_until("the next second", true, || jiff::Timestamp::now().as_second() > created.as_second());
    for app in ["grows", "named"] {
        bed.create(&small(app, 1));
        wait_for_cpu(&bed, app, &["100m"]);
    }
    let _daemon = bed.start_daemon();
    wait_for_cpu(&bed, "grows", &["200m"]);
    bed.wait_for_event("NotResized", "it was created unsized");
    wait_for_cpu(&bed, "named", &["100m"]);
}

#[test]
fn a_refusal_for_another_cause_pauses_nothing() {
    let (daemon, bed) = start(FAST);
    let web = small("web", 2);
    let like_web = object("v1", "Pod", "p").with("spec", &web.0["spec"]["template"]["spec"]);
    let rule = "object.spec.containers.all(c, c.image.startsWith('registry/'))";
    forbid(&bed, ("CREATE", "pods"), rule, || bed.dry_run(&like_web).is_err());
    bed.recommend(vpa("web", "Recreate"), "app: {cpu: 200m}");
    daemon.wait_for_passes("updater", 1);
    bed.create(&web);
    wait_until("the end of the test", true, || {
        bed.stored("vpa").iter().any(|it| it["record"]["suspicions"][0]["cleared"].is_string())
    });

    bed.api.delete("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/house");
    wait_for_cpu(&bed, "web", &["200m"; 2]);
    assert_eq!((bed.events("PodsRefused").len(), evictions(&bed, "web")), (0, 0));
}

#[test]
fn while_a_policy_refuses_sized_pods_they_grow_in_place_and_are_rescued() {
    let (_daemon, bed) = start(FAST);
    let large = object("v1", "Pod", "large")
        .with("spec", &deployment("", 1, "2", "1Gi").0["spec"]["template"]["spec"]);
    let rule = "object.spec.containers.all(c, quantity(c.resources.requests.cpu).isLessThan(quantity('1')))";
    forbid(&bed, ("CREATE", "pods"), rule, || bed.dry_run(&large).is_err());
    run(&bed, &small("grows", 1), vpa("grows", "InPlace"), "{cpu: 2}");
    wait_for_cpu(&bed, "grows", &["2"]);
    bed.kubectl(&["scale", "deployment/grows", "--replicas=2"]);
    bed.wait_for_event("PodsRefused", "house rules");
    wait_for_cpu(&bed, "grows", &["2"; 2]);

    let killed = deployment("killed", 2, "100m", "64Mi")
        .having("spec.containers.0.resources.limits", "{memory: 64Mi}");
    run(&bed, &killed, vpa("killed", "Recreate"), "{cpu: 2, memory: 250Mi}");
    wait_until("the pauses", 2, || bed.events("PodsRefused").len());
    let victim = wait_for_memory_limits(&bed, "killed", &[64; 2]).remove(0);
    bed.api.patch(&path_of(&victim), json!({"metadata": {"annotations": {"sandbox/needs": "120Mi"}}}));
    wait_until("the rescue", true, || {
        let mut containers =
            bed.pods("killed").into_iter().map(|mut pod| pod["spec"]["containers"][0].take());
        containers.any(|it| memory_limit(&it) == 250 && it["resources"]["requests"]["cpu"] == "100m")
    });
}

#[test]
fn under_a_crd_without_a_status_subresource_a_pause_holds() {
    let (daemon, bed) = start(FAST);
    crate::migration::use_an_old_crd(&bed, true);
    bed.patch_every_pod("/spec/containers/0/resources/requests/cpu", "10m".into());
    bed.create(&deployment("web", 4, "10m", "250Mi").using("500m", "60Mi"));
    bed.wait_until_ready("web", 4);
    bed.create(&vpa("web", "Recreate"));
    wait_until("the pause", true, || {
        bed.wait_for_condition("web", "UpdateBlocked", "True").contains("at the old size")
    });
    daemon.wait_for_passes("updater", 5);
    assert_eq!(evictions(&bed, "web"), 1);
}

#[test]
fn when_a_later_webhook_resets_the_request_one_eviction_is_the_last_even_after_a_restart() {
    let (daemon, bed) = start(FAST);
    bed.patch_every_pod("/spec/containers/0/resources/requests/cpu", "100m".into());
    run(&bed, &small("web", 6), vpa("web", "Recreate"), "{cpu: 200m, memory: 100Mi}");
    bed.wait_for_event("NotResized", "was created at the old size");
    daemon.wait_for_passes("updater", 1);
    drop(daemon);

    let daemon = bed.start_daemon();
    wait_until("the pods that wait", 6.0, || {
        daemon.metric("plimsoll_updater_pods{reason=\"CameBackUnchanged\"}")
    });
    assert_eq!(evictions(&bed, "web"), 1);
}

#[test]
fn a_workload_whose_sized_pods_a_policy_refuses_is_left_alone_by_every_replica() {
    let (daemon, bed) = start(FAST);
    let large = object("v1", "Pod", "large")
        .with("spec", &deployment("", 1, "2", "1Gi").0["spec"]["template"]["spec"]);
    let rule = "object.spec.containers.all(c, quantity(c.resources.requests.cpu).isLessThan(quantity('1')))";
    forbid(&bed, ("CREATE", "pods"), rule, || bed.dry_run(&large).is_err());
    bed.create(&small("web", 4).using("2", "60Mi"));
    bed.wait_until_ready("web", 4);
    bed.create(&vpa("web", "Recreate"));
    let set = small("db", 2).with("kind", "StatefulSet");
    run(&bed, &set, vpa("db", "Recreate").with("spec.targetRef.kind", "StatefulSet"), "{cpu: 2}");
    wait_until("the refusals", 2, || {
        bed.events("PodsRefused").iter().filter(|it| it.contains("house rules")).count()
    });
    assert!(
        bed.wait_for_condition("web", "UpdateBlocked", "True").contains("ValidatingAdmissionPolicy 'house'")
    );
    wait_for_cpu(&bed, "web", &["100m"; 4]);
    wait_for_cpu(&bed, "db", &["100m"; 2]);

    // This one has learnt nothing itself, and its updater never runs.
    drop(daemon);
    bed.configure("updater: {interval: 1h}");
    let daemon = bed.start_daemon();
    bed.api.patch(&small("web", 4).path(), json!({"spec": {"replicas": 5}}));
    wait_for_cpu(&bed, "web", &["100m"; 5]);
    assert_eq!(daemon.metric("plimsoll_admissions_total{result=\"PodsRefused\"}"), 1.0);
    assert_eq!(["web", "db"].map(|app| evictions(&bed, app)), [1, 1]);

    bed.configure(FAST);
    let policy = yaml("[{containerName: '*', maxAllowed: {cpu: 900m}}]");
    bed.api
        .patch(&vpa("web", "Off").path(), json!({"spec": {"resourcePolicy": {"containerPolicies": policy}}}));
    wait_for_cpu(&bed, "web", &["900m"; 5]);
}

/// `PLIMSOLL_TEST_REFUSED` sets how many.
#[test]
fn every_one_of_many_refused_workloads_gets_its_pod() {
    let (daemon, bed) = start(FAST);
    let large = object("v1", "Pod", "large")
        .with("spec", &deployment("", 1, "2", "1Gi").0["spec"]["template"]["spec"]);
    let rule = "object.spec.containers.all(c, quantity(c.resources.requests.cpu).isLessThan(quantity('1')))";
    forbid(&bed, ("CREATE", "pods"), rule, || bed.dry_run(&large).is_err());
    let count = crate::test_setting("PLIMSOLL_TEST_REFUSED", 50) as usize;
    let names: Vec<_> = (0..count).map(|at| format!("app-{at}")).collect();
    crate::in_parallel(&names, |name| bed.recommend(vpa(name, "Initial"), "app: {cpu: 2}"));
    daemon.wait_for_passes("updater", 1);
    crate::in_parallel(&names, |name| bed.create(&small(name, 1).having("spec.schedulerName", "none")));
    wait_until("the pods", count, || bed.api.list(PODS).len());
    wait_until("the stored pauses", count, || {
        bed.stored("vpa").iter().filter(|it| it["record"]["pauses"]["PodsRefused"].is_object()).count()
    });
    assert_eq!(daemon.metric("plimsoll_state_saved"), 1.0);
}
