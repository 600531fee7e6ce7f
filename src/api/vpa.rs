//! The spec of an `autoscaling.k8s.io/v1` VerticalPodAutoscaler.

use std::{borrow::Cow, fmt, hash::Hasher};

use fnv::FnvHasher;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Condition, FieldError, LimitEvidence, LimitPolicy, Model, VpaStatus, from_json};
use crate::model::{
    Annotations, Key, Name, Object, Owner, OwnerKind, Pod, Quantity, Resize, Resource, ResourceList,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Object<WireSpec, VpaStatus>")]
pub struct Vpa {
    pub key: Key,
    pub uid: Name,
    pub resource_version: Name,
    pub generation: i64,
    /// Changes with each edit of the spec. `generation` cannot serve for this, because under a CRD without a status
    /// subresource it also rises with each status write.
    pub spec_hash: u32,
    pub created: Option<Timestamp>,
    pub annotations: Annotations,
    pub target: Owner,
    pub update_policy: Option<UpdatePolicy>,
    pub startup_boost: StartupBoost,
    pub container_policies: Vec<ContainerPolicy>,
    pub recommenders: Vec<Name>,
    pub status: VpaStatus,
    pub limit_evidence: LimitEvidence,
}

impl Vpa {
    /// On a VPA, a workload or a namespace, this annotation tells the updater to leave the running pods alone.
    pub const PAUSED: &str = "plimsoll.dev/paused";

    /// On a VPA, a workload or a namespace, this annotation takes the pods back to their written size.
    pub const RESTORE: &str = "plimsoll.dev/restore";

    /// Decodes a VPA and computes its `spec_hash`. Hashing the raw JSON works because the API server always writes
    /// a spec's keys in the same order. The hash is stored, so the algorithm must never change.
    pub fn decode(json: &str) -> Result<Self, FieldError> {
        #[derive(Deserialize)]
        struct RawSpec<'a> {
            #[serde(borrow)]
            spec: &'a RawValue,
        }
        let (vpa, mut hasher) = (from_json::<Self>(json)?, FnvHasher::default());
        hasher.write(from_json::<RawSpec>(json)?.spec.get().as_bytes());
        Ok(Self { spec_hash: hasher.finish() as u32, ..vpa })
    }

    /// A placeholder VPA in mode `Off`, for reports on a workload that has no VPA. Its name contains a slash, so it
    /// cannot collide with a real VPA.
    pub fn stand_in(target: &Owner) -> Self {
        Self {
            key: Key::new(
                target.key.namespace.clone(),
                format!("{}/{}", target.kind.name(), target.key.name),
            ),
            uid: Name::default(),
            resource_version: Name::default(),
            generation: 0,
            spec_hash: 0,
            created: None,
            annotations: Annotations::default(),
            target: target.clone(),
            update_policy: Some(UpdatePolicy { update_mode: Some(UpdateMode::Off), ..Default::default() }),
            startup_boost: StartupBoost::default(),
            container_policies: Vec::new(),
            recommenders: Vec::new(),
            status: VpaStatus::default(),
            limit_evidence: LimitEvidence::default(),
        }
    }

    pub fn is_stand_in(&self) -> bool {
        self.key.name.contains('/')
    }

    /// Whether the pod was created while the VPA had a recommendation, but was not sized. That happens while the
    /// webhook is unavailable.
    pub fn missed_at_admission(&self, pod: &Pod) -> bool {
        let provided = self.status.condition(Condition::RECOMMENDATION_PROVIDED);
        let since = self.created.max(provided.and_then(|condition| condition.last_transition_time));
        let annotations = [Pod::SEEN_AT_ADMISSION, Pod::SIZED_AT_ADMISSION, Resize::ANNOTATION];
        pod.created > since && annotations.iter().all(|key| pod.annotations.get(key).is_none())
    }

    pub fn model(&self) -> Option<Model> {
        self.annotations.get(Model::ANNOTATION)?.parse().ok()
    }

    pub fn mode(&self) -> UpdateMode {
        self.update_policy.as_ref().and_then(|policy| policy.update_mode).unwrap_or(UpdateMode::Recreate)
    }

    /// The VPA in mode `Initial` if it is in mode `Off`, to ask which sizes it would give.
    pub fn turned_on(&self) -> Cow<'_, Self> {
        let mut vpa = Cow::Borrowed(self);
        if self.mode() == UpdateMode::Off {
            vpa.to_mut().update_policy.get_or_insert_default().update_mode = Some(UpdateMode::Initial);
        }
        vpa
    }

    /// Whether the VPA changes new pods. In mode `Off` it still applies a start-up boost.
    pub fn changes_new_pods(&self) -> bool {
        let mut boosts = self.container_policies.iter().filter_map(|policy| policy.startup_boost.as_ref());
        self.mode() != UpdateMode::Off
            || self.startup_boost.cpu.is_some()
            || boosts.any(|boost| boost.cpu.is_some())
    }

    /// The container's start-up boost. A boost in its container policy, even an empty one, overrides
    /// `spec.startupBoost`.
    pub fn boost(&self, container: &str) -> Option<&CpuBoost> {
        self.policy(container).startup_boost.as_ref().unwrap_or(&self.startup_boost).cpu.as_ref()
    }

    pub fn wants_whole_cores(&self, container: &str) -> bool {
        self.annotations.get(&format!("vpa-post-processor.kubernetes.io/{container}_integerCPU"))
            == Some("true")
    }

    pub fn limit_policy(&self, resource: Resource) -> Option<LimitPolicy> {
        self.annotations.get(LimitPolicy::annotation(resource))?.parse().ok()
    }

    /// The first policy with the container's name, or else the last policy named `*`. Policies are never merged.
    pub fn policy(&self, container: &str) -> &ContainerPolicy {
        static UNRESTRICTED: std::sync::LazyLock<ContainerPolicy> =
            std::sync::LazyLock::new(Default::default);
        let policies = || self.container_policies.iter();
        policies()
            .find(|policy| &*policy.container_name == container)
            .or_else(|| policies().rfind(|policy| &*policy.container_name == "*"))
            .unwrap_or(&UNRESTRICTED)
    }

    pub fn is_served_by(&self, recommender: &str) -> bool {
        match &self.recommenders[..] {
            [] => recommender == "default" || self.is_stand_in(),
            named => named.iter().any(|name| &**name == recommender),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpdatePolicy {
    pub update_mode: Option<UpdateMode>,
    pub min_replicas: Option<i32>,
    #[serde(rename = "evictAfterOOMSeconds")]
    pub evict_after_oom_seconds: Option<i32>,
    pub eviction_requirements: Vec<EvictionRequirement>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum UpdateMode {
    Off,
    Initial,
    Recreate,
    /// Deprecated; acts as `Recreate`.
    Auto,
    InPlaceOrRecreate,
    InPlace,
}

impl UpdateMode {
    pub const ALL: [Self; 6] =
        [Self::Off, Self::Initial, Self::Recreate, Self::Auto, Self::InPlaceOrRecreate, Self::InPlace];

    pub fn evicts(self) -> bool {
        matches!(self, Self::Recreate | Self::Auto | Self::InPlaceOrRecreate)
    }

    pub fn resizes_in_place(self) -> bool {
        matches!(self, Self::InPlace | Self::InPlaceOrRecreate)
    }
}

impl fmt::Display for UpdateMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EvictionRequirement {
    pub resources: Vec<Name>,
    pub change_requirement: ChangeRequirement,
}

impl EvictionRequirement {
    pub fn lists(&self, resource: Resource) -> bool {
        self.resources.iter().any(|name| &**name == resource.name())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct StartupBoost {
    pub cpu: Option<CpuBoost>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CpuBoost {
    #[serde(rename = "type")]
    pub kind: Option<BoostKind>,
    pub factor: Option<i32>,
    pub quantity: Option<Quantity>,
    pub duration_seconds: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum BoostKind {
    Factor,
    Quantity,
}

impl CpuBoost {
    /// The boosted request in millicores, never below `base`. A quantity is added, as upstream does.
    pub fn apply(&self, base: i64) -> i64 {
        base.max(match (self.kind, self.factor, self.quantity) {
            (Some(BoostKind::Factor), Some(factor), _) => base.saturating_mul(factor.into()),
            (Some(BoostKind::Quantity), _, Some(extra)) => base.saturating_add(Resource::Cpu.amount(extra)),
            _ => base,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum ChangeRequirement {
    TargetHigherThanRequests,
    TargetLowerThanRequests,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPolicy {
    pub container_name: Name,
    pub mode: ScalingMode,
    pub min_allowed: ResourceList,
    pub max_allowed: ResourceList,
    pub controlled_resources: Option<Vec<Name>>,
    pub controlled_values: Option<ControlledValues>,
    pub startup_boost: Option<StartupBoost>,
    pub oom_bump_up_ratio: Option<Quantity>,
    pub oom_min_bump_up: Option<Quantity>,
    pub memory_aggregation_interval_seconds: Option<i64>,
    pub memory_aggregation_interval_count: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ScalingMode {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlledValues {
    RequestsAndLimits,
    RequestsOnly,
}

impl ContainerPolicy {
    pub fn is_off(&self) -> bool {
        self.mode == ScalingMode::Off
    }

    pub fn controls(&self, resource: Resource) -> bool {
        let listed = |names: &Vec<Name>| names.iter().any(|name| &**name == resource.name());
        !self.is_off() && self.controlled_resources.as_ref().is_none_or(listed)
    }

    pub fn controls_limits(&self) -> bool {
        self.controlled_values != Some(ControlledValues::RequestsOnly)
    }

    /// `minAllowed`, rounded up. Zero means no bound.
    pub fn min(&self, resource: Resource) -> Option<i64> {
        self.min_allowed.amount(resource).filter(|min| *min > 0)
    }

    /// `maxAllowed`, rounded down. Zero means no bound.
    pub fn max(&self, resource: Resource) -> Option<i64> {
        self.max_allowed.get(resource).map(|max| resource.amount_down(max)).filter(|max| *max > 0)
    }

    /// Clamps an amount to the policy's bounds. If the minimum is above the maximum, the maximum wins.
    pub fn bound(&self, resource: Resource, amount: i64) -> i64 {
        amount.max(self.min(resource).unwrap_or(0)).min(self.max(resource).unwrap_or(i64::MAX))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    target_ref: Option<TargetRef>,
    update_policy: Option<UpdatePolicy>,
    startup_boost: StartupBoost,
    resource_policy: ResourcePolicy,
    recommenders: Vec<Recommender>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TargetRef {
    #[serde(default)]
    api_version: String,
    kind: String,
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourcePolicy {
    container_policies: Vec<ContainerPolicy>,
}

#[derive(Deserialize)]
struct Recommender {
    name: Name,
}

impl TryFrom<Object<WireSpec, VpaStatus>> for Vpa {
    type Error = &'static str;

    fn try_from(
        Object { metadata, spec, status, .. }: Object<WireSpec, VpaStatus>,
    ) -> Result<Self, Self::Error> {
        let target = spec.target_ref.ok_or("spec.targetRef is missing; name the workload to size")?;
        Ok(Self {
            key: metadata.key(),
            target: Owner {
                kind: OwnerKind::new(&target.api_version, &target.kind),
                key: Key::new(metadata.namespace, target.name),
            },
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            generation: metadata.generation,
            spec_hash: 0,
            created: metadata.creation_timestamp,
            limit_evidence: LimitEvidence::read(&metadata.annotations),
            annotations: metadata.annotations,
            update_policy: spec.update_policy,
            startup_boost: spec.startup_boost,
            container_policies: spec.resource_policy.container_policies,
            recommenders: spec.recommenders.into_iter().map(|recommender| recommender.name).collect(),
            status,
        })
    }
}
