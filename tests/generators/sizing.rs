//! Seeded namespaces and pods for the property tests and the differential test of sizing.
//!
//! Values come from a coarse grid and are sometimes off by one unit, so that sums land both exactly on
//! bounds and just beside them.

use fastrand::Rng;
use serde_json::{Map, Value, json};

pub const RESOURCES: [&str; 2] = ["cpu", "memory"];
/// One step of the grid, in millicores and in bytes.
pub const STEP: [i64; 2] = [100, 100 << 20];
/// The size of the only node, in steps.
pub const NODE_STEPS: i64 = 60;
pub const PRIORITY_CLASS: &str = "important";

pub struct Namespace {
    /// LimitRanges and ResourceQuotas.
    pub rules: Vec<Value>,
    pub cases: Vec<Case>,
}

pub struct Case {
    /// A VPA whose status comes from another recommender.
    pub vpa: Value,
    /// A pod that the VPA's target controls.
    pub pod: Value,
}

pub fn namespace(seed: u64, cases: usize) -> Namespace {
    let mut generator = Generator { rng: Rng::with_seed(seed), namespace: format!("seed-{seed}") };
    let mut rules: Vec<_> =
        (0..generator.pick(&[0, 1, 1, 2])).map(|index| generator.limit_range(index)).collect();
    rules.extend((0..generator.pick(&[0, 0, 1, 1, 2])).map(|index| generator.quota(index)));
    Namespace { rules, cases: (0..cases).map(|index| generator.case(&format!("case-{index}"))).collect() }
}

/// Formats an amount in millicores or bytes. `resource` is an index into `RESOURCES`.
pub fn quantity(resource: usize, amount: i64) -> Value {
    format!("{amount}{}", ["m", ""][resource]).into()
}

struct Generator {
    rng: Rng,
    namespace: String,
}

impl Generator {
    fn limit_range(&mut self, index: u32) -> Value {
        let mut container = json!({"type": "Container"});
        let mut pod = json!({"type": "Pod"});
        for (resource, name) in RESOURCES.into_iter().enumerate() {
            if self.chance(30) {
                container["min"][name] = self.steps(resource, 1..=2);
            }
            // Only the first LimitRange gets a maximum. A maximum implies a default, and it is undefined which of two
            // defaults the API server uses.
            if index == 0 && self.chance(45) {
                container["max"][name] = self.steps(resource, 8..=30);
                container["default"][name] = quantity(resource, 6 * STEP[resource]);
                container["defaultRequest"][name] = quantity(resource, self.pick(&[3, 6]) * STEP[resource]);
            } else if index > 0 {
                container.as_object_mut().unwrap().remove("min");
            }
            if self.chance(15) {
                container["maxLimitRequestRatio"][name] =
                    self.pick(&["1", "1.1", "2", "2.007", "3", "3", "3"]).into();
            }
            if self.chance(25) {
                pod["min"][name] = self.steps(resource, 2..=5);
            }
            if self.chance(40) {
                pod["max"][name] = self.steps(resource, 18..=36);
            }
            if self.chance(15) {
                pod["maxLimitRequestRatio"][name] = self.pick(&["1.5", "2", "2.007", "3"]).into();
            }
        }
        self.object("v1", "LimitRange", &format!("range-{index}"), json!({"limits": [container, pod]}))
    }

    fn quota(&mut self, index: u32) -> Value {
        let mut spec = json!({"hard": {"pods": if self.chance(5) { "1" } else { "9" }}});
        for (resource, name) in RESOURCES.into_iter().enumerate() {
            for (prefix, percent) in [("", 10), ("requests.", 35), ("limits.", 25)] {
                if self.chance(percent) {
                    spec["hard"][format!("{prefix}{name}")] = self.steps(resource, 14..=36);
                }
            }
        }
        let class = |operator, values: &[&str]| json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": values}]});
        match self.rng.u8(0..12) {
            0 => spec["scopes"] = json!(["Terminating"]),
            1 => spec["scopes"] = json!(["NotTerminating"]),
            2..=4 => spec["scopes"] = json!(["NotBestEffort"]),
            5 => spec["scopeSelector"] = class(self.pick(&["In", "NotIn"]), &[PRIORITY_CLASS]),
            6 => spec["scopeSelector"] = class(self.pick(&["Exists", "DoesNotExist"]), &[]),
            7 => spec["scopes"] = json!(["CrossNamespacePodAffinity"]),
            _ => {}
        }
        self.object("v1", "ResourceQuota", &format!("quota-{index}"), spec)
    }

    fn case(&mut self, name: &str) -> Case {
        let pattern = self.pick(&[
            ResourcePattern::BestEffort,
            ResourcePattern::Guaranteed,
            ResourcePattern::Limited,
            ResourcePattern::Limited,
            ResourcePattern::Limited,
            ResourcePattern::Mixed,
            ResourcePattern::Mixed,
        ]);
        let mains: Vec<_> = ["c", "a", "b"][..self.rng.usize(1..=3)]
            .iter()
            .map(|name| self.container(name, pattern))
            .collect();
        let mut inits = Vec::new();
        for name in &["y", "x", "z"][..self.pick(&[0, 0, 0, 1, 2, 3])] {
            let mut container = self.container(name, pattern);
            if self.chance(60) {
                container["restartPolicy"] = "Always".into();
            }
            inits.push(container);
        }
        let names: Vec<_> =
            inits.iter().chain(&mains).map(|it| it["name"].clone()).chain([json!("gone")]).collect();

        let mut spec = json!({"containers": mains, "initContainers": inits});
        if self.chance(12) {
            for (resource, name) in RESOURCES.into_iter().enumerate().skip(self.pick(&[0, 0, 1])) {
                if self.chance(70) {
                    spec["resources"]["requests"][name] = self.steps(resource, 10..=16);
                }
                if self.chance(70) {
                    spec["resources"]["limits"][name] = self.steps(resource, 17..=22);
                }
            }
        }
        let term =
            json!({"weight": 1, "podAffinityTerm": {"topologyKey": "zone", "namespaces": ["elsewhere"]}});
        for (percent, field, value) in [
            (15, "overhead", overhead()),
            (20, "activeDeadlineSeconds", json!(60)),
            (25, "priorityClassName", json!(PRIORITY_CLASS)),
            (
                10,
                "affinity",
                json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}),
            ),
        ] {
            if self.chance(percent) {
                spec[field] = value;
            }
        }
        if spec.get("overhead").is_some() {
            spec["runtimeClassName"] = "heavy".into();
        }
        let mut pod = self.object("v1", "Pod", name, spec);
        let target = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": name});
        pod["metadata"]["ownerReferences"] = json!([target]);
        pod["metadata"]["ownerReferences"][0]["controller"] = true.into();
        pod["metadata"]["ownerReferences"][0]["uid"] = name.into();
        Case { vpa: self.vpa(name, target, &names), pod }
    }

    fn container(&mut self, name: &str, pattern: ResourcePattern) -> Value {
        let mut resources = json!({});
        for (resource, name) in RESOURCES.into_iter().enumerate() {
            let request = self.amount(resource, 2..=5);
            let limit = request * self.pick(&[10, 10, 11, 15, 20, 20, 30]) / 10;
            let [request, limit] = match (pattern, self.rng.u8(0..12)) {
                (ResourcePattern::BestEffort, _) | (ResourcePattern::Mixed, 0) => [None, None],
                (ResourcePattern::Guaranteed, _) => [Some(request); 2],
                (ResourcePattern::Mixed, 1..=3) => [Some(request), None],
                (ResourcePattern::Mixed, 4) => [None, Some(limit)],
                (ResourcePattern::Mixed, 5) => [Some(0), Some(self.pick(&[0, limit]))],
                _ => [Some(request), Some(limit)],
            };
            for (list, amount) in [("requests", request), ("limits", limit)] {
                amount.into_iter().for_each(|amount| resources[list][name] = quantity(resource, amount));
            }
            // A quantity such as 1.2Gi is not a whole number of bytes, so the API server stores it in millibytes.
            if let (Some(limit @ 1..), "memory", ResourcePattern::Mixed, true) =
                (limit, name, pattern, self.chance(15))
            {
                resources["limits"][name] = format!("{limit}800m").into();
            }
        }
        json!({"name": name, "image": "app", "resources": resources})
    }

    fn vpa(&mut self, name: &str, target: Value, containers: &[Value]) -> Value {
        let (mut policies, mut recommendations) = (Vec::new(), Vec::new());
        let most = self.pick(&[3, 8, 8, 15, 25, 40]);
        for container in containers.iter().chain([&json!("*")]) {
            if self.chance(30) {
                policies.push(self.policy(container));
            }
            if container != "*" && self.chance(90) {
                let sizes = RESOURCES.into_iter().enumerate().map(|(resource, name)| {
                    let amount = self.amount(resource, 1..=most) / self.pick(&[1, 1, 1, 3, 7]);
                    (name.to_owned(), quantity(resource, amount))
                });
                recommendations
                    .push(json!({"containerName": container, "target": sizes.collect::<Map<_, _>>()}));
            }
        }
        self.rng.shuffle(&mut recommendations);
        let mut spec = json!({
            "targetRef": target,
            "recommenders": [{"name": "generator"}],
            "updatePolicy": {"updateMode": "Initial"},
            "resourcePolicy": {"containerPolicies": policies},
        });
        if self.chance(10) {
            spec["startupBoost"]["cpu"] = json!({"type": "Factor", "factor": 2});
        }
        let mut vpa = self.object("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", name, spec);
        for name in RESOURCES {
            if self.chance(50) {
                vpa["metadata"]["annotations"][format!("plimsoll.dev/{name}-limit-policy")] =
                    self.pick(&["floor", "cap", "ratio", "ratio"]).into();
            }
        }
        vpa["status"]["recommendation"]["containerRecommendations"] = recommendations.into();
        vpa
    }

    fn policy(&mut self, container: &Value) -> Value {
        let mut policy = json!({"containerName": container});
        for (resource, name) in RESOURCES.into_iter().enumerate() {
            if self.chance(25) {
                policy["minAllowed"][name] = self.steps(resource, 2..=5);
            }
            if self.chance(25) {
                policy["maxAllowed"][name] = self.steps(resource, 6..=9);
            }
        }
        for (percent, field, value) in [
            (15, "mode", json!("Off")),
            (40, "controlledValues", json!("RequestsOnly")),
            (25, "controlledResources", json!([self.pick(&RESOURCES)])),
        ] {
            if self.chance(percent) {
                policy[field] = value;
            }
        }
        policy
    }

    fn object(&self, api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": self.namespace, "name": name}, "spec": spec})
    }

    fn amount(&mut self, resource: usize, steps: std::ops::RangeInclusive<i64>) -> i64 {
        self.rng.i64(steps) * STEP[resource] + self.pick(&[0, 0, 0, 0, 0, 0, 1, -1])
    }

    fn steps(&mut self, resource: usize, steps: std::ops::RangeInclusive<i64>) -> Value {
        quantity(resource, self.amount(resource, steps))
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(0..100) < percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(0..choices.len())]
    }
}

/// The pod overhead of the RuntimeClass `heavy`.
pub fn overhead() -> Value {
    json!({"cpu": "100m", "memory": "100Mi"})
}

#[derive(Clone, Copy)]
enum ResourcePattern {
    BestEffort,
    Guaranteed,
    Limited,
    Mixed,
}
