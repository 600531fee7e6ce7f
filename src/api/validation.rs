//! Validates a VPA with the rules that its CRD's schema cannot express.

use super::{
    ChangeRequirement, ContainerPolicy, FieldError, LimitEvidence, LimitPolicy, Model, UpdateMode, Vpa,
    vpa::{BoostKind, ControlledValues, StartupBoost},
};
use crate::model::{Quantity, Resource, ResourceName};

#[derive(Debug, Default)]
pub struct Findings {
    pub errors: Vec<FieldError>,
    pub warnings: Vec<FieldError>,
}

/// Validates a VPA that is being created, or one that replaces `old`. An error that the old version already had
/// becomes a warning, so that a VPA that was once accepted can still be updated.
pub fn validate(new: &str, old: Option<&str>) -> Findings {
    let mut findings = Findings::of(new);
    let mut inherited = old.map(Findings::of).unwrap_or_default().errors;
    // Lists may be reordered, so errors are compared without the list indexes in their paths.
    let identity =
        |error: &FieldError| (error.field.replace(|c: char| c.is_ascii_digit(), ""), error.problem.clone());
    let is_inherited = |error: &mut FieldError| {
        let at = inherited.iter().position(|old| identity(old) == identity(error));
        at.map(|at| inherited.swap_remove(at)).is_some()
    };
    findings.warnings.extend(findings.errors.extract_if(.., is_inherited));
    findings.warn(
        old.is_some_and(|old| edits_what_is_generated(new, old)),
        "spec",
        "is generated, so plimsoll reverts this edit; set the mode by the label plimsoll.dev/mode, and bounds by a rule \
         in its settings",
    );
    findings
}

fn edits_what_is_generated(new: &str, old: &str) -> bool {
    let [Ok(new), Ok(old)] = [new, old].map(super::from_json::<Vpa>) else { return false };
    new.is_generated()
        && (new.mode(), &new.container_policies, &new.recommenders)
            != (old.mode(), &old.container_policies, &old.recommenders)
}

impl Findings {
    fn of(json: &str) -> Self {
        let mut findings = Self::default();
        match super::from_json::<Vpa>(json) {
            Ok(vpa) => findings.check(&vpa),
            Err(error) => findings.errors.push(error),
        }
        findings
    }

    fn reject(&mut self, is_invalid: bool, field: &str, problem: impl ToString) {
        if is_invalid && self.errors.len() < MOST_FINDINGS {
            self.errors.push(FieldError { field: field.into(), problem: problem.to_string() });
        }
    }

    fn warn(&mut self, is_suspicious: bool, field: &str, problem: impl ToString) {
        if is_suspicious && self.warnings.len() < MOST_FINDINGS {
            self.warnings.push(FieldError { field: field.into(), problem: problem.to_string() });
        }
    }

    fn check(&mut self, vpa: &Vpa) {
        self.reject(
            vpa.target.key.name.is_empty(),
            "spec.targetRef.name",
            "is empty; name the workload to size",
        );
        self.reject(
            vpa.recommenders.len() > 1,
            "spec.recommenders",
            "names more than one recommender; keep one",
        );
        self.check_update_policy(vpa);
        self.check_boost(&vpa.startup_boost, "spec.startupBoost");
        for (index, policy) in vpa.container_policies.iter().enumerate().take(MOST_POLICIES) {
            let path = format!("spec.resourcePolicy.containerPolicies[{index}]");
            let name = &policy.container_name;
            let field = format!("{path}.containerName");
            self.reject(name.is_empty(), &field, "is missing; name a container, or write \"*\" for all");
            let repeated =
                vpa.container_policies[..index].iter().any(|earlier| earlier.container_name == *name);
            self.reject(repeated, &field, format!("{name:?} has a policy already; merge the two"));
            self.check_container_policy(policy, &path);
        }
        let is_option = |key: &str| {
            key.starts_with("plimsoll.dev/") && ![LimitEvidence::ANNOTATION, Vpa::GENERATED].contains(&key)
        };
        for (key, value) in vpa.annotations.iter().filter(|(key, _)| is_option(key)) {
            let field = format!("metadata.annotations[{key}]");
            let [cpu, memory] = Resource::ALL.map(LimitPolicy::annotation);
            let known = [cpu, memory, Vpa::PAUSED, Vpa::RESTORE, Model::ANNOTATION];
            match value.parse::<LimitPolicy>() {
                _ if **key == *Model::ANNOTATION => {
                    value
                        .parse::<Model>()
                        .err()
                        .into_iter()
                        .for_each(|problem| self.reject(true, &field, problem));
                }
                _ if [Vpa::PAUSED, Vpa::RESTORE].contains(&&**key) => self.reject(
                    !matches!(&**value, "true" | "false"),
                    &field,
                    "must be \"true\" or \"false\"",
                ),
                _ if !known.contains(&&**key) => {
                    self.warn(true, &field, format!("has no effect; the known annotations are {known:?}"))
                }
                Err(problem) => self.reject(true, &field, problem),
                Ok(LimitPolicy::Cap(Some(ceiling)))
                    if **key == *LimitPolicy::annotation(Resource::Memory) =>
                {
                    self.check_bound(&ResourceName::Memory, ceiling, &field);
                }
                Ok(_) => {}
            }
        }
    }

    fn check_update_policy(&mut self, vpa: &Vpa) {
        let Some(policy) = &vpa.update_policy else { return };
        let field = |name| format!("spec.updatePolicy.{name}");
        self.reject(
            policy.update_mode.is_none(),
            &field("updateMode"),
            "is missing; write \"Off\", Initial, Recreate, InPlaceOrRecreate or InPlace",
        );
        let deprecated = policy.update_mode == Some(UpdateMode::Auto);
        self.warn(
            deprecated,
            &field("updateMode"),
            "Auto is deprecated and acts as Recreate; write Recreate or InPlaceOrRecreate",
        );
        for (name, value) in
            [("minReplicas", policy.min_replicas), ("evictAfterOOMSeconds", policy.evict_after_oom_seconds)]
        {
            self.reject(value.is_some_and(|value| value < 1), &field(name), AT_LEAST_ONE);
        }

        // Each resource either rises or falls, so four cases cover every change.
        let can_be_met =
            [[true, true], [true, false], [false, true], [false, false]].into_iter().any(|rises| {
                policy.eviction_requirements.iter().all(|requirement| {
                    let wants_rise =
                        requirement.change_requirement == ChangeRequirement::TargetHigherThanRequests;
                    Resource::ALL
                        .into_iter()
                        .zip(rises)
                        .any(|(resource, rises)| requirement.lists(resource) && rises == wants_rise)
                })
            });
        self.reject(
            !can_be_met,
            &field("evictionRequirements"),
            "no change can meet all of these requirements; list cpu or memory in each, and do not require one resource to both rise and fall",
        );
    }

    fn check_container_policy(&mut self, policy: &ContainerPolicy, path: &str) {
        let field = |name: &str| format!("{path}.{name}");
        for (list, bounds) in [("minAllowed", &policy.min_allowed), ("maxAllowed", &policy.max_allowed)] {
            for (name, bound) in bounds.iter() {
                self.check_bound(name, bound, &field(&format!("{list}[{name}]")));
            }
        }
        for resource in Resource::ALL {
            if let (Some(min), Some(max)) =
                (policy.min_allowed.get(resource), policy.max_allowed.get(resource))
            {
                let [max_text, min_text] = max.format_distinctly(min);
                let problem =
                    format!("{max_text} is below minAllowed ({min_text}); raise it, or lower minAllowed");
                self.reject(max < min, &field(&format!("maxAllowed[{resource}]")), problem);
            }
        }
        for (index, name) in policy.controlled_resources.iter().flatten().enumerate() {
            let unknown = !Resource::ALL.iter().any(|resource| resource.name() == &**name);
            let problem = format!("{name:?} cannot be sized; write cpu or memory");
            self.reject(unknown, &field(&format!("controlledResources[{index}]")), problem);
        }
        self.reject(
            policy.is_off() && policy.controlled_values == Some(ControlledValues::RequestsAndLimits),
            &field("controlledValues"),
            "RequestsAndLimits contradicts mode \"Off\"; remove one of them",
        );
        let below =
            |value: Option<Quantity>, least| value.is_some_and(|value| value < Quantity::from_count(least));
        self.reject(below(policy.oom_bump_up_ratio, 1), &field("oomBumpUpRatio"), AT_LEAST_ONE);
        self.reject(below(policy.oom_min_bump_up, 0), &field("oomMinBumpUp"), NOT_NEGATIVE);
        for (name, value) in [
            ("memoryAggregationIntervalSeconds", policy.memory_aggregation_interval_seconds),
            ("memoryAggregationIntervalCount", policy.memory_aggregation_interval_count),
        ] {
            self.reject(value.is_some_and(|value| value < 1), &field(name), AT_LEAST_ONE);
        }
        if let Some(boost) = &policy.startup_boost {
            self.check_boost(boost, &field("startupBoost"));
        }
    }

    fn check_bound(&mut self, name: &ResourceName, bound: Quantity, field: &str) {
        let is_whole = name.quantity(name.amount(bound)) == bound || bound.units() > 1 << 50;
        match name {
            _ if bound < Quantity::ZERO => self.reject(true, field, NOT_NEGATIVE),
            ResourceName::Cpu => {
                self.reject(!is_whole, field, format!("{bound} is finer than 1m; write whole millicores"))
            }
            // A fraction of a byte is rejected only below 1Mi. 1.2Gi is not a whole number of bytes either, but its
            // intent is clear.
            ResourceName::Memory => {
                let problem = format!(
                    "{} is not a whole number of bytes; m means thousandths, so for megabytes write Mi",
                    bound.exact()
                );
                self.reject(!is_whole && bound.units() < 1 << 20, field, problem);
                let is_tiny = is_whole && (1..1 << 20).contains(&bound.units());
                self.warn(is_tiny, field, format!("is only {} bytes; for megabytes write Mi", bound.units()));
            }
            _ => self.warn(true, field, "has no effect; only cpu and memory are sized"),
        }
    }

    fn check_boost(&mut self, boost: &StartupBoost, path: &str) {
        let Some(boost) = &boost.cpu else { return };
        let field = |name| format!("{path}.cpu.{name}");
        match (boost.kind, boost.factor, boost.quantity) {
            (None, ..) => self.reject(true, &field("type"), "is missing; write Factor or Quantity"),
            (Some(BoostKind::Factor), None, _) => {
                self.reject(true, &field("factor"), "is missing; type Factor needs it")
            }
            (Some(BoostKind::Factor), Some(factor), _) => {
                self.reject(factor < 1, &field("factor"), AT_LEAST_ONE)
            }
            (Some(BoostKind::Quantity), _, None) => {
                self.reject(true, &field("quantity"), "is missing; type Quantity needs it")
            }
            (Some(BoostKind::Quantity), _, Some(extra)) => {
                self.check_bound(&ResourceName::Cpu, extra, &field("quantity"))
            }
        }
        self.reject(boost.duration_seconds < 0, &field("durationSeconds"), NOT_NEGATIVE);
    }
}

const AT_LEAST_ONE: &str = "must be at least 1; raise it, or remove it for the default";
const NOT_NEGATIVE: &str = "must not be negative; raise it or remove it";
const MOST_FINDINGS: usize = 50;
/// Only this many container policies are checked, because the search for duplicates takes quadratic time.
const MOST_POLICIES: usize = 1000;

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::yaml;

    fn vpa(spec: &str) -> String {
        let mut spec: Value = yaml::documents(&format!("{{{spec}}}")).unwrap().remove(0);
        spec["targetRef"] = json!({"kind": "Deployment", "name": "web"});
        json!({"spec": spec}).to_string()
    }

    #[test]
    fn an_edit_that_plimsoll_would_revert_gets_a_warning() {
        let named = |name: &str, spec: &str| {
            let mut vpa: Value = serde_json::from_str(&vpa(spec)).unwrap();
            vpa["metadata"] = json!({"name": name, "annotations": {Vpa::GENERATED: "a label"}});
            vpa.to_string()
        };
        let floor = "resourcePolicy: {containerPolicies: [{containerName: app, minAllowed: {memory: 3Gi}}]}";
        for (name, edit, warnings) in [
            ("plimsoll-deployment-web", floor, 1),
            ("plimsoll-deployment-web", "updatePolicy: {minReplicas: 1}", 0),
            ("web", floor, 0),
        ] {
            assert_eq!(
                validate(&named(name, edit), Some(&named(name, ""))).warnings.len(),
                warnings,
                "{name}: {edit}"
            );
        }
    }

    fn policies(list: &str) -> String {
        vpa(&format!("resourcePolicy: {{containerPolicies: [{list}]}}"))
    }

    fn policy(fields: &str) -> String {
        policies(&format!("{{containerName: app, {fields}}}"))
    }

    fn requirements(first: &str, second: &str) -> String {
        vpa(&format!(
            "updatePolicy: {{updateMode: Recreate, evictionRequirements: [
                {{resources: [{first}], changeRequirement: TargetHigherThanRequests}},
                {{resources: [{second}], changeRequirement: TargetLowerThanRequests}}]}}"
        ))
    }

    #[test]
    fn each_error_is_reported_once_at_its_field() {
        for (object, field) in [
            (vpa("recommenders: [{name: a}, {name: b}]"), "spec.recommenders"),
            (vpa("updatePolicy: {minReplicas: 1}"), "spec.updatePolicy.updateMode"),
            (vpa("updatePolicy: {updateMode: Sometimes}"), "spec.updatePolicy.updateMode"),
            (vpa("updatePolicy: {updateMode: Initial, minReplicas: 0}"), "spec.updatePolicy.minReplicas"),
            (vpa("updatePolicy: {updateMode: Initial, evictAfterOOMSeconds: 0}"), ".evictAfterOOMSeconds"),
            (requirements("cpu", "cpu"), "spec.updatePolicy.evictionRequirements"),
            (vpa("startupBoost: {cpu: {factor: 2}}"), "spec.startupBoost.cpu.type"),
            (vpa("startupBoost: {cpu: {type: Factor}}"), "spec.startupBoost.cpu.factor"),
            (vpa("startupBoost: {cpu: {type: Factor, factor: 0}}"), "spec.startupBoost.cpu.factor"),
            (
                vpa("startupBoost: {cpu: {type: Factor, factor: 2, durationSeconds: -1}}"),
                ".cpu.durationSeconds",
            ),
            (policy("startupBoost: {cpu: {type: Quantity, quantity: -1}}"), "[0].startupBoost.cpu.quantity"),
            (policies("{mode: Auto}"), "[0].containerName"),
            (policies("{containerName: a}, {containerName: a}"), "[1].containerName"),
            (policy("minAllowed: {cpu: 2}, maxAllowed: {cpu: 1}"), "[0].maxAllowed[cpu]"),
            (policy("minAllowed: {cpu: 0.0005}"), "[0].minAllowed[cpu]"),
            (policy("maxAllowed: {memory: 512m}"), "[0].maxAllowed[memory]"),
            (policy("controlledResources: [cpu, gpu]"), "[0].controlledResources[1]"),
            (policy("mode: Off, controlledValues: RequestsAndLimits"), "[0].controlledValues"),
            (policy("oomBumpUpRatio: 0.5"), "[0].oomBumpUpRatio"),
            (policy("oomMinBumpUp: -1"), "[0].oomMinBumpUp"),
            (policy("memoryAggregationIntervalCount: 0"), "[0].memoryAggregationIntervalCount"),
        ] {
            let errors = validate(&object, None).errors;
            assert!(matches!(&errors[..], [only] if only.field.ends_with(field)), "{object}: {errors:?}");
        }
    }

    #[test]
    fn unusual_but_valid_specs_are_accepted() {
        for object in [
            policy("minAllowed: {memory: 1.2Gi}"),
            vpa("startupBoost: {}"),
            requirements("cpu, memory", "cpu"),
        ] {
            let findings = validate(&object, None);
            assert!(findings.errors.is_empty() && findings.warnings.is_empty(), "{object}: {findings:?}");
        }
        for object in [vpa("updatePolicy: {updateMode: Auto}"), policy("maxAllowed: {memory: 2000m}")] {
            let findings = validate(&object, None);
            assert_eq!((findings.errors.len(), findings.warnings.len()), (0, 1), "{object}");
        }
    }

    #[test]
    fn bounds_are_compared_by_value_whatever_their_units() {
        for (resource, ascending) in
            [("cpu", &["90m", "500m", "2", "10"][..]), ("memory", &["64Mi", "500Mi", "600M", "1Gi", "16Gi"])]
        {
            for (min_rank, min) in ascending.iter().enumerate() {
                for (max_rank, max) in ascending.iter().enumerate() {
                    let object = policy(&format!(
                        "minAllowed: {{{resource}: {min}}}, maxAllowed: {{{resource}: {max}}}"
                    ));
                    assert_eq!(
                        validate(&object, None).errors.len(),
                        usize::from(max_rank < min_rank),
                        "{object}"
                    );
                }
            }
        }
    }

    #[test]
    fn an_update_may_keep_an_existing_error_but_not_add_one() {
        let old = policies("{containerName: a}, {containerName: a}");
        let kept =
            validate(&policies("{containerName: b}, {containerName: a}, {containerName: a}"), Some(&old));
        assert_eq!((kept.errors.len(), kept.warnings.len()), (0, 1));
        let added =
            validate(&policies("{containerName: a}, {containerName: a}, {containerName: a}"), Some(&old));
        assert_eq!((added.errors.len(), added.warnings.len()), (1, 1));
    }
}
