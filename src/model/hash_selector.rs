//! Services and NetworkPolicies that select pods by `pod-template-hash`. A surge removes that label from the old pod.

use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Labels, Object, Pod, Selector};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<ServiceSpec, IgnoredAny>")]
pub struct Service {
    pub key: Key,
    selector: Labels,
}

impl Service {
    /// The cache keeps no other Service.
    pub fn selects_on_hash(&self) -> bool {
        self.selector.get(Pod::TEMPLATE_HASH).is_some()
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        self.selector.iter().all(|(key, value)| pod.labels.value(key) == Some(value))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<PolicySpec, IgnoredAny>")]
pub struct NetworkPolicy {
    pub key: Key,
    /// Each pod selector that names the hash, and whether it can select pods of other namespaces.
    selectors: Vec<(Selector, bool)>,
}

impl NetworkPolicy {
    /// The cache keeps no other NetworkPolicy.
    pub fn selects_on_hash(&self) -> bool {
        !self.selectors.is_empty()
    }

    /// Whether the pod would be allowed other traffic without its hash.
    pub fn depends_on_hash_of(&self, pod: &Pod) -> bool {
        self.selectors.iter().any(|(selector, spans_namespaces)| {
            (*spans_namespaces || self.key.namespace == pod.key.namespace)
                && selector.matches(&pod.labels) != selector.matches_without(&pod.labels, Pod::TEMPLATE_HASH)
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ServiceSpec {
    selector: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicySpec {
    pod_selector: Option<Selector>,
    ingress: Option<Vec<Rule>>,
    egress: Option<Vec<Rule>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    #[serde(rename = "from", alias = "to")]
    peers: Option<Vec<Peer>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Peer {
    pod_selector: Option<Selector>,
    namespace_selector: Option<IgnoredAny>,
}

impl From<Object<ServiceSpec, IgnoredAny>> for Service {
    fn from(Object { metadata, spec, .. }: Object<ServiceSpec, IgnoredAny>) -> Self {
        Self { key: metadata.key(), selector: spec.selector.unwrap_or_default() }
    }
}

impl From<Object<PolicySpec, IgnoredAny>> for NetworkPolicy {
    fn from(Object { metadata, spec, .. }: Object<PolicySpec, IgnoredAny>) -> Self {
        let rules = [spec.ingress, spec.egress].into_iter().flatten().flatten();
        let selectors = rules
            .flat_map(|rule| rule.peers.unwrap_or_default())
            .filter_map(|peer| Some((peer.pod_selector?, peer.namespace_selector.is_some())))
            .chain(spec.pod_selector.map(|selector| (selector, false)))
            .filter(|(selector, _)| selector.names(Pod::TEMPLATE_HASH));
        Self { key: metadata.key(), selectors: selectors.collect() }
    }
}
