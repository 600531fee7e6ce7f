//! The setting `rules`, which gives workloads a VPA without one being written.

use serde::Deserialize;
use serde_json::Value;

use super::ValueError;
use crate::{
    api::{ControlledValues, LimitPolicy, UpdateMode},
    model::{Name, OwnerKind, Quantity, Resource, Selector},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(
    default,
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a rule, such as {namespaces: [shop], mode: InPlace}"
)]
pub struct Rule {
    pub namespaces: Option<Vec<NamePattern>>,
    pub namespace_selector: Option<LabelSelector>,
    pub kinds: Option<Vec<Name>>,
    pub workloads: Option<Vec<NamePattern>>,
    pub selector: Option<LabelSelector>,
    pub mode: Option<UpdateMode>,
    pub min_allowed: ByResource<Quantity>,
    pub max_allowed: ByResource<Quantity>,
    pub controlled_resources: Option<Vec<Name>>,
    pub controlled_values: Option<ControlledValues>,
    pub limit_policy: ByResource<LimitPolicy>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map with cpu, memory or both")]
pub struct ByResource<T> {
    cpu: Option<T>,
    memory: Option<T>,
}

impl<T> Default for ByResource<T> {
    fn default() -> Self {
        Self { cpu: None, memory: None }
    }
}

impl<T: Copy> ByResource<T> {
    pub fn get(&self, resource: Resource) -> Option<T> {
        match resource {
            Resource::Cpu => self.cpu,
            Resource::Memory => self.memory,
        }
    }
}

/// A name in which `*` stands for any characters.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct NamePattern(String);

impl TryFrom<Value> for NamePattern {
    type Error = ValueError;

    fn try_from(written: Value) -> Result<Self, ValueError> {
        let text = written.as_str().map_or_else(|| written.to_string(), str::to_owned);
        let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || "-.*".contains(it);
        // `.*` is a regular expression's wildcard, and no namespace has a dot.
        match !text.is_empty() && text.chars().all(is_allowed) && !text.contains(".*") {
            true => Ok(Self(text)),
            false => Err(ValueError::NotANamePattern(written)),
        }
    }
}

impl NamePattern {
    pub fn is_exactly(&self, name: &str) -> bool {
        self.0 == name
    }

    pub fn is_everything(&self) -> bool {
        self.0 == "*"
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut parts = self.0.split('*');
        let rest = parts.next().and_then(|first| name.strip_prefix(first));
        let Some(last) = parts.next_back() else { return rest == Some("") };
        let rest = rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
        rest.is_some_and(|rest| rest.ends_with(last))
    }
}

/// Read strictly, because a selector whose keys were all ignored would match everything.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct LabelSelector(pub Selector);

impl TryFrom<Value> for LabelSelector {
    type Error = ValueError;

    fn try_from(written: Value) -> Result<Self, ValueError> {
        let has_known_keys = written
            .as_object()
            .is_some_and(|map| map.keys().all(|key| key == "matchLabels" || key == "matchExpressions"));
        let selector = Selector::deserialize(&written).ok().filter(|it| has_known_keys && it.is_valid());
        selector.map(Self).ok_or(ValueError::NotASelector(written))
    }
}

impl Rule {
    /// Each problem is a key within the rule, and what is wrong with its value.
    pub(super) fn contradictions(&self) -> Vec<(String, &'static str)> {
        let is_kind = |name: &Name| OwnerKind::BUILT_IN.iter().any(|kind| kind.name() == &**name);
        let is_resource = |name: &Name| Resource::ALL.iter().any(|resource| resource.name() == &**name);
        let not_empty = "must not be empty; leave the key out to select everything";
        let mut checks = vec![
            (self.namespaces.as_ref().is_none_or(|it| !it.is_empty()), "namespaces".into(), not_empty),
            (self.workloads.as_ref().is_none_or(|it| !it.is_empty()), "workloads".into(), not_empty),
            (
                self.kinds.as_ref().is_none_or(|it| !it.is_empty() && it.iter().all(is_kind)),
                "kinds".into(),
                "must list some of Deployment, StatefulSet, DaemonSet, CronJob, ReplicaSet, ReplicationController and Job",
            ),
            (
                self.controlled_resources
                    .as_ref()
                    .is_none_or(|it| !it.is_empty() && it.iter().all(is_resource)),
                "controlledResources".into(),
                "must list cpu, memory or both",
            ),
        ];
        for resource in Resource::ALL {
            let [min, max] = [&self.min_allowed, &self.max_allowed].map(|bounds| bounds.get(resource));
            for (key, bound) in [("minAllowed", min), ("maxAllowed", max)] {
                let key = format!("{key}.{resource}");
                let (least, rule) = match resource {
                    Resource::Cpu => (1, "must be whole millicores, and at least 1m"),
                    Resource::Memory => {
                        (1 << 20, "must be whole bytes, and at least 1Mi; write it like 512Mi")
                    }
                };
                let is_valid =
                    |it| resource.amount(it) == resource.amount_down(it) && resource.amount(it) >= least;
                checks.push((bound.is_none_or(is_valid), key, rule));
            }
            let is_ordered = min.zip(max).is_none_or(|(min, max)| min <= max);
            checks.push((is_ordered, format!("maxAllowed.{resource}"), "must not be below minAllowed"));
        }
        checks.into_iter().filter(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule)).collect()
    }
}
