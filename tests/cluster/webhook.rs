use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Daemon, Testbed,
        objects::{deployment, vpa},
        wait_until,
    },
};

#[test]
fn new_pods_are_sized_and_annotated_even_the_first_of_a_new_replica_set() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let daemon = bed.start_daemon();
    let web = deployment("web", 1, "100m", "50Mi")
        .using("500m", "40Mi")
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
        r#"{"app":{"cpu":{"limit":"1","request":"100m"},"memory":{"request":"50Mi"}}}"#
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
