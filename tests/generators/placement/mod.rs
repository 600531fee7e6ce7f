//! Generates small "worlds": sets of nodes, bound pods and volumes, each with candidate pods
//! for the scheduler to place.
//!
//! Many worlds share one cluster. A world's topology keys and storage classes contain its name, and its candidates
//! select only its nodes, so no world can affect another.

mod storage;

use fastrand::Rng;
use serde_json::{Value, json};

pub const CANDIDATES_PER_WORLD: u64 = 2;
/// Each namespace, with the value of its label `team`.
pub const NAMESPACES: [(&str, &str); 3] = [("red", "x"), ("green", "x"), ("blue", "y")];
/// Each CSI driver, with whether it tracks storage capacity.
pub const DRIVERS: [(&str, bool); 2] = [(EBS, false), ("local.example.com", true)];
const EBS: &str = "ebs.csi.aws.com";
const ZONE: &str = "topology.kubernetes.io/zone";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const EBS_ZONE: &str = "topology.ebs.csi.aws.com/zone";

/// An object to create, the status to give it afterwards, and whether to delete it then.
pub struct Step {
    pub object: Value,
    pub status: Option<Value>,
    pub is_deleted: bool,
}

pub struct World {
    pub name: String,
    /// The steps, in order. An owner reference has no UID: the caller fills in the UID of the
    /// last pod created before it.
    pub steps: Vec<Step>,
    rng: Rng,
    nodes: Vec<String>,
    /// The namespace and name of each PersistentVolumeClaim.
    claims: Vec<(&'static str, String)>,
    /// How likely a pod is to use node rules, inter-pod rules and storage, in that order.
    rule_likelihoods: [f64; 3],
    theme: Theme,
}

/// The rules on which a world concentrates. These rules would seldom decide a verdict if every world mixed them all.
#[derive(Clone, Copy, PartialEq)]
enum Theme {
    Mixed,
    Spreads,
    InlineDisks,
    TrackedCapacity,
    StaticVolumes,
    SharedClaims,
}

impl World {
    pub fn new(seed: u64, scheduler: &str) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut rule_likelihoods = [0.04; 3];
        let storage = [
            Theme::Mixed,
            Theme::Mixed,
            Theme::InlineDisks,
            Theme::TrackedCapacity,
            Theme::StaticVolumes,
            Theme::SharedClaims,
        ];
        let others =
            [(0, Theme::Mixed), (0, Theme::Mixed), (1, Theme::Mixed), (1, Theme::Mixed), (1, Theme::Spreads)];
        let (field, theme) = rng.choice([&others[..], &storage.map(|theme| (2, theme))].concat()).unwrap();
        rule_likelihoods[field] = 0.4;
        let mut world = Self {
            name: format!("w{seed}"),
            steps: Vec::new(),
            rng,
            nodes: Vec::new(),
            claims: Vec::new(),
            rule_likelihoods,
            theme,
        };
        (0..world.rng.usize(2..=4)).for_each(|at| world.add_node(at));
        if world.rule_likelihoods[2] > 0.1 {
            world.add_storage();
        }
        (0..world.rng.usize(1..=5) + if theme == Theme::Spreads { 3 } else { 0 })
            .for_each(|at| world.add_bound_pod(at));
        (0..CANDIDATES_PER_WORLD).for_each(|at| world.add_candidate(at, scheduler));
        world
    }

    fn add_node(&mut self, at: usize) {
        let name = format!("{}-n{at}", self.name);
        let mut labels = json!({"world": self.name, self.key("host"): name});
        let zone = self.pick(&["a", "b", "c"]);
        for (key, likelihood) in
            [(self.key("zone"), 0.9), (ZONE.into(), 0.8), (BETA_ZONE.into(), 0.2), (EBS_ZONE.into(), 0.7)]
        {
            self.maybe(likelihood, &mut labels[key], |_| json!(zone));
        }
        self.maybe(0.7, &mut labels["disk"], |it| json!(it.pick(&["ssd", "hdd"])));
        self.maybe(0.7, &mut labels["generation"], |it| json!(it.pick(&["3", "5", "new"])));
        let mut spec = json!({"unschedulable": self.chance(self.rule_likelihoods[0] / 3.0)});
        self.maybe(self.rule_likelihoods[0].max(0.15), &mut spec["taints"], |it| {
            json!([{"key": it.pick(&["k", "l"]), "value": it.pick(&["", "v"]), "effect": it.pick(&["NoSchedule", "NoExecute", "PreferNoSchedule"])}])
        });
        let mut size = json!({"cpu": self.pick(&["1", "1500m", "2"]), "memory": self.pick(&["1Gi", "2Gi"]), "pods": self.pick(&["2", "9", "9", "9"])});
        self.maybe(0.6, &mut size["example.com/gpu"], |it| json!(it.rng.u8(0..3)));
        self.maybe(0.6, &mut size["ephemeral-storage"], |_| json!("2Gi"));
        let status = json!({"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]});
        self.add(
            "v1",
            "Node",
            json!({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}),
        );
        self.nodes.push(name);
    }

    fn add_bound_pod(&mut self, at: usize) {
        let mut pod = self.pod(&format!("r{at}"));
        pod["spec"]["nodeName"] = json!(self.node());
        self.maybe(
            self.affinity_likelihood(),
            &mut pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED],
            |it| json!([it.pod_term()]),
        );
        let mut status =
            json!({"phase": self.pick(&["Running", "Running", "Running", "Running", "Succeeded"])});
        if self.chance(self.rule_likelihoods[0]) {
            let [applied, allocated] = [(); 2].map(|()| json!({"cpu": self.pick(&["100m", "500m", "1"])}));
            let container = json!({
                "name": "app", "image": "app", "imageID": "", "ready": true, "restartCount": 0,
                "resources": {"requests": applied}, "allocatedResources": allocated,
            });
            status["containerStatuses"] = json!([container]);
            let reason = self.pick(&["Deferred", "Infeasible"]);
            self.maybe(
                0.6,
                &mut status["conditions"],
                |_| json!([{"type": "PodResizePending", "status": "True", "reason": reason}]),
            );
        }
        let is_deleted = self.chance(0.15) && status["phase"] == "Running";
        let step = self.add("v1", "Pod", pod);
        (step.status, step.is_deleted) = (Some(status), is_deleted);
    }

    fn add_candidate(&mut self, at: u64, scheduler: &str) {
        let mut pod = self.pod(&format!("c{at}"));
        let ([of_nodes, of_neighbours, of_storage], spec) = (self.rule_likelihoods, &mut pod["spec"]);
        spec["schedulerName"] = scheduler.into();
        spec["nodeSelector"]["world"] = json!(self.name);
        self.maybe(of_nodes.max(0.2) / 2.0, &mut spec["nodeSelector"]["disk"], |it| {
            json!(it.pick(&["ssd", "hdd"]))
        });
        self.maybe(of_nodes, &mut spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"], |it| {
            it.one_or_two(Self::node_term)
        });
        // Every candidate tolerates `not-ready`, because admission gives that taint to every new node.
        let mut tolerations = vec![json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists"})];
        tolerations.extend((0..self.rng.usize(..3)).map(|_| self.toleration()));
        spec["tolerations"] = tolerations.into();
        for kind in ["podAffinity", "podAntiAffinity"] {
            self.maybe(self.affinity_likelihood() * 0.8, &mut spec["affinity"][kind][REQUIRED], |it| {
                it.one_or_two(Self::pod_term)
            });
        }
        let likelihood = if self.theme == Theme::Spreads { 0.8 } else { of_neighbours };
        let keys: Vec<_> = ["zone", "host"].into_iter().filter(|_| self.chance(likelihood)).collect();
        let spreads: Vec<_> = keys.into_iter().map(|key| self.spread(key)).collect();
        spec["topologySpreadConstraints"] = spreads.into();

        let scratch = (of_storage > 0.1 && self.chance(0.2)).then(|| self.claim_spec());
        if let (Some(claim), Some(volumes)) = (&scratch, spec["volumes"].as_array_mut()) {
            volumes.push(json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}));
        }
        let metadata = pod["metadata"].clone();
        self.add("v1", "Pod", pod);
        if let Some(spec) = scratch.filter(|_| self.chance(0.9)) {
            let name = format!("{}-scratch", metadata["name"].as_str().unwrap());
            let mut claim =
                json!({"metadata": {"namespace": metadata["namespace"], "name": name}, "spec": spec});
            let owner =
                json!([{"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "controller": true}]);
            self.maybe(0.7, &mut claim["metadata"]["ownerReferences"], |_| owner);
            self.add("v1", "PersistentVolumeClaim", claim);
        }
    }

    fn pod(&mut self, name: &str) -> Value {
        let namespace = self.pick(&["red", "red", "red", "red", "green", "blue"]);
        let mut labels = json!({"app": self.pick(&["web", "web", "db"])});
        self.maybe(0.6, &mut labels["revision"], |it| json!(it.pick(&["1", "2"])));
        let mut spec = json!({"containers": [self.container("app")]});
        self.maybe(self.rule_likelihoods[0], &mut spec["initContainers"], |it| {
            let mut containers = ["first", "second"].map(|name| it.container(name));
            containers
                .iter_mut()
                .for_each(|container| it.maybe(0.5, &mut container["restartPolicy"], |_| json!("Always")));
            json!(containers)
        });
        self.maybe(self.rule_likelihoods[0] / 2.0, &mut spec["runtimeClassName"], |_| json!("heavy"));
        if spec["initContainers"].is_null() {
            self.maybe(self.rule_likelihoods[0] / 2.0, &mut spec["resources"]["requests"]["cpu"], |it| {
                json!(it.pick(&["500m", "1500m"]))
            });
        }
        // The API server refuses a pod that wants one host port twice.
        let port = self.chance(self.rule_likelihoods[0] * 1.5).then(|| {
            json!([{"containerPort": 80, "hostPort": self.pick(&[80, 80, 81]), "protocol": self.pick(&["TCP", "TCP", "UDP"]), "hostIP": self.pick(&["", "0.0.0.0", "127.0.0.2", "127.0.0.3"])}])
        });
        let list = if spec["initContainers"].is_null() {
            "containers"
        } else {
            self.pick(&["containers", "initContainers"])
        };
        spec[list][0]["ports"] = json!(port);
        let count = if self.rule_likelihoods[2] > 0.1 { self.pick(&[0, 1, 1, 1, 2]) } else { 0 };
        spec["volumes"] = (0..count).map(|at| self.volume(at, namespace)).collect();
        json!({"metadata": {"namespace": namespace, "name": format!("{}-{name}", self.name), "labels": labels}, "spec": spec})
    }

    fn container(&mut self, name: &str) -> Value {
        let mut resources = json!({});
        let likelihood = (self.rule_likelihoods[0] * 2.0).max(0.15);
        self.maybe(likelihood, &mut resources["requests"]["cpu"], |it| {
            json!(it.pick(&["0", "250m", "500m", "500m"]))
        });
        self.maybe(likelihood / 2.0, &mut resources["requests"]["memory"], |it| {
            json!(it.pick(&["256Mi", "512Mi", "536870913"]))
        });
        self.maybe(likelihood / 6.0, &mut resources["limits"]["example.com/gpu"], |_| json!(1));
        self.maybe(likelihood / 6.0, &mut resources["requests"]["ephemeral-storage"], |_| json!("1Gi"));
        json!({"name": name, "image": "app", "resources": resources})
    }

    fn toleration(&mut self) -> Value {
        let effect = self.pick(&["", "NoSchedule", "NoExecute"]);
        match self.rng.u8(..6) {
            0 => json!({"operator": "Exists", "effect": effect}),
            1 => json!({"key": "node.kubernetes.io/unschedulable", "operator": "Exists", "effect": effect}),
            2 | 3 => json!({"key": self.pick(&["k", "l"]), "operator": "Exists", "effect": effect}),
            _ => json!({"key": self.pick(&["k", "l"]), "value": self.pick(&["", "v"]), "effect": effect}),
        }
    }

    fn node_term(&mut self) -> Value {
        match self.rng.u8(..8) {
            0 => json!({}),
            1 => {
                json!({"matchFields": [{"key": "metadata.name", "operator": self.pick(&["In", "NotIn"]), "values": [self.node()]}]})
            }
            2 | 3 => {
                json!({"matchExpressions": [{"key": "generation", "operator": self.pick(&["Gt", "Lt"]), "values": [self.pick(&["3", "4"])]}]})
            }
            _ => json!({"matchExpressions": self.one_or_two(|it| it.expression("disk", &["ssd", "hdd"]))}),
        }
    }

    fn expression(&mut self, key: &str, values: &[&'static str]) -> Value {
        match self.pick(&["In", "In", "NotIn", "Exists", "DoesNotExist"]) {
            operator @ ("In" | "NotIn") => {
                json!({"key": key, "operator": operator, "values": self.one_or_two(|it| json!(it.pick(values)))})
            }
            operator => json!({"key": key, "operator": operator}),
        }
    }

    fn selector(&mut self) -> Value {
        match self.rng.u8(..12) {
            0 => Value::Null,
            1 => json!({}),
            2..=4 => json!({"matchExpressions": [self.expression("app", &["web", "db"])]}),
            _ => json!({"matchLabels": {"app": self.pick(&["web", "web", "db"])}}),
        }
    }

    fn pod_term(&mut self) -> Value {
        let key = self.pick(&["zone", "host"]);
        let mut term = json!({"topologyKey": self.key(key), "labelSelector": self.selector()});
        self.maybe(0.2, &mut term["namespaces"], |it| json!([it.pick(&NAMESPACES).0]));
        self.maybe(0.2, &mut term["namespaceSelector"], |it| {
            it.pick(&[json!({}), json!({"matchLabels": {"team": "x"}})])
        });
        let keys = self.pick(&["matchLabelKeys", "mismatchLabelKeys"]);
        self.maybe(if term["labelSelector"].is_null() { 0.0 } else { 0.25 }, &mut term[keys], |_| {
            json!(["revision"])
        });
        term
    }

    fn spread(&mut self, key: &str) -> Value {
        let when = self.pick(&["DoNotSchedule", "DoNotSchedule", "DoNotSchedule", "ScheduleAnyway"]);
        let mut spread = json!({"topologyKey": self.key(key), "maxSkew": self.pick(&[1, 1, 1, 2]), "whenUnsatisfiable": when, "labelSelector": self.selector()});
        self.maybe(if when == "DoNotSchedule" { 0.3 } else { 0.0 }, &mut spread["minDomains"], |it| {
            json!(it.rng.u8(1..5))
        });
        self.maybe(
            if spread["labelSelector"].is_null() { 0.0 } else { 0.25 },
            &mut spread["matchLabelKeys"],
            |_| json!(["revision"]),
        );
        for policy in ["nodeAffinityPolicy", "nodeTaintsPolicy"] {
            self.maybe(0.5, &mut spread[policy], |it| json!(it.pick(&["Honor", "Ignore"])));
        }
        spread
    }

    fn add(&mut self, api_version: &str, kind: &str, mut object: Value) -> &mut Step {
        prune(&mut object);
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        self.steps.push(Step { object, status: None, is_deleted: false });
        self.steps.last_mut().unwrap()
    }

    fn affinity_likelihood(&self) -> f64 {
        if self.theme == Theme::Spreads { 0.0 } else { self.rule_likelihoods[1] }
    }

    fn key(&self, topology: &str) -> String {
        format!("{}/{topology}", self.name)
    }

    fn node(&mut self) -> String {
        self.nodes[self.rng.usize(..self.nodes.len())].clone()
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn chance(&mut self, likelihood: f64) -> bool {
        self.rng.f64() < likelihood
    }

    fn maybe(&mut self, likelihood: f64, place: &mut Value, make: impl FnOnce(&mut Self) -> Value) {
        if self.chance(likelihood) {
            *place = make(self);
        }
    }

    /// A list of one or two generated values.
    fn one_or_two(&mut self, mut make: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.pick(&[1, 1, 2])).map(|_| make(self)).collect()
    }
}

/// Removes the nulls that `maybe` left behind, and any object that held only such nulls. An explicit `{}` is kept.
fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(members) if !members.is_empty() => {
            members.values_mut().for_each(prune);
            members.retain(|_, member| !member.is_null());
            if members.is_empty() {
                *value = Value::Null;
            }
        }
        _ => {}
    }
}

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
