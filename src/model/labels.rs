//! Labels and annotations: small sorted maps that replicas can share.

use std::{collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Name, share};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<Name, Name>")]
pub struct Labels(Arc<[(Name, Name)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.value(key).map(|value| &**value)
    }

    pub fn value(&self, key: &str) -> Option<&Name> {
        let at = self.0.binary_search_by(|(listed, _)| (**listed).cmp(key)).ok()?;
        Some(&self.0[at].1)
    }

    /// The entries of both maps. For a key that both have, `later` wins.
    pub fn overlaid(&self, later: &Self) -> Self {
        self.iter().chain(later.iter()).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Saves memory by sharing `other`'s allocations: the whole map if the two are equal, and otherwise each equal
    /// key and value.
    pub fn share_with(&mut self, other: &Self) {
        share(self, other);
        for (key, value) in Arc::get_mut(&mut self.0).into_iter().flatten() {
            if let Ok(at) = other.0.binary_search_by(|(listed, _)| listed.cmp(key)) {
                share(key, &other.0[at].0);
                share(value, &other.0[at].1);
            }
        }
    }

    pub fn filtered(&self, keep: impl Fn(&Name, &Name) -> bool) -> Self {
        Self(self.0.iter().filter(|(key, value)| keep(key, value)).cloned().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Name)> {
        self.0.iter().map(|(key, value)| (key, value))
    }
}

impl From<BTreeMap<Name, Name>> for Labels {
    fn from(map: BTreeMap<Name, Name>) -> Self {
        if map.is_empty() { Self::default() } else { Self(map.into_iter().collect()) }
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// If a key is repeated, its last value wins.
impl<K: Into<Name>, V: Into<Name>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect::<BTreeMap<_, _>>().into()
    }
}

/// The annotations that plimsoll reads. The rest, which can be as large as the object, are skipped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations(Labels);

const READ_PREFIXES: [&str; 17] = [
    "autoscaling.x-k8s.io/consume-",
    "karpenter.sh/do-not-",
    "descheduler.alpha.kubernetes.io/prefer-no-eviction",
    "delay-deletion.cluster-autoscaler.kubernetes.io/",
    "deprecated.daemonset.template.generation",
    "cluster-autoscaler.kubernetes.io/",
    "pv.kubernetes.io/bind-completed",
    "volume.kubernetes.io/selected-node",
    "volume.beta.kubernetes.io/storage-class",
    "storage.alpha.kubernetes.io/migrated-plugins",
    "vpaUpdates",
    "vpaObservedContainers",
    "vpa-post-processor.kubernetes.io/",
    "plimsoll.dev/",
    "vpaCpuStartupBoost/",
    "cluster.x-k8s.io/",
    "capacity.cluster-autoscaler.kubernetes.io/",
];

impl Annotations {
    /// Any value but `false` counts as set, so that a mistyped value still protects a pod.
    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
    }
    pub fn with(&self, key: &str, value: String) -> Self {
        Self(self.0.overlaid(&[(key, value)].into_iter().collect()))
    }
}

impl Deref for Annotations {
    type Target = Labels;

    fn deref(&self) -> &Labels {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(AnnotationsVisitor)
    }
}

struct AnnotationsVisitor;

impl<'de> de::Visitor<'de> for AnnotationsVisitor {
    type Value = Annotations;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of annotations")
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<Annotations, M::Error> {
        let mut kept = BTreeMap::new();
        while let Some(key) = map.next_key::<String>()? {
            if READ_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) {
                kept.insert(key.into(), map.next_value()?);
            } else {
                map.next_value::<de::IgnoredAny>()?;
            }
        }
        Ok(Annotations(kept.into()))
    }
}
