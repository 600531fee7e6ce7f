//! The API server cannot serve events.

use std::time::Duration;

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{deployment, machine_deployment, vpa},
        proxy::Handling,
        wait_until,
    },
};

#[test]
fn without_the_event_watches_it_turns_ready_sizes_pods_and_adds_nodes() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let proxy = bed.proxy();
    proxy.set_rule(|target| match target {
        _ if target.contains("FailedCreate") => Handling::Hang,
        _ if target.starts_with("/api/v1/events") => Handling::Refuse(403),
        _ => Handling::Forward,
    });
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    daemon.wait_for_log("Going on without these events");

    bed.create(&machine_deployment("workers", 1, "16", "64Gi"));
    bed.recommend(vpa("web", "Initial"), "app: {cpu: 12}");
    wait_until("the group", true, || daemon.metric("plimsoll_node_group_size") > 0.0);
    daemon.wait_for_passes("scaler", 1);
    bed.create(&deployment("web", 1, "100m", "50Mi"));
    assert_eq!(
        bed.wait_until_ready("web", 1)[0]["spec"]["containers"][0]["resources"]["requests"]["cpu"],
        "12"
    );
    assert_eq!(daemon.metric("plimsoll_cache_live"), 1.0);

    proxy.set_rule(|_| Handling::Forward);
    proxy.cut();
    let count = |is_watch: bool| {
        let requests = proxy.requests().into_iter().filter(|it| it.contains("reason%3DEvicted"));
        requests.filter(|it| it.contains("watch=true") == is_watch).count()
    };
    wait_until("the watch of evictions", true, || count(true) > 0);
    assert_eq!(count(false), 1, "only the first list scans all events");
}
