//! The demonstration that `cargo sandbox` runs. Every line reports something that was read from the cluster, and the
//! run panics if an expected step does not happen.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

mod bill;
mod namespace;

use self::{bill::lower_the_bill, namespace::label_a_namespace};
use super::{
    Daemon, PodState, Testbed,
    kubelet::Transition,
    objects::{deployment, machine_deployment, vpa},
    text, wait_for, wait_until,
};

const SETTINGS: &str = "\
recommender: {interval: 2s}
updater: {interval: 2s}
nodes: {interval: 2s, clusterApi: {enabled: true}}
";

const SCALE_DOWN_SETTINGS: &str = "\
recommender: {interval: 2s, minHistory: 0s}
updater: {interval: 2s, minPodAge: 0s, canaryPeriod: 2s}
nodes:
  interval: 2s
  clusterApi: {enabled: true}
  scaleDown: {enabled: true, unneededTime: 4s, delayAfterAdd: 0s, delayAfterTaint: 2s, maxDrains: 2}
";

struct Narrator(Instant);

impl Narrator {
    fn say(&self, line: impl AsRef<str>) {
        println!("{:>5.1}s  {}", self.0.elapsed().as_secs_f32(), line.as_ref());
    }
}

/// Runs the demonstration. The daemon comes first in the returned pair, so that it is dropped before its cluster.
pub fn tell() -> (Daemon, Testbed) {
    let narrator = Narrator(Instant::now());
    let bed = Testbed::empty();
    narrator.say(format!(
        "Kubernetes {} is up on loopback; kubelets, usage and machines are simulated.",
        text(&bed.api.get("/version")["gitVersion"])
    ));
    bed.install();
    bed.install_cluster_api(Duration::from_secs(4));
    bed.add_node("node-1", "2", "4Gi");
    bed.configure(SETTINGS);
    let daemon = bed.start_daemon();
    narrator.say(
        "Applied manifests/. plimsoll runs as its ServiceAccount, with 2s intervals, beside one 2-core node.",
    );

    right_size(&bed, &narrator);
    add_nodes(&bed, &daemon, &narrator);
    node_first(&bed, &narrator);
    shrink_and_remove_nodes(&bed, &narrator);
    label_a_namespace(&bed, &narrator);
    lower_the_bill(&bed, &daemon, &narrator);
    let port = daemon.dashboard_port;
    wait_until("the dashboard", true, || {
        daemon.get(port, "/").is_some_and(|(_, page)| page.contains("giraffe"))
    });
    println!();
    narrator.say(format!("The dashboard shows all this at http://127.0.0.1:{port}/"));
    (daemon, bed)
}

fn right_size(bed: &Testbed, narrator: &Narrator) {
    println!("\nPods that ask for too little");
    bed.create(&deployment("hamster", 2, "100m", "50Mi").using("500m", "60Mi"));
    bed.wait_until_ready("hamster", 2);
    let mut narrated = 0;
    let mut narrate_pods = || {
        let history = bed.kubelets.history("hamster");
        for transition in &history[narrated..] {
            let (name, requests) = (
                text(&transition.pod["metadata"]["name"]),
                &transition.pod["spec"]["containers"][0]["resources"]["requests"],
            );
            match transition.state {
                PodState::Ready => narrator.say(format!(
                    "{name} is Ready, requesting {} and {}.",
                    text(&requests["cpu"]),
                    text(&requests["memory"])
                )),
                PodState::Terminating => narrator.say(format!("{name} is evicted.")),
                _ => {}
            }
        }
        narrated = history.len();
        let is_resized =
            |pod: &serde_json::Value| pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "587m";
        history.iter().filter(|it| it.state == PodState::Ready && is_resized(&it.pod)).count()
    };
    narrate_pods();

    bed.create(&vpa("hamster", "Recreate"));
    narrator.say("Each uses 500m. Created a VerticalPodAutoscaler for them.");
    bed.wait_for_condition("hamster", "RecommendationProvided", "True");
    let target = &bed.vpa("hamster")["status"]["recommendation"]["containerRecommendations"][0]["target"];
    narrator.say(format!("Its target is {} and {}.", text(&target["cpu"]), text(&target["memory"])));
    assert_eq!(target["cpu"], "587m");

    wait_until("the number of resized pods", 2, narrate_pods);
    narrator.say(format!("Event: {}", bed.wait_for_event("EvictedByVPA", "")));
    assert_eq!(bed.kubelets.fewest_ready("hamster", 2), Some(1), "the pods must be replaced one at a time");
    narrator.say("Both were replaced, one at a time: one was always Ready.");
}

fn add_nodes(bed: &Testbed, daemon: &Daemon, narrator: &Narrator) {
    println!("\nPods that fit nowhere");
    let workers = machine_deployment("workers", 10, "4", "16Gi");
    bed.create(&workers);
    bed.create(&deployment("elephant", 5, "1500m", "1Gi").using("100m", "200Mi"));
    narrator.say("Created 5 elephant pods of 1500m, and a MachineDeployment of 4-core nodes at size 0.");
    narrator.say(format!("Event: {}", bed.wait_for_event("TriggeredScaleUp", "")));

    let pods = bed.wait_until_ready("elephant", 5);
    let nodes = wait_for("the new nodes", || {
        Some(bed.api.list("/api/v1/nodes")).filter(|nodes| nodes.len() > 3).ok_or(())
    });
    for name in nodes.iter().map(|node| text(&node["metadata"]["name"])).filter(|name| *name != "node-1") {
        let hosted = pods.iter().filter(|pod| pod["spec"]["nodeName"] == name).count();
        narrator.say(format!("Node {name} has joined and runs {hosted} of them."));
    }
    daemon.wait_for_passes("scaler", 1);
    assert_eq!(
        bed.api.get(&workers.path())["spec"]["replicas"],
        3,
        "two pods fit a node, so five need three"
    );
    narrator.say("All 5 run, on exactly the 3 nodes that they need.");
}

fn node_first(bed: &Testbed, narrator: &Narrator) {
    println!("\nPods that outgrow full nodes");
    bed.create(&deployment("giraffe", 2, "200m", "50Mi").using("2500m", "60Mi"));
    bed.wait_until_ready("giraffe", 2);
    bed.create(&vpa("giraffe", "Recreate"));
    narrator.say(
        "Created 2 giraffe pods that request 200m and use 2500m, and their VPA. No node has that much free.",
    );

    let (mut narrated, mut nodes_narrated, mut grown) = (bed.kubelets.history("giraffe").len(), 4, 0);
    narrator.say(format!("Event: {}", bed.wait_for_event("WaitingForNode", "Pod keeps running")));
    wait_until("the number of grown pods", 2, || {
        let (history, nodes) = (bed.kubelets.history("giraffe"), bed.api.list("/api/v1/nodes"));
        for node in &nodes[nodes_narrated..] {
            narrator.say(format!("Node {} has joined.", text(&node["metadata"]["name"])));
        }
        for Transition { pod, state } in &history[narrated..] {
            let (name, node) = (text(&pod["metadata"]["name"]), text(&pod["spec"]["nodeName"]));
            let cpu = text(&pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]);
            match state {
                PodState::Terminating => narrator.say(format!("Only now is {name} evicted.")),
                PodState::Ready => narrator.say(format!("{name} is Ready on {node}, requesting {cpu}.")),
                _ => {}
            }
            grown += usize::from(*state == PodState::Ready);
        }
        (narrated, nodes_narrated) = (history.len(), nodes.len());
        grown
    });
    assert!(!bed.kubelets.was_ever("giraffe", PodState::Unschedulable), "each node must come first");
    assert_eq!(nodes_narrated, 6, "each needs a node of its own, and only one");
    narrator.say("Each node came first: no giraffe was ever unschedulable.");
}

fn shrink_and_remove_nodes(bed: &Testbed, narrator: &Narrator) {
    println!("\nPods that ask for too much");
    let before = bed.kubelets.history("elephant").len();
    bed.configure(SCALE_DOWN_SETTINGS);
    bed.create(&vpa("elephant", "Recreate"));
    narrator.say("Each elephant uses only 100m. Gave them a VPA, and turned on scale-down, with hours of waiting cut to seconds.");
    narrator.say(format!("Event: {}", bed.wait_for_event("EvictedByVPA", "1500m ->")));

    let mut narrated = BTreeSet::new();
    wait_until("the number of nodes", 3, || {
        let nodes = bed.api.list("/api/v1/nodes").len();
        for event in bed.api.list("/api/v1/namespaces/default/events?fieldSelector=reason%3DScaleDown") {
            let line = format!("{}: {}", text(&event["involvedObject"]["name"]), text(&event["message"]));
            if narrated.insert(line.clone()) {
                narrator.say(format!("Event on {line}"));
            }
        }
        nodes
    });
    let pods = bed.wait_until_ready("elephant", 5);
    let fewest = bed.kubelets.fewest_ready("elephant", 5).unwrap();
    assert!(fewest >= 3, "only half of them may be down, and {fewest} were left");
    let history = bed.kubelets.history("elephant");
    assert!(
        history[before..].iter().all(|it| it.state != PodState::Unschedulable),
        "each must have had a place"
    );
    let cpu = text(&pods[0]["spec"]["containers"][0]["resources"]["requests"]["cpu"]);
    narrator.say(format!(
        "They request {cpu} now, and 3 of the 6 nodes are gone. At least {fewest} of the 5 were always Ready."
    ));
}
