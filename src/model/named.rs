use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Object};

/// An object of which plimsoll needs to know only that it exists.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<IgnoredAny, IgnoredAny>")]
pub struct Named {
    pub key: Key,
}

impl From<Object<IgnoredAny, IgnoredAny>> for Named {
    fn from(Object { metadata, .. }: Object<IgnoredAny, IgnoredAny>) -> Self {
        Self { key: metadata.key() }
    }
}
