//! Generated devices and claims, with the real kube-scheduler as the judge of `fit`, node by node.
//!
//! `PLIMSOLL_TEST_CASES` sets how many candidates, and `PLIMSOLL_TEST_SEED` the first world's seed.

use std::collections::BTreeMap;

use plimsoll::internals::{IncomingPod, Layout};
use serde_json::{Value, json};

use crate::{
    devices::{CANDIDATES_PER_WORLD, world},
    filters::cache,
    in_parallel, test_setting,
    testbed::{Api, jury::Jury, objects::Object},
};

const WORLDS_PER_CLUSTER: usize = 50;
/// The label of the obstacle by which `fit` says that it cannot tell. Fewer than 5% of the verdicts may have it, and only
/// for the causes that follow: the scheduler's answer to those depends on its version or on the order of its search.
const UNJUDGED: &str = "ResourceClaims";
const CAUSES: [&str; 3] =
    ["still publishing", "later entry of firstAvailable", "constraint applies to a request for all"];

#[test]
fn fit_meets_a_claim_on_exactly_the_nodes_on_which_the_scheduler_does() {
    let (first, cases) = (test_setting("PLIMSOLL_TEST_SEED", 0), test_setting("PLIMSOLL_TEST_CASES", 400));
    let seeds: Vec<u64> = (first..first + cases.div_ceil(CANDIDATES_PER_WORLD)).collect();
    let (mut seen, mut disagreements) = (BTreeMap::<_, u64>::new(), Vec::new());
    for batch in seeds.chunks(WORLDS_PER_CLUSTER) {
        let jury = Jury::new();
        let label = json!({"resource.kubernetes.io/admin-access": "true"});
        jury.api.patch("/api/v1/namespaces/default", json!({"metadata": {"labels": label}}));
        let worlds = in_parallel(batch, |seed| create(&jury.api, world(*seed, Jury::SCHEDULER)));
        let verdicts = jury.verdicts();
        for cluster in worlds.iter().map(|objects| cache(objects.iter())) {
            for pod in cluster.pods() {
                let (mut layout, incoming) =
                    (Layout::whole(&cluster), IncomingPod::new(&cluster, pod.clone()));
                let (node_filter, (passed, words)) =
                    (layout.node_filter(&incoming), &verdicts[&*pod.key.name]);
                let ours = Vec::from_iter((0..cluster.nodes().len()).map(|at| node_filter.obstacles(at)));
                for (node, obstacles) in cluster.nodes().zip(&ours) {
                    let label = obstacles.first().map_or("Passes", |it| it.label());
                    // An error on one node ends the scheduler's attempt, and it then passes no node.
                    let is_aborted = words.contains("being updated")
                        && ours.iter().flatten().any(|it| it.label() == UNJUDGED);
                    *seen.entry(if is_aborted { UNJUDGED } else { label }).or_default() += 1;
                    if label == UNJUDGED {
                        assert!(
                            CAUSES.iter().any(|cause| format!("{obstacles:?}").contains(cause)),
                            "{}: {obstacles:?}",
                            pod.key
                        );
                    } else if !is_aborted && obstacles.is_empty() != passed.contains(&*node.name) {
                        disagreements.push(format!("{} on {}: the scheduler passes {passed:?} ({words}), and fit finds {obstacles:?}", pod.key, node.name));
                    }
                }
            }
        }
    }
    println!("{cases} cases: {seen:#?}");
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
    if cases >= 400 {
        let verdicts: u64 = seen.values().sum();
        assert!(
            seen.get(UNJUDGED).is_none_or(|count| 20 * count < verdicts) && 5 * seen["Passes"] > verdicts
        );
        for label in [
            "TooFewDevices",
            "DevicesInUse",
            "DeviceConstraint",
            "ResourceClaimAllocated",
            "ResourceClaimMissing",
        ] {
            assert!(seen.contains_key(label), "{label}");
        }
    }
}

/// Returns each object as the API server holds it.
fn create(api: &Api, objects: Vec<Value>) -> Vec<Value> {
    let create = |object: Value| {
        let object = Object(object);
        let created = api
            .post(&object.collection(), &object.0)
            .unwrap_or_else(|refusal| panic!("{}: {refusal:?}", object.0));
        match object.0.get("status") {
            Some(status) => api.patch(&format!("{}/status", object.path()), json!({"status": status})),
            None => created,
        }
    };
    objects.into_iter().map(create).collect()
}
