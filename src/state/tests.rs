use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::{api::Vpa, model::Labels};

/// Reads the ConfigMap that the API server would hold after this merge patch.
fn read(mut patch: Value) -> StoredState {
    let [data, binary_data] = ["data", "binaryData"].map(|field| {
        patch[field].as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        serde_json::from_value::<Option<Labels>>(patch[field].take()).unwrap().unwrap_or_default()
    });
    StoredState::read(&data, &binary_data)
}

fn round_trip(state: &State) -> StoredState {
    read(state.encode().patch(&[]))
}

const TIME: &str = "2026-01-01T09:00:00Z";

/// The three documents of version 1, with every field set, and with drains and scale-ups in progress.
fn version_1() -> [Value; 3] {
    let removal = |stage| {
        json!({"uid": "u", "group": "g", "cause": "Underutilized", "began": TIME, "stage": stage,
               "progressed": "2026-01-01T09:01:00Z", "pods": 2})
    };
    let template = json!({"shape": "s", "model": "g-0", "labels": {"learnt": "yes"}, "nameLabels": ["h"], "zones": [],
        "taints": [], "capacity": {"cpu": "4"}, "allocatable": {"cpu": "4"}, "drivers": null, "staticPods": []});
    let group = json!({"learnt": template, "order": {"opened": TIME, "raised": TIME, "target": 3}, "grownFrom": 2,
        "backoff": {"failed": TIME, "until": TIME, "setback": "TimedOut", "cause": "late"},
        "failedBefore": ["m"], "missing": {"n": TIME}, "blamed": ["m"]});
    let state = json!({
        "addableNodes": [{"group": "g", "labels": {"learnt": "yes"}, "taints": [], "room": {"cpu": "4"}}],
        "groups": {"g": group},
        "replies": {"shop/coming": {"since": TIME, "outlook": {"Coming": "g"}, "ordered": ["g", TIME]},
                    "shop/fits": {"since": TIME, "outlook": "Fits", "ordered": null}},
        "removals": {
            "unneeded": {"e": TIME}, "failures": {"f": {"until": TIME, "count": 2, "cause": "refused"}},
            "underWay": {"a": removal("Draining"), "b": removal("Emptied"), "c": removal("Asked"), "d": removal("Accepted")},
            "lastAdded": TIME, "lastRemoved": null, "lastFailed": TIME},
    });
    let asking = json!({"uid": "u", "generation": 1, "demand": {"pod": "p", "since": TIME}});
    let paused = json!({"uid": "u", "generation": 1, "proven": TIME, "underWay": {"at": TIME, "pods": 1},
        "pauses": {"PodsRefused": {"until": TIME, "isOver": false, "count": 1, "evidence": "denied", "pod": null}},
        "trial": {"at": TIME, "container": "app", "resource": "cpu", "request": "100m", "pods": 2, "alike": 1}});
    let updates = json!({
        "vpas": {"shop/asking": asking, "shop/coming": asking, "shop/fits": asking, "shop/paused": paused},
        "drains": {"a": {"words": "it waits", "isPassing": true}},
        "moving": [[{"kind": "Deployment", "key": "shop/web"}, {"at": TIME, "pods": 1}]],
    });
    [state, updates, json!({"usable": [{"id": "asg", "max": 3}], "broken": [], "isPartial": false})]
}

fn read_version_1([state, updates, groups]: &[Value; 3]) -> StoredState {
    read(
        json!({"data": {"state.json": state.to_string(), "updates.json": updates.to_string(), "groups.json": groups.to_string()}}),
    )
}

#[test]
fn version_1_is_read_completely_and_survives_being_written_again() {
    let (documents, time) = (version_1(), TIME.parse::<Timestamp>().unwrap());
    let StoredState { state, unreadable, .. } = read_version_1(&documents);
    assert_eq!(unreadable, []);
    let Removals { under_way, unneeded, failures, cool_downs, .. } = &state.removals;
    let steps: Vec<_> = under_way.values().map(|removal| removal.step).collect();
    assert_eq!(steps, [Step::DrainNode, Step::StopLastPods, Step::RemoveMachine, Step::AwaitDeletion]);
    let Operation { target, began, progressed, .. } = &under_way["a"];
    assert_eq!(
        (target.pods, &*target.uid, *began, progressed.duration_since(time).as_secs()),
        (2, "u", time, 60)
    );
    assert_eq!((unneeded["e"], failures["f"].count, cool_downs.last_added), (time, 2, Some(time)));

    let replacements: Vec<_> = state
        .replacements
        .values()
        .map(|replacement| (replacement.step, replacement.target.order.is_some()))
        .collect();
    assert_eq!(replacements, [(Step::OrderNode, false), (Step::AwaitNode, true), (Step::EvictPod, false)]);
    assert_eq!(
        [json!(state.groups), json!(state.addable_nodes)],
        ["groups", "addableNodes"].map(|key| documents[0][key].clone())
    );
    let paused = &state.updates.vpas[&Key::new("shop", "paused")];
    assert_eq!(&*paused.pauses[&PauseReason::PodsRefused].evidence, "denied");
    assert_eq!(
        paused.trial.as_ref().map(|trial| (trial.field, trial.value)),
        Some((Default::default(), "100m".parse().ok()))
    );
    assert_eq!((state.updates.under_way(), state.polled_groups.as_ref().unwrap().usable[0].max), (2, 3));

    assert_eq!(round_trip(&state).state, state);
}

#[test]
fn an_unreadable_record_is_set_aside_and_the_other_records_are_kept() {
    let mut documents = version_1();
    let whole = read_version_1(&documents).state;
    let mut expected = State::clone(&whole);
    expected.removals.under_way.remove("a");
    expected.updates.vpas.remove(&Key::new("shop", "paused"));

    documents[0]["removals"]["underWay"]["a"]["stage"] = "Surging".into();
    documents[1]["vpas"]["shop/paused"]["pauses"] = json!({"Surging": {}});
    let mut patch = whole.encode().patch(&[]);
    let text = patch["data"][RECORDS_KEY].as_str().unwrap();
    patch["data"][RECORDS_KEY] =
        text.replace(r#""step":"DrainNode""#, r#""step":"Surging""#).replace("PodsRefused", "Surging").into();
    for StoredState { state, unreadable, .. } in [read_version_1(&documents), read(patch)] {
        assert_eq!((&*state, unreadable.len()), (&expected, 2));
        assert!(unreadable.iter().all(|record| record.error.contains("Surging")));
        assert_eq!(
            state.encode().patch(&unreadable)["data"][SET_ASIDE_KEY]
                .as_str()
                .unwrap()
                .matches("Surging")
                .count(),
            2
        );
    }
}

#[test]
fn a_truncated_document_keeps_the_records_before_the_cut() {
    let state = large_state(0, &[2000]);
    let mut patch = state.encode().patch(&[]);
    let gzip = patch["binaryData"][COMPRESSED_RECORDS_KEY].as_str().unwrap();
    patch["binaryData"][COMPRESSED_RECORDS_KEY] = gzip[..gzip.len() / 8 * 4].into();
    let stored = read(patch);
    assert!(stored.state.updates.vpas.len() > 800 && !stored.unreadable.is_empty());

    let stored =
        read(json!({"data": {"state.json": version_1()[0].to_string(), "updates.json": "{\"vpas\": {"}}));
    assert_eq!((stored.state.groups.len(), stored.unreadable.len()), (1, 1));
}

/// A state with `groups` three-zone groups of 100 labels each. Each entry of `namespaces` adds a namespace with
/// that many paused workloads. Every value that varies in a real cluster varies here too, because repeated values
/// compress to almost nothing.
fn large_state(groups: usize, namespaces: &[usize]) -> State {
    let (mut rng, mut state) = (fastrand::Rng::with_seed(1), State::default());
    let mut random = |length| (0..length).map(|_| rng.digit(16)).collect::<String>();
    for at in 0..groups {
        let group = Name::from(format!("MachineDeployment/machines/pool-{at:03}"));
        let label = |n| match n % 10 {
            0 => (format!("example.com/team-label-{n}"), random(8)),
            _ => (
                format!("feature.node.kubernetes.io/cpu-cpuid.FEATURE{n}"),
                (&random(1)[..] < "8").to_string(),
            ),
        };
        let labels: Labels = (0..100).map(label).collect();
        let zones = ["a", "b", "c"]
            .map(|zone| [("topology.kubernetes.io/zone", format!("eu-west-1{zone}"))].into_iter().collect());
        let room =
            serde_json::from_value(json!({"cpu": "7910m", "memory": 31_000_000 + at, "pods": 110})).unwrap();
        let addable = AddableNode { group: group.clone(), room, ..AddableNode::default() };
        state.addable_nodes.extend(
            zones.iter().map(|zone| AddableNode { labels: labels.overlaid(zone), ..addable.clone() }),
        );
        let (model, capacity, allocatable) = (Some(random(17).into()), addable.room.clone(), addable.room);
        let learnt = NodeTemplate {
            shape: random(8).into(),
            model,
            labels,
            zones: zones.into(),
            capacity,
            allocatable,
            ..Default::default()
        };
        state.groups.insert(group, GroupRecord { learnt: Some(learnt), ..GroupRecord::default() });
    }
    for (namespace, at) in namespaces
        .iter()
        .enumerate()
        .flat_map(|(namespace, count)| (0..*count).map(move |at| (namespace, at)))
    {
        let name = format!("service-{}", random(8));
        let metadata = json!({"namespace": format!("team-{namespace}"), "name": name, "uid": random(36)});
        let spec = json!({"targetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}});
        let autoscaler = Vpa::decode(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap();
        let refused = Timestamp::new(1_800_000_000 + at as i64 / 10, at as i32 / 10 * 7919).unwrap();
        let evidence = format!(
            "pods \"{name}-{}-{}\" is forbidden: ValidatingAdmissionPolicy 'small' with binding 'small' denied request: {}",
            random(10),
            random(5),
            "no container may request more than 200m of CPU; see the platform team's guide. ".repeat(5),
        );
        let pause = Pause {
            until: refused + jiff::SignedDuration::from_hours(1),
            is_over: false,
            count: 1,
            evidence: evidence.into(),
            pod: None,
        };
        let record = state.updates.record_of(&autoscaler);
        (record.size_refused_at, record.pauses) = (Some(refused), [(PauseReason::PodsRefused, pause)].into());
    }
    state
}

#[test]
fn there_is_room_for_500_groups_and_15_000_paused_workloads_at_once() {
    let state = large_state(500, &[100; 150]);
    let encoded = state.encode();
    let stored = read(encoded.patch(&[]));
    assert!(
        encoded.bytes < (1 << 20) - (64 << 10)
            && stored.omissions.iter().all(|omission| *omission == Omission::Messages)
    );
    assert!(stored.state.groups == state.groups && stored.state.addable_nodes == state.addable_nodes);
    assert!(
        state.updates.vpas.keys().all(|vpa| stored
            .state
            .updates
            .pause(vpa, PauseReason::PodsRefused)
            .is_some())
    );
}

#[test]
fn omissions_are_recorded_and_the_largest_namespace_is_omitted_first() {
    let mut state = large_state(2, &[1000, 20]);
    state.removals = read_version_1(&version_1()).state.removals.clone();
    let omissions = |room| {
        let encoded = state.encode_within(room);
        let stored = read(encoded.patch(&[]));
        assert!(
            encoded.bytes <= room
                && stored.state.removals == state.removals
                && stored.omissions == encoded.omissions
        );
        (Vec::from_iter(stored.omissions), stored.state.updates.vpas.len(), stored.state.addable_nodes.len())
    };
    assert_eq!(omissions(100_000), (vec![], 1020, 6));
    assert_eq!(omissions(38_000), (vec![Omission::Messages], 1020, 6));
    assert_eq!(omissions(10_000), (vec![Omission::Messages, Omission::Namespace("team-0".into())], 20, 6));
    assert_eq!(omissions(900).2, 0);
}

#[test]
fn another_version_and_a_field_of_the_wrong_type_are_reported() {
    for (data, expected) in [
        (json!({"version": "3", "records.cbor": ""}), "version: 3"),
        (json!({"state.json": r#"{"removals": {"underWay": [1]}}"#}), "[1]"),
    ] {
        let unreadable = read(json!({"data": data})).unreadable;
        assert!(matches!(&unreadable[..], [only] if only.text == expected), "{unreadable:?}");
    }
}

#[test]
fn the_history_merges_replicas_is_bounded_for_each_workload_and_skips_a_damaged_line() {
    let (mut history, mut rng) = (History::default(), fastrand::Rng::with_seed(0));
    let change = |workload: String, pod: usize, message: String| PastChange {
        pods: vec![format!("pod-{pod}").into()],
        message: message.into(),
        ..PastChange::new(
            ChangeKind::Resize,
            "Deployment",
            Key::new("shop", workload),
            jiff::Timestamp::UNIX_EPOCH,
        )
    };
    let stored = |history: &History, edit: fn(&str) -> String| {
        let mut patch = history.patch();
        patch["metadata"]["name"] = History::CONFIG_MAP.into();
        ["data", "binaryData"]
            .into_iter()
            .for_each(|field| patch[field].as_object_mut().unwrap().retain(|_, it| !it.is_null()));
        assert!(patch.to_string().len() < 1 << 20);
        History::read(&serde_json::from_str(&edit(&patch.to_string())).unwrap())
    };
    (0..30).for_each(|pod| _ = history.add(change("quiet".into(), pod, String::new())));
    (0..5000).for_each(|at| _ = history.add(change("noisy".into(), 0, at.to_string())));
    assert_eq!((history.0.len(), &*history.0[0].pods_in_brief()), (101, "pod-25 +29 more"));
    assert_eq!(stored(&history, str::to_owned), history);
    assert_eq!(stored(&history, |text| text.replacen("Resize", "?", 1)).0, history.0[1..]);

    (0..3000).for_each(|at| {
        _ = history.add(change(at.to_string(), 0, (0..2000).map(|_| rng.alphanumeric()).collect()))
    });
    let kept = stored(&history, str::to_owned).0;
    assert!(history.0.len() == 2000 && kept.len() > 500 && history.0.ends_with(&kept));
}

#[test]
fn a_kill_under_a_limit_that_was_not_lowered_is_not_blamed_on_the_shrink() {
    let is_in_doubt = |container: &str, field: &str| {
        let cut = json!({"container": container, "resource": "memory", "field": field, "from": 2, "to": 1});
        let (at, symptom) = ("2025-01-01T00:00:00Z", json!({"OomKill": "app"}));
        let harm = json!({"at": at, "pod": "web-0", "symptom": symptom});
        let put_back: PutBack =
            serde_json::from_value(json!({"at": at, "until": at, "cuts": [cut], "harm": harm})).unwrap();
        put_back.to_string().contains("may not be the cause")
    };
    assert_eq!(
        [is_in_doubt("app", "limit"), is_in_doubt("app", "request"), is_in_doubt("proxy", "limit")],
        [false, true, true]
    );
}
