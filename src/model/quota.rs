use serde::Deserialize;

use super::{Key, Name, Object, PodSpec, Qos, ResourceList};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<WireSpec, WireStatus>")]
pub struct ResourceQuota {
    pub key: Key,
    pub hard: ResourceList,
    pub used: ResourceList,
    scopes: Vec<Scope>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scope {
    scope_name: Name,
    operator: Name,
    values: Vec<Name>,
}

impl ResourceQuota {
    pub fn has_the_same_rules(&self, other: &Self) -> bool {
        (&self.hard, &self.scopes) == (&other.hard, &other.scopes)
    }

    /// Whether the pod is within every scope.
    pub fn covers(&self, pod: &PodSpec) -> bool {
        self.scopes.iter().all(|scope| match &*scope.scope_name {
            "Terminating" => pod.has_deadline,
            "NotTerminating" => !pod.has_deadline,
            "BestEffort" => pod.qos() == Qos::BestEffort,
            "NotBestEffort" => pod.qos() != Qos::BestEffort,
            "CrossNamespacePodAffinity" => pod.has_cross_namespace_affinity,
            "PriorityClass" => {
                let has_class = !pod.priority_class.is_empty();
                match &*scope.operator {
                    "In" => has_class && scope.values.contains(&pod.priority_class),
                    "NotIn" => !(has_class && scope.values.contains(&pod.priority_class)),
                    "DoesNotExist" => !has_class,
                    _ => has_class,
                }
            }
            _ => false,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    hard: ResourceList,
    scopes: Vec<Name>,
    scope_selector: ScopeSelector,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ScopeSelector {
    match_expressions: Vec<Scope>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireStatus {
    hard: ResourceList,
    used: ResourceList,
}

impl From<Object<WireSpec, WireStatus>> for ResourceQuota {
    fn from(Object { metadata, spec, status, .. }: Object<WireSpec, WireStatus>) -> Self {
        // The API server enforces `status.hard`, and `spec.hard` will soon replace it, so the lower value applies.
        let mut hard = status.hard;
        for (name, next) in spec.hard.iter() {
            hard.set(name.clone(), hard.get(name.clone()).map_or(next, |enforced| enforced.min(next)));
        }
        let named = spec.scopes.into_iter().map(|scope_name| Scope { scope_name, ..Scope::default() });
        let scopes = named.chain(spec.scope_selector.match_expressions).collect();
        Self { key: metadata.key(), hard, used: status.used, scopes }
    }
}
