//! One contract for every provider, and what is peculiar to the remote ones.

use std::collections::BTreeSet;

use super::*;
use crate::testbed::RemoteCloud;

/// Groups that declare 4 cores and the label `pool=NAME`.
trait Backend {
    fn add_group(&self, name: &str, most: u32, stock_out: Option<&str>, real_cores: u32);
    fn target(&self, name: &str) -> u64;
    fn resize(&self, name: &str, size: u32);
}

fn contract(bed: &Testbed, backend: &impl Backend, provider: &str, start: impl Fn() -> Daemon) {
    backend.add_group("spot", 5, Some("no capacity in this zone"), 4);
    backend.add_group("main", 4, None, 4);
    let configure = |more| {
        bed.configure(&format!(
            "nodes: {{interval: 1s, priorities: {{9: [spot], 1: [main]}}, {provider}, {more}}}"
        ))
    };
    configure("");
    let daemon = start();
    let targets = |daemon: &Daemon| {
        daemon.wait_for_passes("scaler", 2);
        ["spot", "main"].map(|name| backend.target(name))
    };

    // Pending pods bring nodes, from the next group after a stock-out, whose order is taken back.
    bed.create(&large_pods("web", 2));
    bed.wait_until_ready("web", 2);
    wait_until("the targets", [0, 2], || targets(&daemon));
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 4.0);
    let picky = large_pods("picky", 1).whose("nodeSelector", "{pool: spot}");
    bed.create(&picky);
    refusal(bed, "picky", "no capacity in this zone");
    bed.api.delete(&picky.path());

    // Someone else's resize is built on, by a new leader too, and the maximum holds.
    drop(daemon);
    backend.resize("main", 3);
    let daemon = start();
    let batch = large_pods("batch", 3).whose("nodeSelector", "{pool: main}");
    bed.create(&batch);
    refusal(bed, "batch", "is at its maximum size (4)");
    assert_eq!((targets(&daemon), daemon.metric("plimsoll_nodes_added_total")), ([0, 4], 1.0));

    // Whoever can read the cluster gets the same answer, with no credentials for the provider.
    wait_for("the plan to name the full group", || {
        let plan = bed.plimsoll(&["plan", "-o", "json"]);
        plan.contains("main would fit it but is at its maximum size (4)").then_some(()).ok_or(plan)
    });

    // Exactly the idle nodes go.
    let nodes = || {
        bed.kubectl(&["get", "nodes", "-o", "name"])
            .lines()
            .map(|it| it[5..].to_owned())
            .collect::<BTreeSet<_>>()
    };
    wait_until("the nodes", 4, || nodes().len());
    bed.api.patch(&batch.path(), json!({"spec": {"replicas": 2}}));
    bed.wait_until_ready("batch", 2);
    for app in ["web", "batch"] {
        bed.api.patch(&large_pods(app, 1).path(), json!({"spec": {"replicas": 1}}));
    }
    let busy =
        ["web", "batch"].map(|app| text(&bed.wait_until_ready(app, 1)[0]["spec"]["nodeName"]).to_owned());
    configure(PROMPT_SCALE_DOWN);
    wait_until("the nodes", BTreeSet::from(busy), nodes);
    assert_eq!((targets(&daemon), daemon.metric("plimsoll_nodes_removed_total")), ([0, 2], 2.0));

    // A group that is switched off is named, and the pod's size is not blamed.
    let pod_for = |pool: &str| large_pods(pool, 1).whose("nodeSelector", &format!("{{pool: {pool}}}"));
    backend.add_group("off", 0, None, 4);
    bed.create(&pod_for("off"));
    refusal(bed, "off", "off would fit it but is at its maximum size (0)");

    // A wrong declaration costs one node, which is not bought again once it has been removed.
    backend.add_group("wrong", 5, None, 2);
    bed.create(&pod_for("wrong"));
    refusal(bed, "wrong", "differ from what the group declares: they have 2 of cpu, not 4");
    wait_until("the nodes removed", 3.0, || daemon.metric("plimsoll_nodes_removed_total"));
    wait_until("the nodes", 2, || nodes().len());
    daemon.wait_for_passes("scaler", 2);
    assert_eq!((backend.target("wrong"), daemon.metric("plimsoll_nodes_added_total")), (0, 2.0));

    // Something else keeps setting a group's size back.
    configure("");
    backend.add_group("pinned", 5, None, 4);
    bed.create(&pod_for("pinned"));
    // The first revert is enough for a back-off if plimsoll sees it before the new node.
    let reverted = "something else set its size back to 0 after plimsoll had raised it to 1";
    let is_backed_off = || bed.events("NotTriggerScaleUp").iter().any(|message| message.contains(reverted));
    let mut orders = 0;
    while wait_for("an order or a back-off", || match is_backed_off() {
        true => Ok(false),
        false => (backend.target("pinned") == 1).then_some(true).ok_or(()),
    }) {
        orders += 1;
        assert!(orders <= 2);
        bed.wait_until_ready("pinned", 1);
        backend.resize("pinned", 0);
        wait_until("the pod", 0, || {
            bed.pods("pinned").iter().filter(|it| it["spec"]["nodeName"].is_string()).count()
        });
    }
    refusal(bed, "pinned", reverted);
    let added = daemon.metric("plimsoll_nodes_added_total");
    assert_eq!((backend.target("pinned"), added), (0, 2.0 + f64::from(orders)));
}

#[test]
fn cluster_api_keeps_the_contract() {
    let bed = cluster();
    contract(&bed, &bed, "clusterApi: {enabled: true}", || bed.start_daemon());
}

#[test]
fn aws_keeps_the_contract() {
    let bed = without_nodes();
    let cloud = bed.start_aws();
    contract(&bed, &cloud, &cloud.settings, || bed.start_daemon_for(&cloud));
}

#[test]
fn external_grpc_keeps_the_contract() {
    let bed = without_nodes();
    let cloud = bed.start_external_grpc();
    contract(&bed, &cloud, &cloud.settings, || bed.start_daemon_for(&cloud));
}

#[test]
fn aws_refuses_a_wrong_key_which_stops_no_other_provider_and_a_mixed_group_serves_any_of_its_zones() {
    let bed = cluster();
    let cloud = bed.start_aws();
    cloud.ask(
        "add_group",
        json!({"name": "mixed", "most": 2, "stock_out": null, "mixed": true, "zones": "ab"}),
    );
    bed.create(&group("local", "pool=local"));
    configure(&bed, &cloud.settings);
    let mut environment = cloud.ask("environment", json!({}));
    environment["AWS_SECRET_ACCESS_KEY"] = "not-the-secret".into();
    let daemon = bed.start_daemon_with(environment);
    bed.create(&large_pods("here", 1).whose("nodeSelector", "{pool: local}"));
    bed.create(&deployment("huge", 1, "6", "1Gi").whose("nodeSelector", "{pool: mixed}"));
    bed.wait_until_ready("here", 1);
    refusal(&bed, "huge", "autoscaling:DescribeAutoScalingGroups: SignatureDoesNotMatch");
    assert!(!daemon.logged().contains("not-the-secret"));

    drop(daemon);
    let _daemon = bed.start_daemon_for(&cloud);
    // Only the larger of the group's two types would hold it.
    refusal(&bed, "huge", "mixed");
    assert_eq!(cloud.target("mixed"), 0);
    let zone = |zone| format!("{{pool: mixed, {ZONE}: eu-west-1{zone}}}");
    bed.create(&large_pods("elsewhere", 1).whose("nodeSelector", &zone("c")));
    refusal(&bed, "elsewhere", "eu-west-1c");
    bed.create(&large_pods("zonal", 1).whose("nodeSelector", &zone("a")));
    bed.wait_for_event("TriggeredScaleUp", "[{mixed 0->1 (max: 2)}]");
}

#[test]
fn aws_keeps_a_protected_instance_and_waits_out_an_instance_refresh() {
    let bed = without_nodes();
    let cloud = bed.start_aws();
    cloud.add_group("main", 2, None, 4);
    cloud.resize("main", 1);
    let node =
        wait_for("the node", || bed.api.list("/api/v1/nodes").pop().ok_or(()))["metadata"]["name"].take();
    let protect = |is_protected| {
        cloud.ask("protect", json!({"name": "main", "instance": node, "is_protected": is_protected}))
    };
    protect(true);
    bed.configure(&format!("nodes: {{interval: 1s, {}, {PROMPT_SCALE_DOWN}}}", cloud.settings));
    let daemon = bed.start_daemon_for(&cloud);
    await_node_reason(&bed, text(&node), "its instance is protected from scale-in");

    cloud.ask("set_refresh", json!({"name": "main", "status": "InProgress"}));
    protect(false);
    await_node_reason(&bed, text(&node), "group main is rolling out");
    daemon.wait_for_passes("scale-down", 2);
    assert_eq!(cloud.target("main"), 1);
    cloud.ask("set_refresh", json!({"name": "main", "status": "Successful"}));
    wait_until("the size", 0, || cloud.target("main"));
}

#[test]
fn aws_takes_its_credentials_from_a_profiles_process_or_from_sso() {
    let bed = without_nodes();
    let cloud = bed.start_aws();
    cloud.add_group("main", 2, None, 4);
    bed.configure(&format!("nodes: {{interval: 1s, {}}}", cloud.settings));
    let mut environment = cloud.ask("environment", json!({}));
    let [id, secret] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        .map(|key| environment.as_object_mut().unwrap().remove(key));
    let (home, keys) = (bed.scratch(), bed.scratch().join("keys.json"));
    std::fs::write(&keys, json!({"Version": 1, "AccessKeyId": id, "SecretAccessKey": secret}).to_string())
        .unwrap();
    let sso = cloud.ask("sign_in", json!({"home": home}));
    (environment["HOME"], environment["PATH"]) = (json!(home), json!("/usr/bin:/bin"));
    environment["AWS_ENDPOINT_URL_SSO"] = sso["portal"].clone();

    let process = format!("credential_process = cat {}", keys.display());
    for (app, profile) in [("process", process.as_str()), ("sso", text(&sso["profile"]))] {
        std::fs::write(home.join(".aws/config"), format!("[default]\n{profile}\n")).unwrap();
        let _daemon = bed.start_daemon_with(environment.clone());
        bed.create(&large_pods(app, 1));
        bed.wait_until_ready(app, 1);
    }
}

#[test]
fn an_older_grpc_server_works_and_an_increase_without_an_answer_is_not_repeated() {
    let bed = without_nodes();
    let cloud = bed.start_external_grpc();
    let add = |name, layout: Option<&str>, hangs| {
        cloud.ask(
            "add_group",
            json!({"name": name, "most": 5, "stock_out": null, "layout": layout, "hangs": hangs}),
        )
    };
    add("old", Some("1.34"), true);
    add("plain", None, false);
    let configure = |provider: &str| bed.configure(&format!("nodes: {{interval: 1s, {provider}}}"));
    let (anonymous, _) = cloud.settings.split_once(", certFile").unwrap();
    configure(&format!("{anonymous}}}"));
    let daemon = bed.start_daemon_for(&cloud);
    bed.create(&large_pods("web", 2).whose("nodeSelector", "{pool: old}"));
    refusal(&bed, "web", "externalGrpc");

    configure(&cloud.settings);
    daemon.wait_for_log("NodeGroupIncreaseSize: no answer within 5s");
    daemon.wait_for_passes("scaler", 3);
    cloud.ask("release", json!({}));
    bed.wait_until_ready("web", 2);
    assert_eq!(cloud.ask("increases_asked", json!({})), json!(["old+2"]));

    // Without the optional calls, a group is known by its first node.
    bed.create(&large_pods("db", 2).whose("nodeSelector", "{pool: plain}"));
    refusal(&bed, "db", "NodeGroupTemplateNodeInfo");
    cloud.resize("plain", 1);
    bed.wait_until_ready("db", 2);

    // An outage is named, and costs nothing that was learnt.
    bed.stop(&cloud);
    bed.create(&large_pods("late", 1));
    refusal(&bed, "late", "cannot reach 127.0.0.1");
    let groups = bed.stored("group");
    assert!(
        groups.iter().any(|it| it["group"] == "plain" && it["record"]["learnt"].is_object()),
        "{groups:?}"
    );
    assert_eq!(bed.stored("addableNode").len(), 2);
}

#[test]
fn a_grpc_servers_prices_choose_the_group_and_a_missing_price_is_not_zero() {
    let bed = without_nodes();
    let cloud = bed.start_external_grpc();
    for (name, price) in [("dear", 0.15), ("cheap", 0.1), ("unpriced", 0.0)] {
        cloud.ask("add_group", json!({"name": name, "most": 5, "stock_out": null, "price": price}));
    }
    bed.configure(&format!("nodes: {{interval: 1s, {}}}", cloud.settings));
    let daemon = bed.start_daemon_for(&cloud);
    bed.create(&large_pods("web", 1));
    bed.wait_until_ready("web", 1);
    assert_eq!(["dear", "cheap", "unpriced"].map(|name| cloud.target(name)), [0, 1, 0]);
    wait_until("the bill", 0.1, || daemon.metric("plimsoll_cluster_hourly_cost"));
    assert!(daemon.metric("plimsoll_node_group_hourly_price{group=\"unpriced\",source=\"Estimate\"}") > 0.15);
}

impl Backend for Testbed {
    fn add_group(&self, name: &str, most: u32, stock_out: Option<&str>, real_cores: u32) {
        let node = format!("status: {{capacity: {{cpu: {real_cores}}}, allocatable: {{cpu: {real_cores}}}}}");
        let group = machine_deployment(name, most, "4", "16Gi")
            .declaring("labels", &format!("pool={name}"))
            .annotated("sandbox/node", &node);
        self.create(
            &stock_out.into_iter().fold(group, |group, words| group.annotated("sandbox/failure", words)),
        );
    }

    fn target(&self, name: &str) -> u64 {
        size(self, &group(name, ""))
    }

    fn resize(&self, name: &str, size: u32) {
        self.api.patch(&group(name, "").path(), json!({"spec": {"replicas": size}}));
    }
}

impl Backend for RemoteCloud {
    fn add_group(&self, name: &str, most: u32, stock_out: Option<&str>, real_cores: u32) {
        self.ask(
            "add_group",
            json!({"name": name, "most": most, "stock_out": stock_out, "real_cores": real_cores}),
        );
    }

    fn target(&self, name: &str) -> u64 {
        self.ask("groups", json!({}))[name]["target"].as_u64().unwrap()
    }

    fn resize(&self, name: &str, size: u32) {
        self.ask("resize", json!({"name": name, "size": size}));
    }
}
