//! Puts scale-down's taints and cordon on a node, and takes them off.

use jiff::Timestamp;
use kube::{
    Client,
    api::{GetParams, Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};

use crate::{
    feed::ApiError,
    model::{Mark, Node},
};

/// Gives the node this mark, or clears its mark. Returns whether a write was needed.
///
/// A patch replaces the whole list of taints, so the write is conditional on a fresh read of the node.
pub async fn set(client: &Client, node: &Node, mark: Option<Mark>) -> Result<bool, ApiError> {
    let nodes = Request::new("/api/v1/nodes");
    let fresh: Value = client.request(nodes.get(&node.name, &GetParams::default())?).await?;
    let Some(patch) = patch(&fresh, mark, Timestamp::now()).filter(|_| fresh["metadata"]["uid"] == *node.uid)
    else {
        return Ok(false);
    };
    client.request_text(nodes.patch(&node.name, &PatchParams::default(), &Patch::Merge(patch))?).await?;
    Ok(true)
}

fn patch(node: &Value, mark: Option<Mark>, now: Timestamp) -> Option<Value> {
    let old_annotation = node["metadata"]["annotations"][Mark::ANNOTATION].as_str();
    let was_leaving = old_annotation.is_some_and(|value| value != Mark::CANDIDATE);
    let is_cordoned_by_others =
        node["spec"]["unschedulable"] == true && old_annotation != Some(Mark::LEAVING_OUR_CORDON);
    let annotation = mark.map(|mark| match mark {
        Mark::Unneeded => Mark::CANDIDATE,
        Mark::Leaving if is_cordoned_by_others => Mark::LEAVING_THEIR_CORDON,
        Mark::Leaving => Mark::LEAVING_OUR_CORDON,
    });
    let mut taints = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
    if annotation == old_annotation
        && mark.is_none_or(|mark| taints.iter().any(|taint| taint["key"] == mark.taint_key()))
    {
        return None;
    }
    let is_leaving = mark == Some(Mark::Leaving);
    taints.retain(|taint| {
        taint["key"] != Mark::Unneeded.taint_key()
            && (taint["key"] != Mark::Leaving.taint_key() || !(was_leaving || is_leaving))
    });
    let effect = if is_leaving { "NoSchedule" } else { "PreferNoSchedule" };
    taints.extend(mark.map(
        |mark| json!({"key": mark.taint_key(), "value": now.as_second().to_string(), "effect": effect}),
    ));
    Some(json!({
        "metadata": {"resourceVersion": node["metadata"]["resourceVersion"], "annotations": {Mark::ANNOTATION: annotation}},
        "spec": {"taints": taints, "unschedulable": is_leaving || is_cordoned_by_others},
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unmarking_keeps_the_taints_and_cordon_that_others_set() {
        for was_cordoned in [false, true] {
            let spec = json!({"taints": [{"key": "theirs"}], "unschedulable": was_cordoned});
            let mut node = json!({"spec": spec});
            for mark in [Some(Mark::Unneeded), Some(Mark::Leaving)] {
                node = patch(&node, mark, Timestamp::UNIX_EPOCH).unwrap();
                assert_eq!(patch(&node, mark, Timestamp::MAX), None);
            }
            let ours = json!({"key": "ToBeDeletedByClusterAutoscaler", "value": "0", "effect": "NoSchedule"});
            assert_eq!(node["spec"], json!({"taints": [{"key": "theirs"}, ours], "unschedulable": true}));
            assert_eq!(patch(&node, None, Timestamp::MAX).unwrap()["spec"], spec);
        }
    }
}
