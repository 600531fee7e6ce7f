use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Labels, Object, Pod};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, IgnoredAny>")]
pub struct Service {
    pub key: Key,
    selector: Labels,
}

impl Service {
    /// Such a Service would drop a pod that a surge releases. The cache keeps no other Service.
    pub fn selects_one_replica_set(&self) -> bool {
        self.selector.get(Pod::TEMPLATE_HASH).is_some()
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        self.selector.iter().all(|(key, value)| pod.labels.value(key) == Some(value))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    selector: Option<Labels>,
}

impl From<Object<Spec, IgnoredAny>> for Service {
    fn from(Object { metadata, spec, .. }: Object<Spec, IgnoredAny>) -> Self {
        Self { key: metadata.key(), selector: spec.selector.unwrap_or_default() }
    }
}
