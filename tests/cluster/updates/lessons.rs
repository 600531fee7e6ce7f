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

    bed.api.delete(registration);
    bed.wait_for_event("NotResized", "the MutatingWebhookConfiguration plimsoll does not exist");
    assert_eq!(daemon.metric("plimsoll_evictions_total"), 0.0);
    bed.kubectl(&["apply", "-f", "manifests/webhooks.yaml"]);
    bed.connect(&daemon);
    wait_for_cpu(&bed, "web", &["200m"; 2]);
    assert_eq!(evictions(&bed, "web"), 2);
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
    bed.create(&small("web", 4).using("2", "40Mi"));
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
