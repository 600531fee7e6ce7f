//! Generated scale-ups, many at once: each scenario's pods select only its own groups.
//!
//! The groups of an even seed are alike but for their zone, and their nodes may not stay empty. The one exception
//! is pods of several sizes, which the scheduler can pack onto the first nodes more tightly than the plan did,
//! since the simulated kubelets reserve no memory. That may leave two nodes empty in one cluster.
//!
//! The groups of an odd seed differ, and there the scheduler can put a small pod on the large node that was meant for
//! another pod. The other pod then gets a further node, and the small pod's node stays empty. So such a group may
//! have one empty node for each pod that was promised a node of it and runs in another group, and at most a tenth
//! of all added nodes may be empty.
//!
//! `PLIMSOLL_TEST_CASES` sets how many scenarios, and `PLIMSOLL_TEST_SEED` the first one's seed.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::test_setting;

const SCENARIOS_PER_CLUSTER: usize = 12;

#[test]
fn every_pod_that_is_promised_a_node_runs_and_only_the_scheduler_leaves_nodes_empty() {
    let (first, cases) = (
        test_setting("PLIMSOLL_TEST_SEED", 0),
        test_setting("PLIMSOLL_TEST_CASES", SCENARIOS_PER_CLUSTER as u64),
    );
    let seeds: Vec<_> = (first..first + cases).collect();
    let (mut totals, mut faults) = ([0; 4], Vec::new());
    for batch in seeds.chunks(SCENARIOS_PER_CLUSTER) {
        let bed = cluster();
        let mut expected = 0;
        for object in batch.iter().flat_map(|seed| scenario(*seed)) {
            expected += bed.create(&object)["spec"]["replicas"].as_u64().unwrap_or(0) as usize;
        }
        let pods = || bed.api.list("/api/v1/namespaces/default/pods?labelSelector=generated");
        wait_until("the pods that the scheduler has tried", expected, || {
            pods().iter().filter(|pod| pod["status"]["conditions"].is_array()).count()
        });
        let daemon = bed.start_daemon();
        daemon.wait_for_passes("scaler", 1);
        wait_until("the pods and nodes still in motion", 0.0, || {
            let awaited = ["TriggersScaleUp", "AwaitsNode", "Fits"]
                .map(|it| format!("plimsoll_pending_pods{{reason=\"{it}"));
            let booting = ["unregistered", "notStarted"]
                .map(|it| format!("cluster_autoscaler_nodes_count{{state=\"{it}"));
            daemon.wait_for_passes("scaler", 1);
            awaited.iter().chain(&booting).map(|series| daemon.metric(series)).sum::<f64>()
        });

        let (pods, nodes) = (pods(), bed.api.list("/api/v1/nodes"));
        let events = bed.api.list("/api/v1/events?fieldSelector=reason%3DTriggeredScaleUp");
        let promised: BTreeSet<_> =
            events.iter().map(|event| text(&event["involvedObject"]["name"])).collect();
        let stranded = pods
            .iter()
            .filter(|pod| pod["spec"]["nodeName"].is_null())
            .map(|pod| text(&pod["metadata"]["name"]));
        faults.extend(
            stranded.filter(|pod| promised.contains(pod)).map(|pod| format!("{pod} was promised a node")),
        );
        let empty = nodes
            .iter()
            .map(|node| &node["metadata"]["name"])
            .filter(|node| pods.iter().all(|pod| pod["spec"]["nodeName"] != **node));
        let is_mixed = |node: &&Value| {
            batch.iter().any(|seed| seed % 2 == 1 && text(node).starts_with(&format!("s{seed}-")))
        };
        let (mixed, alike): (Vec<_>, Vec<_>) = empty.partition(is_mixed);
        let has_several_sizes = |node: &Value| {
            let second_workload = format!("{}-w1-", text(node).split('-').next().unwrap());
            pods.iter().any(|pod| text(&pod["metadata"]["name"]).starts_with(&second_workload))
        };
        let unexcused = alike.iter().filter(|node| alike.len() > 2 || !has_several_sizes(node));
        faults.extend(unexcused.map(|node| format!("{node} is empty")));
        let group_of = |node: &Value| text(node).split('-').take(2).collect::<Vec<_>>().join("-");
        for group in mixed.iter().map(|node| group_of(node)).collect::<BTreeSet<_>>() {
            let was_promised = |pod: &&Value| {
                let mut own =
                    events.iter().filter(|event| event["involvedObject"]["name"] == pod["metadata"]["name"]);
                own.any(|event| text(&event["message"]).contains(&format!("/{group} ")))
            };
            let strays = pods
                .iter()
                .filter(was_promised)
                .filter(|pod| group_of(&pod["spec"]["nodeName"]) != group)
                .count();
            let empty = mixed.iter().filter(|node| group_of(node) == group).count();
            faults.extend(
                (empty > strays).then(|| format!("{group} has {empty} empty nodes, and lost {strays} pods")),
            );
        }
        totals
            .iter_mut()
            .zip([pods.len(), promised.len(), nodes.len(), mixed.len()])
            .for_each(|(total, more)| *total += more);
    }
    println!(
        "{cases} scenarios: [pods, promised a node, nodes added, left empty among mixed groups] = {totals:?}"
    );
    let [pods, promised, added, empty] = totals;
    assert!(faults.is_empty() && promised * 2 > pods && empty * 10 <= added, "{faults:#?}");
}

fn scenario(seed: u64) -> Vec<Object> {
    let (mut rng, name) = (Rng::with_seed(seed), format!("s{seed}"));
    let mut objects = Vec::new();
    let (is_mixed, mut cores) = (seed % 2 == 1, None);
    for at in 0..rng.u8(1..=4) {
        cores = cores.filter(|_| !is_mixed).or(rng.choice(["2", "4", "8"]));
        let labels = format!("scenario={name},{ZONE}={}", rng.choice(["a", "b", "c"]).unwrap());
        let group = machine_deployment(&format!("{name}-g{at}"), 40, cores.unwrap(), "16Gi")
            .declaring("labels", &labels);
        objects.push(match rng.u8(..6) {
            0 if is_mixed => group.declaring("taints", "dedicated:NoSchedule"),
            1 if is_mixed => group.declaring("gpu-type", "example.com/gpu").declaring("gpu-count", "2"),
            _ => group,
        });
    }
    let own_nodes = format!("{{scenario: {name}}}");
    for at in 0..rng.u8(1..=3) {
        let app = format!("{name}-w{at}");
        let pods = deployment(
            &app,
            rng.u32(1..=6),
            &format!("{}m", 250 * rng.u32(1..=12)),
            &format!("{}Gi", rng.u8(1..=6)),
        );
        let pods =
            pods.with("spec.template.metadata.labels.generated", "yes").whose("nodeSelector", &own_nodes);
        objects.push(match rng.u8(..9) {
            0 | 1 => pods.whose("topologySpreadConstraints", &spread(&app, ZONE)),
            2 => pods.whose("topologySpreadConstraints", &spread(&app, "kubernetes.io/hostname")),
            3 => pods.whose(
                &format!("affinity.podAntiAffinity.{REQUIRED}"),
                &term(&app, "kubernetes.io/hostname"),
            ),
            4 => pods.whose("containers.0.ports", "[{containerPort: 80, hostPort: 80}]"),
            5 => pods.whose("containers.0.resources.limits", "{example.com/gpu: 1}"),
            6 => pods.whose("tolerations", "[{key: dedicated, operator: Exists}]"),
            _ => pods,
        });
    }
    objects
}
