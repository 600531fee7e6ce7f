//! One contract for every provider, and what is peculiar to the remote ones.

use std::collections::BTreeSet;

use super::*;
use crate::testbed::RemoteCloud;

/// Groups whose nodes have 4 cores and the label `pool=NAME`.
trait Backend {
    fn add_group(&self, name: &str, most: u32, stock_out: Option<&str>);
    fn target(&self, name: &str) -> u64;
    fn resize(&self, name: &str, size: u32);
}

fn contract(bed: &Testbed, backend: &impl Backend, provider: &str, start: impl Fn() -> Daemon) {
    backend.add_group("spot", 5, Some("no capacity in this zone"));
    backend.add_group("main", 4, None);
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

impl Backend for Testbed {
    fn add_group(&self, name: &str, most: u32, stock_out: Option<&str>) {
        let group = machine_deployment(name, most, "4", "16Gi").declaring("labels", &format!("pool={name}"));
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
    fn add_group(&self, name: &str, most: u32, stock_out: Option<&str>) {
        self.ask("add_group", json!({"name": name, "most": most, "stock_out": stock_out}));
    }

    fn target(&self, name: &str) -> u64 {
        self.ask("groups", json!({}))[name]["target"].as_u64().unwrap()
    }

    fn resize(&self, name: &str, size: u32) {
        self.ask("resize", json!({"name": name, "size": size}));
    }
}
