use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Name, Object, ResourceList};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<WireSpec, IgnoredAny>")]
pub struct LimitRange {
    pub key: Key,
    pub containers: Limits,
    pub pods: Limits,
}

/// The entry of one type. The API server allows no second one in the same object.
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
        let of =
            |kind| spec.limits.iter().flatten().find(|it| &*it.kind == kind).cloned().unwrap_or_default();
        let mut containers = of("Container");
        // The API server fills these in; a file has not been through it.
        containers.default.fill_from(&containers.max);
        containers.default_request.fill_from(&containers.default);
        containers.default_request.fill_from(&containers.min);
        Self { key: metadata.key(), containers, pods: of("Pod") }
    }
}
