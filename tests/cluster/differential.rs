//! Generated pods, with the real API server as the judge of `sizing`.
//!
//! `PLIMSOLL_TEST_CASES` sets how many, and `PLIMSOLL_TEST_SEED` the first namespace's seed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    generator::{self, Case, NODE_STEPS, Namespace, RESOURCES, STEP, quantity},
    in_parallel, test_setting,
    testbed::{
        Daemon, Testbed, items,
        objects::{Object, object, vpa},
        text, wait_until,
    },
};

const CASES_PER_NAMESPACE: u64 = 10;
const NAMESPACES_PER_BATCH: usize = 100;

#[test]
fn whatever_is_admitted_without_plimsoll_is_admitted_with_it_at_the_right_size() {
    let (first, cases) = (test_setting("PLIMSOLL_TEST_SEED", 0), test_setting("PLIMSOLL_TEST_CASES", 2000));
    let bed = Testbed::empty();
    bed.install();
    bed.add_node(
        "node-1",
        text(&quantity(0, NODE_STEPS * STEP[0])),
        text(&quantity(1, NODE_STEPS * STEP[1])),
    );
    let class = json!({"metadata": {"name": generator::PRIORITY_CLASS}, "value": 1});
    bed.api.post("/apis/scheduling.k8s.io/v1/priorityclasses", &class).unwrap();
    let runtime = json!({"metadata": {"name": "heavy"}, "handler": "heavy", "overhead": {"podFixed": generator::overhead()}});
    bed.api.post("/apis/node.k8s.io/v1/runtimeclasses", &runtime).unwrap();
    bed.configure("recommender: {interval: 24h}\nupdater: {interval: 24h}");
    let daemon = bed.start_daemon();

    let mut tally = BTreeMap::<String, u64>::new();
    let seeds: Vec<u64> = (first..first + cases.div_ceil(CASES_PER_NAMESPACE)).collect();
    for batch in seeds.chunks(NAMESPACES_PER_BATCH) {
        let namespaces = in_parallel(batch, |seed| set_up(&bed, *seed));
        catch_up(&bed, &daemon, batch[0]);
        let cases: Vec<_> = namespaces.iter().flat_map(|namespace| &namespace.cases).collect();
        in_parallel(&cases, |case| node_filter(&bed, case))
            .into_iter()
            .flatten()
            .for_each(|seen| *tally.entry(seen).or_default() += 1);
    }
    println!("{cases} cases: {tally:#?}");
    // A generator that drifted into the trivial would prove nothing. A replay is too short to tell.
    if cases >= 2000 {
        assert!(tally["admitted"] * 2 > cases && tally["got the plain target"] * 10 > cases, "{tally:#?}");
        assert!(KINDS_OF_CAP.iter().all(|kind| tally.contains_key(*kind)), "{tally:#?}");
    }
}

const KINDS_OF_CAP: [&str; 10] = [
    "Container min",
    "Container max of",
    "Container maxLimitRequestRatio",
    "Pod min",
    "Pod max of",
    "Pod maxLimitRequestRatio",
    "ResourceQuota",
    "pod-level",
    "after DaemonSets",
    "stays Guaranteed",
];

fn set_up(bed: &Testbed, seed: u64) -> Namespace {
    let (name, namespace) =
        (format!("seed-{seed}"), generator::namespace(seed, CASES_PER_NAMESPACE as usize));
    bed.add_namespace(&name);
    // A pod that never runs, so that part of each quota is in use.
    let resources = json!({"limits": {"cpu": quantity(0, 3 * STEP[0]), "memory": quantity(1, 3 * STEP[1])}});
    let spec = json!({"schedulerName": "none", "containers": [{"name": "app", "image": "app", "resources": resources}]});
    bed.create(&object("v1", "Pod", "resident").with("metadata.namespace", &name).with("spec", spec));
    let rules: Vec<_> = namespace.rules.iter().cloned().map(Object).collect();
    rules.iter().for_each(|rule| drop(bed.create(rule)));
    for Case { vpa, .. } in &namespace.cases {
        let vpa = Object(vpa.clone());
        bed.create(&vpa);
        bed.api.patch(&format!("{}/status", vpa.path()), json!({"status": vpa.0["status"]}));
    }
    for quota in rules.iter().filter(|rule| rule.0["kind"] == "ResourceQuota") {
        let spec = &quota.0["spec"];
        let scope =
            spec["scopes"][0].as_str().or(spec["scopeSelector"]["matchExpressions"][0]["operator"].as_str());
        let residents = if scope.is_none_or(|scope| scope.contains("Not")) { "1" } else { "0" };
        wait_until("the pods that the quota counts", residents, || {
            let counted = bed.api.get(&quota.path())["status"]["used"]["pods"].clone();
            // The controller counts once, and may do so before it has heard of the resident.
            if counted.is_string() && counted != residents {
                bed.api.delete(&quota.path());
                bed.create(quota);
            }
            counted
        });
    }
    namespace
}

/// Each watch is in order, so once it has brought a last object it has brought all before it.
fn catch_up(bed: &Testbed, daemon: &Daemon, batch: u64) {
    let name = format!("marker-{batch}");
    let pod = object("v1", "Pod", &name)
        .with("spec", json!({"schedulerName": "none", "containers": [{"name": "a", "image": "a"}]}));
    for marker in
        [pod, vpa(&name, "Off"), object("v1", "LimitRange", &name), object("v1", "ResourceQuota", &name)]
    {
        bed.create(&marker);
        let page =
            bed.api.get(&format!("{}?limit=1", marker.collection().replace("/namespaces/default", "")));
        let count = items(&page["items"]).len() as f64
            + page["metadata"]["remainingItemCount"].as_f64().unwrap_or(0.0);
        wait_until("the cache", count, || {
            daemon.metric(&format!("plimsoll_cache_objects{{kind={}}}", marker.0["kind"]))
        });
    }
}

/// Checks one case, and returns what it exercised.
fn node_filter(bed: &Testbed, case: &Case) -> Vec<String> {
    let unowned = |pod: &Value| bed.dry_run(&Object(pod.clone()).with("metadata.ownerReferences", ()));
    let Ok(written) = unowned(&case.pod) else { return Vec::new() };
    let context = format!("{}: {}\n{}", case.pod["metadata"]["namespace"], case.pod, case.vpa);
    let sized =
        bed.dry_run(&Object(case.pod.clone())).unwrap_or_else(|refusal| panic!("{refusal:?}\n{context}"));
    let caps = text(&sized["metadata"]["annotations"]["plimsoll.dev/caps"]);
    let context = format!("{context}\ngot {:?}\ncaps: {caps}", values(&sized));
    let mut seen: Vec<_> =
        KINDS_OF_CAP.into_iter().filter(|kind| caps.contains(kind)).chain(["admitted"]).collect();
    if written["status"]["qosClass"] == "Guaranteed" {
        assert_eq!(sized["status"]["qosClass"], "Guaranteed", "{context}");
    }

    // Built on the submitted pod, so that pod-level requests are defaulted as they were.
    let with = |values: &[Values]| unowned(&with_values(case.pod.clone(), &written, values));
    let (before, after, desired_sizes) = (values(&written), values(&sized), plain_target(case, &written));
    let plain: Vec<_> = desired_sizes.iter().map(|desired| desired.plain.clone()).collect();
    let is_admissible = with(&plain).is_ok();
    if after == plain {
        seen.push(if plain == before { "had nothing to change" } else { "got the plain target" });
    }
    for (at, (desired, got)) in desired_sizes.iter().zip(&after).enumerate() {
        assert!(desired.is_controlled || *got == before[at], "an uncontrolled value changed\n{context}");
        assert!(
            desired.moves_limit || got.limit == before[at].limit,
            "an uncontrolled limit changed\n{context}"
        );
        assert!(got.limit >= desired.least_limit, "a limit fell below the written one\n{context}");
        if written["status"]["qosClass"] == "Guaranteed" && written["spec"]["resources"].is_null() {
            assert!(got.request >= before[at].request, "a Guaranteed pod shrank\n{context}");
            assert!(
                desired.step == UNIT[got.resource] || got.request.unwrap() % desired.step == 0,
                "a core was split\n{context}"
            );
        }
        if *got == desired.plain {
            continue;
        }
        let own: Vec<_> = caps
            .split("; ")
            .filter(|cap| cap.starts_with(&format!("{} {} ", got.container, RESOURCES[got.resource])))
            .collect();
        assert!(!own.is_empty(), "no cap is named for {got:?}\n{context}");
        let names = |cause: &str| own.iter().any(|cap| cap.contains(cause));

        let node = i128::from(NODE_STEPS * STEP[got.resource]) * UNIT[got.resource];
        let pod_limit = millis(&written["spec"]["resources"]["limits"][RESOURCES[got.resource]]);
        let [had, wanted, given] =
            [&before, &plain, &after].map(|values| demand(&written, values, got.resource));
        let steps = desired_sizes.iter().filter(|it| it.plain.resource == got.resource).map(|it| it.step);
        let lost_to_whole_cores: i128 = steps.filter(|step| *step > UNIT[got.resource]).sum();
        let is_excused = (names("after DaemonSets")
            && wanted > node
            && (0..lost_to_whole_cores.max(1)).contains(&(node.max(had) - given)))
            || (names("stays Guaranteed")
                && written["status"]["qosClass"] == "Guaranteed"
                && !desired.moves_limit)
            || (names("written as 0") && before[at].limit == Some(0))
            || (names("known to need")
                && got.request == desired.plain.request
                && got.limit == Some(desired.need))
            || (names("pod-level") && desired.plain.limit > pod_limit && got.limit == pod_limit);
        assert!(
            is_excused || !is_admissible,
            "{got:?} should be the admissible {:?}\n{context}",
            desired.plain
        );

        // A request that falls short must be as large as it can be, with every limit as low as it may go.
        if got.request < desired.plain.request
            && !is_excused
            && *got != before[at]
            && !names("pod-level")
            && !names("after DaemonSets")
        {
            let mut bolder = after.clone();
            bolder[at].request = got.request.map(|request| request + desired.step);
            for (values, desired) in bolder
                .iter_mut()
                .zip(&desired_sizes)
                .filter(|(it, desired)| desired.moves_limit && it.resource == got.resource)
            {
                values.limit = values.request.max(desired.least_limit);
            }
            assert!(with(&bolder).is_err(), "{got:?} could have been larger\n{context}");
            seen.push("fell short by no more than it had to");
        }
    }
    seen.into_iter().map(String::from).collect()
}

/// Thousandths in a millicore and in a byte.
const UNIT: [i128; 2] = [1, 1000];

/// One resource of one container, in thousandths.
#[derive(Clone, Debug, PartialEq)]
struct Values {
    container: String,
    resource: usize,
    request: Option<i128>,
    limit: Option<i128>,
}

struct DesiredSize {
    plain: Values,
    is_controlled: bool,
    moves_limit: bool,
    need: i128,
    /// Under `floor`, the written limit.
    least_limit: Option<i128>,
    /// The least by which the request can move: a core for a container that keeps whole cores.
    step: i128,
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["initContainers"]).iter().chain(items(&pod["spec"]["containers"]))
}

fn is_plain_init(pod: &Value, name: &str) -> bool {
    items(&pod["spec"]["initContainers"]).iter().any(|it| it["name"] == name && it["restartPolicy"].is_null())
}

fn values(pod: &Value) -> Vec<Values> {
    let of = |container: &Value, resource: usize| {
        let [request, limit] =
            ["requests", "limits"].map(|list| millis(&container["resources"][list][RESOURCES[resource]]));
        Values { container: text(&container["name"]).into(), resource, request, limit }
    };
    containers(pod).flat_map(|container| [of(container, 0), of(container, 1)]).collect()
}

fn with_values(mut pod: Value, written: &Value, values: &[Values]) -> Value {
    let submitted = pod["spec"].clone();
    pod["spec"]["resources"] = written["spec"]["resources"].clone();
    // A pod-level request that only a LimitRange's defaults give rise to is set after the webhook, from its values.
    for name in RESOURCES {
        let parts = ["initContainers", "containers"]
            .iter()
            .flat_map(|list| items(&submitted[list]))
            .chain([&submitted]);
        let mut amounts =
            parts.flat_map(|part| ["requests", "limits"].map(|list| &part["resources"][list][name]));
        if amounts.all(Value::is_null) && !written["spec"]["resources"]["requests"][name].is_null() {
            pod["spec"]["resources"]["requests"].as_object_mut().unwrap().remove(name);
        }
    }
    for list in ["initContainers", "containers"] {
        for container in pod["spec"][list].as_array_mut().unwrap() {
            let name = text(&container["name"]).to_owned();
            for Values { resource, request, limit, .. } in values.iter().filter(|it| it.container == name) {
                for (list, value) in [("requests", request), ("limits", limit)] {
                    value.iter().for_each(|millis| {
                        container["resources"][list][RESOURCES[*resource]] = format!("{millis}m").into()
                    });
                }
            }
        }
    }
    pod
}

/// What the VPA asks for, worked out without any of the daemon's code.
fn plain_target(case: &Case, written: &Value) -> Vec<DesiredSize> {
    let vpa = &case.vpa;
    let named = |list: &Value, name: &str| items(list).iter().find(|it| it["containerName"] == name).cloned();
    let desired = |mut plain: Values| {
        let (name, unit) = (RESOURCES[plain.resource], UNIT[plain.resource]);
        let policies = &vpa["spec"]["resourcePolicy"]["containerPolicies"];
        let policy = named(policies, &plain.container).or(named(policies, "*")).unwrap_or_default();
        let is_on = policy["mode"] != "Off" && !is_plain_init(written, &plain.container);
        let is_listed =
            policy["controlledResources"].as_array().is_none_or(|listed| listed.contains(&json!(name)));
        let entry = named(&vpa["status"]["recommendation"]["containerRecommendations"], &plain.container);
        let published = entry.and_then(|entry| millis(&entry["target"][name])).filter(|_| is_on && is_listed);
        let bound = |list: &str| millis(&policy[list][name]);
        let target = published
            .map(|it| it.max(bound("minAllowed").unwrap_or(0)).min(bound("maxAllowed").unwrap_or(i128::MAX)));
        let whole = |millis: i128| (millis + unit - 1) / unit * unit;
        let had = whole(plain.request.unwrap_or(0));
        let is_guaranteed =
            written["status"]["qosClass"] == "Guaranteed" && written["spec"]["resources"].is_null();
        let only_grows = is_guaranteed && policy["controlledValues"].is_null();
        let step = if only_grows && name == "cpu" && had % 1000 == 0 { 1000 } else { unit };
        let target = target.map(|target| match only_grows {
            true => {
                ((target + step - 1).min(bound("maxAllowed").unwrap_or(i128::MAX)) / step * step).max(had)
            }
            false => target,
        });
        let keeps_written = |target: &i128| {
            had == rounded_up(plain.resource, *target)
                && had <= bound("maxAllowed").unwrap_or(i128::MAX)
                && only_grows == is_guaranteed
        };
        let target = target.map(|target| if keeps_written(&target) { had } else { target });
        let is_boosted = is_on && name == "cpu" && vpa["spec"]["startupBoost"].is_object();
        let request = if is_boosted { Some(2 * target.unwrap_or(had)).filter(|it| *it > 0) } else { target };

        let moves_limit = request.is_some() && policy["controlledValues"].is_null() && plain.limit > Some(0);
        let mut least_limit = None;
        let need = published.unwrap_or(0).min(whole(plain.limit.unwrap_or(0)));
        match (request, plain.limit) {
            (Some(request), Some(limit)) if moves_limit => {
                let limit = whole(limit);
                let by_ratio = if had == 0 { request } else { limit * request / had / unit * unit };
                let chosen = match text(
                    &vpa["metadata"]["annotations"][format!("plimsoll.dev/{name}-limit-policy")],
                ) {
                    _ if is_guaranteed => by_ratio,
                    "ratio" => by_ratio,
                    "cap" => by_ratio.min(limit),
                    _ => {
                        least_limit = Some(limit);
                        by_ratio.max(limit)
                    }
                };
                (plain.request, plain.limit) = (Some(request), Some(chosen.max(request)));
            }
            // A boost stops just short of a limit that cannot move.
            (Some(request), Some(limit)) if is_boosted && request >= limit => {
                plain.request = Some((limit - 1).max(target.unwrap_or(had)))
            }
            (Some(request), _) => plain.request = Some(request),
            (None, _) => {}
        }
        DesiredSize { plain, is_controlled: request.is_some(), moves_limit, need, least_limit, step }
    };
    values(written).into_iter().map(desired).collect()
}

/// The request that `export` writes for a target: the next round number of millicores or of MiB.
fn rounded_up(resource: usize, target: i128) -> i128 {
    let unit = [1, 1000 << 20][resource];
    let is_round = |units: &i128| {
        let decade = 10_i128.pow(units.ilog10());
        let decimal = if 2 * units <= 5 * decade { decade / 10 } else { decade / 4 };
        units % decimal.max(5) == 0 || resource == 1 && units >> units.trailing_zeros() < 16
    };
    (((target + unit - 1) / unit).max(1)..).find(is_round).unwrap() * unit
}

/// What the scheduler would charge for the pod with these values.
fn demand(pod: &Value, values: &[Values], resource: usize) -> i128 {
    let (mut running, mut peak) = (0, 0);
    for Values { container, request, .. } in values.iter().filter(|it| it.resource == resource) {
        peak = peak.max(running + request.unwrap_or(0));
        running += request.filter(|_| !is_plain_init(pod, container)).unwrap_or(0);
    }
    let name = RESOURCES[resource];
    millis(&pod["spec"]["resources"]["requests"][name]).unwrap_or(peak)
        + millis(&pod["spec"]["overhead"][name]).unwrap_or(0)
}

/// Reads a quantity in the canonical form that the API server prints.
pub fn millis(quantity: &Value) -> Option<i128> {
    let text = quantity.as_str()?;
    let (number, suffix) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = |suffixes: &[&str], base: i128| {
        suffixes.iter().position(|it| *it == suffix).map(|step| base.pow(step as u32))
    };
    let factor = power(&["m", "", "k", "M", "G", "T"], 1000)
        .or(power(&["", "Ki", "Mi", "Gi", "Ti"], 1024).map(|it| it * 1000));
    Some(number.parse::<i128>().unwrap() * factor.expect(suffix))
}
