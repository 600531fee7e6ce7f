//! Converts the cluster-autoscaler flags that do not map to a single value of a single setting.

use serde_json::{Value, json};

use super::{
    convert,
    flags::{FlagMapping, ValueFormat, mapping_of},
};

/// Whether only cluster-autoscaler has this flag, and no component of the VPA does.
pub fn is_exclusive_flag(name: &str) -> bool {
    match mapping_of(name) {
        FlagMapping::Setting(key, _) => key.starts_with("nodes.") && name != "namespace",
        FlagMapping::Converted(_) => true,
        _ => name == "cloud-provider",
    }
}

/// The keys and values that one occurrence of a flag sets. The caller concatenates the lists of repeated flags.
pub fn settings(
    name: &str,
    value: Option<&str>,
    provider: Option<&str>,
) -> Result<Vec<(&'static str, Value)>, &'static str> {
    if name == "scale-down-unready-enabled" {
        let never = (convert(value, ValueFormat::Switch)? == false)
            .then(|| ("nodes.scaleDown.unreadyTime", "3650d".into()));
        return Ok(never.into_iter().collect());
    }
    let text = convert(value, ValueFormat::Text)?;
    let text = text.as_str().unwrap_or_default();
    match name {
        "cores-total" => range(text, "", ["nodes.scaleDown.minCoresTotal", "nodes.maxCoresTotal"]),
        "memory-total" => range(text, "Gi", ["nodes.scaleDown.minMemoryTotal", "nodes.maxMemoryTotal"]),
        "nodes" if provider.is_some_and(|provider| provider != "aws") => {
            Err("only the AWS provider accepts groups by name")
        }
        "nodes" => named_group(text)
            .map(|group| vec![("nodes.aws.groups", json!([group]))])
            .ok_or("its value is not min:max:name"),
        _ => discovery(text).map(|setting| vec![setting]),
    }
}

/// Says what a drain will do with a workload's only pod, under the imported settings of scale-down.
pub fn choice_for_only_pods(scale_down: &Value) -> Option<String> {
    let min_replicas = scale_down["minReplicas"].as_u64();
    let source = if min_replicas.is_some() {
        "taken from --min-replica-count"
    } else {
        "left at plimsoll's default of 2"
    };
    let effect = match min_replicas {
        _ if scale_down["enabled"] != true => return None,
        Some(0 | 1) => "is evicted if a new pod cannot start first",
        None | Some(2) => {
            "keeps its node unless a new pod can start first, the pod is marked safe to evict, or its \
             PodDisruptionBudget allows the eviction; with 0 it is evicted, as under cluster-autoscaler"
        }
        Some(_) => "keeps its node",
    };
    Some(format!("nodes.scaleDown.minReplicas is {source}, so a workload's only pod {effect}"))
}

fn range(
    text: &str,
    unit: &'static str,
    keys: [&'static str; 2],
) -> Result<Vec<(&'static str, Value)>, &'static str> {
    let ends: [_; 2] = text.split_once(':').ok_or("its value is not min:max")?.into();
    let set = keys.into_iter().zip(ends).filter(|(_, end)| end.trim() != "0");
    set.map(|(key, end)| Ok((key, convert(Some(end), ValueFormat::Unit(unit))?))).collect()
}

fn named_group(text: &str) -> Option<Value> {
    let mut parts = text.splitn(3, ':');
    let [min, max] = [parts.next()?, parts.next()?].map(|size| size.parse::<u32>().ok());
    Some(json!({"name": parts.next()?, "min": min?, "max": max?}))
}

fn discovery(text: &str) -> Result<(&'static str, Value), &'static str> {
    if let Some(tags) = text.strip_prefix("asg:tag=") {
        return Ok(("nodes.aws.tags", convert(Some(tags), ValueFormat::List)?));
    }
    let parts =
        text.strip_prefix("clusterapi:").ok_or("only asg:tag= and clusterapi: can be carried over")?;
    let mut filter = json!({});
    for part in parts.split(',').filter(|part| !part.is_empty()) {
        match part.split_once('=').ok_or("its parts are not all key=value")? {
            (key @ ("namespace" | "clusterName"), value) => filter[key] = value.into(),
            (label, value) => filter["labels"][label] = value.into(),
        }
    }
    Ok(("nodes.clusterApi.discovery", json!([filter])))
}
