use std::{io::Write, thread, time::Duration};

use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Daemon, Testbed,
        objects::{deployment, object, vpa},
        proxy::Handling,
        wait_until,
    },
};

#[test]
fn new_pods_are_sized_and_annotated_even_the_first_of_a_new_replica_set() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let daemon = bed.start_daemon();
    let web = deployment("web", 1, "100m", "50Mi")
        .using("500m", "60Mi")
        .with("spec.template.spec.containers.0.resources.limits.cpu", "1");
    bed.create(&web);
    bed.create(&vpa("web", "Initial"));
    bed.wait_for_condition("web", "RecommendationProvided", "True");
    daemon.wait_for_passes("recommender", 1);

    bed.api.patch(&web.path(), json!({"spec": {"template": {"metadata": {"labels": {"revision": "2"}}}}}));
    wait_until("the revisions", ["2"], || {
        bed.pods("web").iter().map(|pod| pod["metadata"]["labels"]["revision"].clone()).collect::<Vec<_>>()
    });
    let pod = &bed.pods("web")[0];
    let resources = json!({"requests": {"cpu": "587m", "memory": "250Mi"}, "limits": {"cpu": "5870m"}});
    assert_eq!(pod["spec"]["containers"][0]["resources"], resources);
    let annotations = &pod["metadata"]["annotations"];
    assert_eq!(
        annotations["vpaUpdates"],
        "Pod resources updated by web: container 0: cpu request, memory request, cpu limit"
    );
    assert_eq!(annotations["vpaObservedContainers"], "app");
    assert_eq!(
        annotations["plimsoll.dev/original-resources"],
        r#"{"app":{"limits":{"cpu":"1"},"requests":{"cpu":"100m","memory":"50Mi"}}}"#
    );
}

#[test]
fn bad_requests_get_a_clear_answer_and_an_unreadable_pod_is_allowed() {
    let bed = Testbed::new();
    let daemon = bed.start_daemon();
    let post = |length: usize, body: &str| {
        let request = format!(
            "POST /mutate HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        Daemon::exchange(bed.dial_webhook(&daemon), &request).unwrap()
    };
    assert_eq!(post(2, "{}"), (400, "not an AdmissionReview: missing field `request`\n".into()));
    assert_eq!(post(8 << 20, ""), (413, "a review may be at most 7 MiB\n".into()));
    assert_eq!(post(100, "{"), (408, "the body took over 5s\n".into()));
    assert_eq!(
        Daemon::exchange(bed.dial_webhook(&daemon), "POST /mutate HT"),
        None,
        "a stalled client is dropped"
    );

    let request = json!({"uid": "7", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": {"spec": 1}});
    let review = json!({"request": request}).to_string();
    let (status, reply) = post(review.len(), &review);
    let reply: serde_json::Value = serde_json::from_str(&reply).unwrap();
    assert_eq!((status, &reply["response"]), (200, &json!({"uid": "7", "allowed": true})));
}

#[test]
fn a_burst_of_pods_costs_no_api_call_and_a_hung_webhook_stops_no_pod() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure("recommender: {interval: 1h}");
    // Any custom resource with /scale will do.
    let owner = bed.create(&object("cluster.x-k8s.io/v1beta1", "MachineSet", "web"));
    let target = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": "web"});
    bed.recommend(vpa("web", "Initial").with("spec.targetRef", &target), "{app: {cpu: 587m}}");
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    wait_until("the first pass", 1.0, || {
        daemon.metric("plimsoll_pass_duration_seconds_count{actor=\"recommender\"}")
    });

    let pod = object("v1", "Pod", "")
        .with("metadata.generateName", "web-")
        .with("metadata.ownerReferences", [&target])
        .with("metadata.ownerReferences.0.uid", &owner["metadata"]["uid"])
        .with("metadata.ownerReferences.0.controller", true)
        .with("spec", json!({"schedulerName": "none", "containers": [{"name": "app", "image": "app"}]}));
    let created_cpu = || bed.create(&pod)["spec"]["containers"][0]["resources"]["requests"]["cpu"].clone();
    let (before, began) = (proxy.requests().len(), std::time::Instant::now());
    thread::scope(|scope| {
        for _ in 0..50 {
            scope.spawn(|| (0..10).for_each(|_| assert_eq!(created_cpu(), "587m")));
        }
    });
    // The Lease, the certificate, the registration and the webhook's probe have timers of their own, and in
    // a burst the API server may close the watch of pods, which is then resumed.
    let mut calls = proxy.requests().split_off(before);
    let background =
        ["/leases/plimsoll", "/secrets/plimsoll-webhook-tls", "webhookconfigurations", "watch=true"];
    assert!(calls.len() < 250, "{} calls for 500 pods", calls.len());
    let probes = calls.extract_if(.., |call| call.contains("plimsoll-health-check")).count();
    assert!(probes as u64 <= 1 + began.elapsed().as_secs() / 3, "{probes} probes, at most one in 3 s");
    // The new size is one entry in the history of changes, which is saved on a timer, and one event.
    let saves = calls.extract_if(.., |call| call.contains("/plimsoll-history")).count();
    assert!(saves as u64 <= 3 + began.elapsed().as_secs(), "{saves} writes of the history");
    assert!(calls.extract_if(.., |call| call.contains("/events")).count() <= 2);
    calls.retain(|call| !background.iter().any(|it| call.contains(it)));
    assert_eq!(calls, [""; 0]);
    assert_eq!(bed.dry_run(&pod).unwrap()["spec"]["containers"][0]["resources"]["requests"]["cpu"], "587m");
    assert_eq!(
        daemon.metric("plimsoll_admissions_total{result=\"Patched\"}"),
        500.0,
        "a dry run leaves no trace"
    );

    // The kernel goes on accepting connections for a stopped process.
    daemon.signal("STOP");
    wait_until("the request", json!(null), created_cpu);
    bed.create(&vpa("faulty", "Off").with("spec.updatePolicy.minReplicas", 0));
}

#[test]
fn a_pod_whose_owner_the_cache_never_hears_of_passes_untouched_and_so_do_our_own() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let web = deployment("web", 0, "100m", "50Mi");
    bed.create(&web);
    bed.recommend(vpa("web", "Initial"), "{app: {cpu: 587m}}");
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    proxy.set_rule(
        |target| if target.contains("/replicasets") { Handling::Refuse(503) } else { Handling::Forward },
    );
    proxy.cut();
    daemon.wait_for_log("cannot watch ReplicaSet objects");

    bed.api.patch(
        &web.path(),
        json!({"spec": {"replicas": 1, "template": {"metadata": {"labels": {"revision": "2"}}}}}),
    );
    assert_eq!(
        bed.wait_until_ready("web", 1)[0]["spec"]["containers"][0]["resources"]["requests"]["cpu"],
        "100m"
    );
    let admissions = || daemon.metric("plimsoll_admissions_total");
    assert_eq!(daemon.metric("plimsoll_admissions_total{result=\"OwnerUnknown\"}"), admissions());

    let before = admissions();
    bed.kubectl(&["-n", "plimsoll", "scale", "deployment/plimsoll", "--replicas=1"]);
    bed.kubectl(&["-n", "plimsoll", "rollout", "status", "deployment/plimsoll", "--timeout=90s"]);
    assert!(before > 0.0 && admissions() == before);
}

#[test]
fn a_review_that_arrives_before_its_owner_waits_for_the_watch() {
    let bed = Testbed::new();
    let web = bed.create(&deployment("web", 0, "100m", "50Mi").with("spec.paused", true));
    bed.recommend(vpa("web", "Initial"), "{app: {cpu: 587m}}");
    let daemon = bed.start_daemon();
    let owned_by = |kind: &str, name: &str| json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": web["metadata"]["uid"], "controller": true}]);
    // A busy machine can take longer than the webhook waits, so there may be several tries.
    let mut names = (0..).map(|attempt| format!("web-{attempt}"));
    wait_until("a patch", true, || {
        let name = names.next().unwrap();
        let pod = object("v1", "Pod", "p").with("metadata.ownerReferences", owned_by("ReplicaSet", &name));
        let pod = pod.with("spec.containers", [json!({"name": "app"})]).0;
        let review =
            json!({"request": {"uid": "7", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": pod}})
                .to_string();
        let mut connection = bed.dial_webhook(&daemon);
        let head = format!(
            "POST /mutate HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {}",
            review.len()
        );
        write!(connection, "{head}\r\n\r\n{review}").and_then(|()| connection.flush()).unwrap();

        let set = deployment(&name, 0, "100m", "50Mi").with("kind", "ReplicaSet");
        let set =
            set.with("spec.selector.matchLabels.app", "web").with("spec.template.metadata.labels.app", "web");
        bed.create(&set.with("metadata.ownerReferences", owned_by("Deployment", "web")));
        Daemon::exchange(connection, "").unwrap().1.contains("JSONPatch")
    });
}
