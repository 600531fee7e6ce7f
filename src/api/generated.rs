//! How a generated VPA is named and recognised.

use std::hash::Hasher;

use fnv::FnvHasher;

use super::{LimitPolicy, UpdatePolicy, Vpa};
use crate::model::{Key, Owner, Resource, truncated};

impl Vpa {
    /// Marks a generated VPA, and says which label or rule asks for it.
    pub const GENERATED: &str = "plimsoll.dev/generated-from";

    /// A copy under another name is not generated, even if it still has the annotation.
    pub fn is_generated(&self) -> bool {
        self.annotations.get(Self::GENERATED).is_some() && self.key == Self::generated_key(&self.target)
    }

    /// Checkpoints go by the VPA's name, so this must never change.
    pub fn generated_key(target: &Owner) -> Key {
        let mut name = format!("plimsoll-{}-{}", target.kind.name().to_lowercase(), target.key.name);
        if name.len() > MAX_NAME_LENGTH {
            let mut hasher = FnvHasher::default();
            hasher.write(name.as_bytes());
            let stem = truncated(&name, MAX_NAME_LENGTH - 17).trim_end_matches(['.', '-']);
            name = format!("{stem}-{:016x}", hasher.finish());
        }
        Key::new(target.key.namespace.clone(), name)
    }

    /// This VPA with the generated fields of `new`.
    pub fn regenerated_as(&self, new: Self) -> Self {
        let is_limit_policy =
            |key: &str| Resource::ALL.into_iter().any(|it| LimitPolicy::annotation(it) == key);
        let kept = self
            .annotations
            .iter()
            .filter(|(key, _)| !is_limit_policy(key) && new.annotations.get(key).is_none());
        let update_policy = self.update_policy.clone().unwrap_or_default();
        Self {
            annotations: kept
                .fold(new.annotations.clone(), |all, (key, value)| all.with(key, value.to_string())),
            update_policy: Some(UpdatePolicy { update_mode: Some(new.mode()), ..update_policy }),
            container_policies: new.container_policies,
            recommenders: new.recommenders,
            ..self.clone()
        }
    }
}

/// Leaves room for a container's name in the name that the upstream VPA gives a checkpoint.
const MAX_NAME_LENGTH: usize = 189;
