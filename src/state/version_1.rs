//! Reads the first format, which had three JSON documents and no version key.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{NodeOrder, Removal, Replacement, Step, StoredState, record::Record};
use crate::model::{Labels, Name};

pub const KEYS: [&str; 3] = ["state.json", "updates.json", "groups.json"];

pub fn read(data: &Labels, stored: &mut StoredState) {
    let [state, updates, groups] = KEYS.map(|key| {
        let text = data.get(key).unwrap_or("null");
        serde_json::from_str::<Value>(text)
            .inspect_err(|error| stored.set_aside(text, error))
            .unwrap_or_default()
    });
    let removals = &state["removals"];
    let maps = [&state, &updates, &groups, removals, &state["groups"], &state["replies"], &updates["vpas"]];
    let maps = maps.into_iter().chain(["unneeded", "failures", "underWay"].map(|key| &removals[key]));
    let lists = [&state["addableNodes"], &updates["moving"]].into_iter();
    let misshapen = maps.filter(|map| !map.is_object()).chain(lists.filter(|list| !list.is_array()));
    for value in misshapen.filter(|value| !value.is_null()) {
        stored.set_aside(&value.to_string(), "a field has the wrong JSON type");
    }
    let unchanged = (items(&state["addableNodes"]).map(|node| json!({"addableNode": node})))
        .chain(
            entries(&state["groups"]).map(|(id, record)| json!({"group": {"group": id, "record": record}})),
        )
        .chain(
            entries(&removals["unneeded"])
                .map(|(node, since)| json!({"unneededNode": {"node": node, "since": since}})),
        )
        .chain(
            entries(&removals["failures"])
                .map(|(node, failure)| json!({"failedRemoval": {"node": node, "failure": failure}})),
        )
        .chain(removals.is_object().then(|| json!({"coolDowns": removals})))
        .chain(entries(&updates["vpas"]).map(|(vpa, record)| json!({"vpa": {"vpa": vpa, "record": record}})))
        .chain(
            items(&updates["moving"])
                .map(|pair| json!({"movedPods": {"workload": pair[0], "underWay": pair[1]}})),
        )
        .chain(groups.is_object().then(|| json!({"polledGroups": groups})));
    let mut add = |source: &Value, record: serde_json::Result<Record>| match record {
        Ok(record) => stored.add(record),
        Err(error) => stored.set_aside(&source.to_string(), error),
    };
    unchanged.for_each(|source| add(&source, Record::deserialize(&source)));
    for (node, source) in entries(&removals["underWay"]) {
        add(&json!({node: source}), removal(node, source));
    }
    for (vpa, record) in entries(&updates["vpas"]).filter(|(_, record)| !record["demand"].is_null()) {
        add(&json!({vpa: record["demand"]}), replacement(vpa, &record["demand"], &state["replies"][vpa]));
    }
}

fn removal(node: &str, source: &Value) -> serde_json::Result<Record> {
    #[derive(Deserialize)]
    enum Stage {
        Draining,
        Emptied,
        Asked,
        Accepted,
    }
    let mut operation = Removal::deserialize(source)?.begin(Timestamp::deserialize(&source["began"])?);
    operation.progressed = Timestamp::deserialize(&source["progressed"])?;
    operation.step = match Stage::deserialize(&source["stage"])? {
        Stage::Draining => Step::DrainNode,
        Stage::Emptied => Step::StopLastPods,
        Stage::Asked => Step::RemoveMachine,
        Stage::Accepted => Step::AwaitDeletion,
    };
    Ok(Record::Removal { node: node.into(), operation })
}

/// In version 1, the updater stored a demand for a node, and the scaler stored its reply separately.
fn replacement(vpa: &str, demand: &Value, reply: &Value) -> serde_json::Result<Record> {
    let reply = if reply["since"] == demand["since"] { reply } else { &Value::Null };
    let order = Option::<(Name, Timestamp)>::deserialize(&reply["ordered"])?
        .map(|(group, at)| NodeOrder { group, at });
    let mut operation = Replacement { pod: Name::deserialize(&demand["pod"])?, order, is_surge: false }
        .begin(Timestamp::deserialize(&demand["since"])?);
    if reply["outlook"] == "Fits" {
        operation.step = Step::EvictPod;
    } else if let Some(at) = operation.target.order.as_ref().map(|order| order.at) {
        operation.go_to(Step::AwaitNode, at);
    }
    Ok(Record::Replacement { vpa: vpa.to_owned().into(), operation })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}
