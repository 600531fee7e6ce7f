//! Throttling, peaks and killed child processes, from the kubelets and from Prometheus.

use super::*;

const SETTINGS: &str =
    "sizing: {lowerLimitsAfter: 3s}\nupdater: {interval: 1s, canaryPeriod: 2s, minPodAge: 0s}\n";

fn with_recommender(more: &str) -> String {
    format!("{SETTINGS}recommender: {{interval: 1s, minHistory: 2s, {more}}}")
}

fn guaranteed(name: &str, cpu: &str, memory: &str, annotations: &str) -> Object {
    deployment(name, 2, cpu, memory).limited(cpu, memory).having("metadata.annotations", annotations)
}

#[test]
fn a_kubelet_is_trusted_only_as_told_and_gets_a_token_that_can_do_nothing_else() {
    let (daemon, bed) = start(&with_recommender(""));
    let cadvisor = bed.cadvisor(false);
    bed.serve_signals(&cadvisor, "node-1");
    bed.create(&guaranteed(
        "db",
        "1",
        "1000Mi",
        "{sandbox/cpu: 10m, sandbox/memory: 20Mi, sandbox/peak: 400Mi}",
    ));
    bed.create(&vpa("db", "InPlace"));
    let message = bed.wait_for_condition("db", "SignalsUnavailable", "True");
    assert!(
        message.contains("Node node-1") && message.contains("recommender.kubelet.insecureSkipVerify"),
        "{message}"
    );
    daemon.wait_for_passes("updater", 6);
    wait_for_memory_limits(&bed, "db", &[1000; 2]);
    assert!(cadvisor.callers().is_empty(), "the token went to a kubelet that is not trusted");

    bed.configure(&with_recommender("kubelet: {insecureSkipVerify: true}"));
    wait_for_memory_limits(&bed, "db", &[460; 2]);
    wait_for_cpu(&bed, "db", &["1"; 2]);
    assert!(!bed.vpa("db")["status"].to_string().contains("SignalsUnavailable"));
    let [(token, user)] = &Vec::from_iter(cadvisor.callers())[..] else { panic!() };
    assert_eq!(user.as_deref(), Some("system:serviceaccount:plimsoll:plimsoll-kubelet-reader"));
    assert!(!daemon.logged().contains(token));
    let rights = |account: &str| {
        let listed = bed.kubectl(&[
            "auth",
            "can-i",
            "--list",
            &format!("--as=system:serviceaccount:plimsoll:{account}"),
        ]);
        listed.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect::<Vec<_>>()
    };
    let (of_anyone, mut of_reader) = (rights("nobody"), rights("plimsoll-kubelet-reader"));
    of_reader.retain(|right| !of_anyone.contains(right));
    assert_eq!(of_reader, ["nodes/metrics"]);
    assert!(!rights("plimsoll").contains(&"nodes/proxy".into()));

    // A new pod gets the proven limit, and a new leader keeps it.
    drop(daemon);
    let daemon = bed.start_daemon();
    bed.api.patch(&small("db", 3).path(), json!({"spec": {"replicas": 3}}));
    daemon.wait_for_passes("updater", 2);
    wait_for_memory_limits(&bed, "db", &[460; 3]);
}

#[test]
fn a_throttled_container_and_one_whose_child_is_killed_grow_until_that_stops() {
    let (daemon, bed) = start(&with_recommender(""));
    bed.serve_signals(&bed.cadvisor(true), "node-1");
    let throttled = "{sandbox/cpu: 50m, sandbox/memory: 20Mi, sandbox/wants-cpu: 250m}";
    bed.create(&guaranteed("busy", "50m", "300Mi", throttled));
    bed.create(&guaranteed("capped", "50m", "300Mi", throttled));
    bed.create(&guaranteed(
        "parent",
        "50m",
        "400Mi",
        "{sandbox/cpu: 40m, sandbox/memory: 20Mi, sandbox/child-needs: 450Mi}",
    ));
    let at_most = json!([{"containerName": "app", "maxAllowed": {"cpu": "100m"}}]);
    bed.create(&vpa("capped", "InPlace").with("spec.resourcePolicy.containerPolicies", at_most));
    ["busy", "parent"].into_iter().for_each(|app| drop(bed.create(&vpa(app, "InPlace"))));

    let limits = |app, resource| {
        let limit = |pod: &Value| {
            thousandths(&pod["status"]["containerStatuses"][0]["resources"]["limits"][resource])
        };
        bed.pods(app).iter().map(limit).collect::<Vec<_>>()
    };
    let mebibyte = 1024.0 * 1024.0 * 1000.0;
    for (app, resource, range) in
        [("busy", "cpu", 250.0..=400.0), ("parent", "memory", 450.0 * mebibyte..=700.0 * mebibyte)]
    {
        let are_right = || limits(app, resource).iter().all(|limit| range.contains(limit));
        wait_until(&format!("{app} to grow"), true, are_right);
        daemon.wait_for_passes("signals", 6);
        assert!(are_right(), "{:?}", limits(app, resource));
    }
    bed.wait_for_event("ChildOomKilled", "The kernel has OOM-killed a process of app");
    bed.wait_for_event("InPlaceResizedByVPA", "app was throttled in");
    bed.wait_for_event("NotResized", "under a limit of 100m, and it gets no more");
    assert!(bed.plimsoll(&["explain", "deployment/parent"]).contains("OOM kills"));
}

#[test]
fn prometheus_supplies_the_signals_of_a_kubelet_that_cannot_be_read() {
    let bed = Testbed::new();
    let prometheus = bed.start_prometheus(&[]);
    let url = prometheus.url.clone();
    prometheus.admit(&[]);
    bed.configure(&with_recommender(&format!("prometheus: {{url: '{url}', insecureSkipVerify: true}}")));
    let _daemon = bed.start_daemon();
    let pods = run(&bed, &guaranteed("db", "1", "1000Mi", "{}"), vpa("db", "InPlace"), "{memory: 100Mi}");
    bed.create(&guaranteed("unseen", "1", "1000Mi", "{sandbox/cpu: 10m, sandbox/memory: 20Mi}"));
    bed.create(&vpa("unseen", "Off"));
    let message = bed.wait_for_condition("unseen", "SignalsUnavailable", "True");
    assert!(
        message.contains("no address for its kubelet") && message.contains("Prometheus does not supply"),
        "{message}"
    );

    pods.iter().for_each(|pod| {
        drop(bed.api.patch(&path_of(pod), json!({"metadata": {"annotations": {"sandbox/memory": "20Mi"}}})))
    });
    wait_for("the pods to shrink to their own peak", || {
        // Another cluster has a pod of the same name, which needs more.
        for (pod, uid, mebibytes) in
            pods.iter().flat_map(|pod| [(pod, text(&pod["metadata"]["uid"]), 400), (pod, "other", 800)])
        {
            let id = format!("/kubepods.slice/kubepods-pod{}.slice/a", uid.replace('-', "_"));
            let labels = [("container", "app"), ("pod", text(&pod["metadata"]["name"])), ("id", &id)];
            prometheus
                .record("container_memory_max_usage_bytes", &labels, &(0..0), |_| f64::from(mebibytes << 20));
            prometheus.record("container_memory_cache", &labels, &(0..0), |_| 0.0);
        }
        let limits =
            bed.pods("db").iter().map(|pod| memory_limit(&pod["spec"]["containers"][0])).collect::<Vec<_>>();
        (limits == [460; 2]).then_some(()).ok_or(limits)
    });
}
