use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Name, Object, ResourceList};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<WireSpec, IgnoredAny>")]
pub struct LimitRange {
    pub key: Key,
    pub containers: Limits,
    pub pods: Limits,
}

/// A LimitRange's entry for one `type`, such as `Container`. The API server allows one entry per type.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    #[serde(rename = "type")]
    kind: Name,
    pub min: ResourceList,
    pub max: ResourceList,
    pub max_limit_request_ratio: ResourceList,
    pub default: ResourceList,
    pub default_request: ResourceList,
}

#[derive(Default, Deserialize)]
struct WireSpec {
    limits: Option<Vec<Limits>>,
}

impl From<Object<WireSpec, IgnoredAny>> for LimitRange {
    fn from(Object { metadata, spec, .. }: Object<WireSpec, IgnoredAny>) -> Self {
        let limits_of = |kind| {
            spec.limits.iter().flatten().find(|limits| &*limits.kind == kind).cloned().unwrap_or_default()
        };
        let mut containers = limits_of("Container");
        // The API server applies these defaults, but an object that is read from a file does not have them yet.
        containers.default.fill_from(&containers.max);
        containers.default_request.fill_from(&containers.default);
        containers.default_request.fill_from(&containers.min);
        Self { key: metadata.key(), containers, pods: limits_of("Pod") }
    }
}
