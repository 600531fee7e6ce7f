//! The pages say what is so, also when that is a fault.

use super::*;

fn started(settings: &str) -> (Daemon, Testbed) {
    let bed = Testbed::new();
    bed.configure(&format!("recommender: {{interval: 1s, minHistory: 0s}}\n{settings}"));
    (bed.start_daemon(), bed)
}

#[test]
fn both_replicas_name_what_holds_the_leader_back() {
    let (leader, bed) = started("updater: {interval: 1s, rateLimit: {perSecond: 0.0001, burst: 1}}");
    for app in ["first", "second"] {
        bed.create(&deployment(app, 2, "10m", "250Mi").using("500m", "60Mi"));
        bed.create(&vpa(app, "Recreate"));
    }
    let follower = bed.launch_beside(&bed.kubeconfig_of("plimsoll", "plimsoll"), &[]);
    for daemon in [&leader, &follower] {
        page_with(daemon, "/", "held by RateLimit");
        let page = page_with(daemon, "/explain?subject=deployment/default/second", "updater.rateLimit");
        assert!(!page.contains("That is done at the updater"), "{page}");
    }
}

#[test]
fn a_fault_of_the_whole_daemon_is_on_every_page() {
    let (daemon, bed) = started("updater: {interval: 1s}");
    bed.create(&deployment("web", 1, "587m", "250Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "InPlace"));
    page_with(&daemon, "/", "RightSize");
    bed.metrics.set_broken(true);
    bed.configure("dryrun: true");
    for path in ["/", "/pending", "/nodes", "/groups", "/actions", "/explain?subject=node/node-1"] {
        page_with(&daemon, path, "The metrics API cannot be read");
        page_with(&daemon, path, "not in force: dryrun: unknown key");
    }
    assert!(!page_with(&daemon, "/", "MetricsUnavailable").contains("RightSize"));
    let (status, page) = daemon.get(daemon.dashboard_port, "/no/such/page").unwrap();
    assert!(
        status == 404 && page.contains(r#"<base href="../../">"#) && page.contains("not in force"),
        "{page}"
    );
    page_with(&daemon, "/pending", "No pod is waiting for a node.");
}

#[test]
fn the_list_marks_each_vpa_that_does_not_do_what_it_seems_to() {
    let (daemon, bed) = started("updater: {interval: 1s}");
    let policy = |policy| ("spec.resourcePolicy.containerPolicies", json!([policy]));
    let cases = [
        ("typo", policy(json!({"containerName": "ap"})), "UnmatchedPolicy"),
        ("tight", policy(json!({"containerName": "*", "maxAllowed": {"cpu": "100m"}})), "raise maxAllowed"),
        ("other", ("spec.recommenders", json!([{"name": "defualt"}])), "remove spec.recommenders"),
    ];
    for (app, (field, value), mark) in cases {
        bed.create(&deployment(app, 1, "100m", "250Mi").using("500m", "60Mi"));
        bed.create(&vpa(app, "InPlace").with(field, value));
        page_with(&daemon, &format!("/?q={app}"), mark);
    }
    bed.create(&vpa("typo", "Off").with("metadata.name", "twin"));
    page_with(&daemon, "/?q=twin", ", VPA twin");
    bed.create(&vpa("absent", "Off"));
    let page = page_with(&daemon, "/explain?subject=vpa/default/absent", "check spec.targetRef");
    assert!(page.contains("which does not exist") && !page.contains("RecommendationProvided"), "{page}");
}

#[test]
fn each_pod_shows_its_own_size_and_a_kill_outlasts_its_pod() {
    let (daemon, bed) = started("updater: {interval: 1s}");
    let init = json!([{"name": "init", "image": "init", "resources": {"requests": {"cpu": "2"}}}]);
    bed.create(
        &deployment("web", 3, "100m", "250Mi")
            .using("50m", "60Mi")
            .with("spec.template.spec.initContainers", init),
    );
    bed.create(&vpa("web", "Off"));
    let name = text(&bed.wait_until_ready("web", 3)[0]["metadata"]["name"]).to_owned();
    let resize =
        json!({"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "777m"}}}]}});
    bed.kubectl(&["patch", "pod", &name, "--subresource=resize", "-p", &resize.to_string()]);
    page_with(&daemon, &format!("/explain?subject=pod/default/{name}"), "777m");
    page_with(&daemon, "/explain?subject=deployment/default/web", "The pods differ in size");
    page_with(&daemon, "/", "<strong>6</strong>");

    let container = json!({"name": "app", "image": "app", "resources": {"limits": {"memory": "100Mi"}}});
    let hungry = deployment("hungry", 1, "1m", "1Mi")
        .using("5m", "60Mi")
        .with("spec.template.spec.containers", [container]);
    bed.create(&vpa("hungry", "Initial"));
    bed.create(&hungry);
    let pod = text(&bed.wait_until_ready("hungry", 1)[0]["metadata"]["name"]).to_owned();
    page_with(&daemon, "/explain?subject=deployment/default/hungry", "memory over time");
    let mut status = bed.pods("hungry")[0]["status"]["containerStatuses"][0].take();
    status["lastState"] =
        json!({"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": jiff::Timestamp::now()}});
    bed.api.patch(
        &format!("/api/v1/namespaces/default/pods/{pod}/status"),
        json!({"status": {"containerStatuses": [status]}}),
    );
    wait_until("the published kill", true, || bed.vpa("hungry")["metadata"].to_string().contains("oomKill"));
    bed.kubectl(&["delete", "pod", &pod]);
    page_with(&daemon, "/?q=hungry", "OOM-killed");
    page_with(&daemon, "/explain?subject=deployment/default/hungry", r#"<g class="kill"#);
}

#[test]
fn every_pod_that_kubectl_calls_pending_for_want_of_a_node_is_listed_with_its_cause() {
    let (daemon, bed) = started("nodes: {interval: 1s, clusterApi: {enabled: true}}");
    bed.install_cluster_api(Duration::ZERO);
    bed.create(&machine_deployment("small", 5, "4", "16Gi"));
    bed.create(&machine_deployment("large", 0, "64", "256Gi"));
    bed.create(&deployment("whale", 1, "40", "1Gi"));
    let pod = |name: &str| {
        object("v1", "Pod", name).with("spec.containers", [json!({"name": "app", "image": "app"})])
    };
    bed.create(&pod("forgotten").with("spec.schedulerName", "absent"));
    page_with(&daemon, "/pending", "the scheduler absent has not tried");
    page_with(&daemon, "/pending", "default/large would fit it but");
    page_with(&daemon, "/groups", "default/large");
}
