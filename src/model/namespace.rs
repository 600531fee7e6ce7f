use serde::{Deserialize, de::IgnoredAny};

use super::{Annotations, Key, Labels, Object};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<IgnoredAny, IgnoredAny>")]
pub struct Namespace {
    pub key: Key,
    pub labels: Labels,
    pub annotations: Annotations,
}

impl From<Object<IgnoredAny, IgnoredAny>> for Namespace {
    fn from(Object { metadata, .. }: Object<IgnoredAny, IgnoredAny>) -> Self {
        Self { key: metadata.key(), labels: metadata.labels, annotations: metadata.annotations }
    }
}
