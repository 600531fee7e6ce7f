//! Generates small clusters with devices, some of them allocated, and pods that claim devices.
//!
//! The worlds of one cluster must not meet, so each has its own drivers, and its pods select its nodes.

use fastrand::Rng;
use serde_json::{Value, json};

pub const CANDIDATES_PER_WORLD: u64 = 10;
const VERSION: &str = "resource.k8s.io/v1";

/// The objects in the order of their creation. An object's `status` is to be written after it.
pub fn world(seed: u64, scheduler: &str) -> Vec<Value> {
    let mut world = World {
        random: Rng::with_seed(seed),
        name: format!("w{seed}"),
        objects: Vec::new(),
        devices: Vec::new(),
    };
    world.add_nodes_and_classes();
    let allocated =
        Vec::from_iter((0..world.random.usize(0..5)).filter_map(|at| world.add_allocated_claim(at)));
    (0..CANDIDATES_PER_WORLD).for_each(|at| world.add_candidate(at, &allocated, scheduler));
    world.objects
}

struct World {
    random: Rng,
    name: String,
    objects: Vec<Value>,
    /// The devices that no claim has yet, each with the node selector that a claim on it gets.
    devices: Vec<(Value, Value)>,
}

impl World {
    fn chance(&mut self, percent: u32) -> bool {
        self.random.u32(0..100) < percent
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn driver(&self, kind: &str) -> String {
        format!("{kind}.{}.example.com", self.name)
    }

    fn add(&mut self, api_version: &str, kind: &str, name: &str, mut object: Value) {
        (object["apiVersion"], object["kind"], object["metadata"]["name"]) =
            (api_version.into(), kind.into(), name.into());
        if ["Pod", "ResourceClaim"].contains(&kind) {
            object["metadata"]["namespace"] = "default".into();
        }
        self.objects.push(object);
    }

    fn add_nodes_and_classes(&mut self) {
        for at in 0..3 {
            let (name, size) =
                (format!("{}-n{at}", self.name), json!({"cpu": "4", "memory": "16Gi", "pods": "110"}));
            let labels = json!({"world": self.name, "rack": format!("{}-{}", self.name, at % 2)});
            let status = json!({"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]});
            self.add("v1", "Node", &name, json!({"metadata": {"labels": labels}, "status": status}));
            let own = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}]});
            for (kind, percent) in [("gpu", 90), ("nic", 50)] {
                if self.chance(percent) {
                    self.add_pool(kind, &name, json!({"nodeName": name}), &own);
                }
            }
        }
        if self.chance(40) {
            let rack = json!({"key": "rack", "operator": "In", "values": [format!("{}-0", self.name)]});
            let selector = json!({"nodeSelectorTerms": [{"matchExpressions": [rack]}]});
            let kind = self.pick(&["gpu", "nic"]);
            self.add_pool(kind, "rack", json!({"nodeSelector": selector}), &selector);
        }
        if self.chance(4) {
            self.add_pool("nic", "everywhere", json!({"allNodes": true}), &Value::Null);
        }
        for kind in ["gpu", "nic"] {
            let expression = format!("device.driver == '{}'", self.driver(kind));
            self.add(
                VERSION,
                "DeviceClass",
                &self.driver(kind),
                json!({"spec": {"selectors": [{"cel": {"expression": expression}}]}}),
            );
        }
    }

    /// A pool may have several slices, a slice of an older generation, or a slice that is missing.
    fn add_pool(&mut self, kind: &str, pool: &str, reach: Value, selector: &Value) {
        let (driver, slices) = (self.driver(kind), self.random.usize(1..=2));
        let is_incomplete = pool != "everywhere" && self.chance(1);
        for at in 0..slices + usize::from(self.chance(15)) {
            let is_old = at == slices;
            let devices = Vec::from_iter(
                (0..self.random.usize(1..=3)).map(|number| self.device(format!("d{at}-{number}"))),
            );
            let ids = devices
                .iter()
                .map(|it| (json!({"driver": driver, "pool": pool, "device": it["name"]}), selector.clone()));
            self.devices.extend(ids.filter(|_| !is_old));
            let count = if is_old { 1 } else { slices + usize::from(is_incomplete) };
            let mut spec = reach.clone();
            spec["pool"] =
                json!({"name": pool, "generation": if is_old { 1 } else { 2 }, "resourceSliceCount": count});
            (spec["driver"], spec["devices"]) = (driver.clone().into(), devices.into());
            self.add(
                VERSION,
                "ResourceSlice",
                &format!("{}-{kind}-{pool}-{at}", self.name),
                json!({"spec": spec}),
            );
        }
    }

    fn device(&mut self, name: String) -> Value {
        let mut attributes = json!({
            "model": {"string": self.pick(&["a100", "a100", "h100", "T4"])},
            "cores": {"int": self.pick(&[2, 8, 16])},
            "firmware": {"version": self.pick(&["1.2.3", "1.10.0", "2.0.0-rc.1", "2.0.0"])},
        });
        if self.chance(85) {
            attributes["topology.example.com/numa"] = json!({"int": self.random.u32(0..2)});
        }
        if self.chance(50) {
            attributes["fast"] = json!({"bool": self.chance(70)});
        }
        json!({"name": name, "attributes": attributes, "capacity": {"memory": {"value": self.pick(&["16Gi", "40G", "40Gi", "80Gi"])}}})
    }

    fn selector(&mut self, kind: &str) -> Value {
        let selectors = [
            "A.model == 'a100'",
            "A.model != 'T4' && A.cores >= 8",
            "A.model in ['h100', 'T4'] || A.cores < 8",
            "A.model.lowerAscii().matches('^[at][0-9]+$')",
            "['h', 'a'].exists(prefix, A.model.startsWith(prefix))",
            "C.memory.compareTo(quantity('40Gi')) >= 0",
            "C.memory.isLessThan(quantity('42950M'))",
            "C.memory == quantity('40960Mi')",
            "A.firmware.isGreaterThan(semver('1.9.0'))",
            "A.firmware.compareTo(semver('2.0.0')) < 0 && A.firmware.major() > 0",
            "has(A.fast) && A.fast",
            "A.?fast.orValue(true)",
            "cel.bind(it, A, 'fast' in it ? it.fast : it.cores % 4 == 0)",
            "device.attributes['topology.example.com'].?numa.orValue(0) == 0",
            "!has(device.attributes['unknown.example.com'].anything)",
        ];
        let in_domain = |field: &str| format!("device.{field}['{}']", self.driver(kind));
        let (attributes, capacity) = (in_domain("attributes"), in_domain("capacity"));
        let text = self
            .pick(&selectors)
            .replace("A.", &format!("{attributes}."))
            .replace(" A,", &format!(" {attributes},"));
        json!({"cel": {"expression": text.replace("C.", &format!("{capacity}."))}})
    }

    fn exact_request(&mut self, percent_for_all: u32) -> Value {
        let kind = if self.chance(1) { "missing" } else { self.pick(&["gpu", "gpu", "gpu", "nic"]) };
        let selectors = Vec::from_iter((0..self.pick(&[0, 0, 1, 1, 2])).map(|_| self.selector(kind)));
        let mut request = json!({"deviceClassName": self.driver(kind), "selectors": selectors});
        match self.chance(percent_for_all) {
            true => request["allocationMode"] = "All".into(),
            false => request["count"] = self.pick(&[1, 1, 1, 1, 2, 3]).into(),
        }
        request
    }

    fn claim(&mut self) -> Value {
        let (mut requests, mut names) = (Vec::new(), Vec::new());
        for name in &["r0", "r1", "r2"][..self.pick(&[1, 1, 1, 2, 2, 3])] {
            names.push(name.to_string());
            let mut request = json!({"name": name});
            if self.chance(25) {
                for sub in &["s0", "s1", "s2"][..self.random.usize(1..=3)] {
                    let mut alternative = self.exact_request(if *sub == "s0" { 12 } else { 1 });
                    alternative["name"] = (*sub).into();
                    request["firstAvailable"] = [
                        request["firstAvailable"].as_array().cloned().unwrap_or_default(),
                        vec![alternative],
                    ]
                    .concat()
                    .into();
                    names.push(format!("{name}/{sub}"));
                }
            } else {
                request["exactly"] = self.exact_request(12);
                if self.chance(6) {
                    request["exactly"]["adminAccess"] = true.into();
                }
            }
            requests.push(request);
        }
        // `fit` does not judge a request for all devices that is a later alternative or has a constraint, so those are rare.
        let may_constrain = !json!(requests).to_string().contains(r#""All""#) || self.chance(3);
        let count = if may_constrain { self.pick(&[0, 0, 1, 1, 2]) } else { 0 };
        let constraints = Vec::from_iter((0..count).map(|_| {
            let attributes = [
                "topology.example.com/numa".to_owned(),
                self.driver("gpu") + "/model",
                self.driver("gpu") + "/firmware",
            ];
            let applies_to = Vec::from_iter(names.iter().filter(|_| self.chance(40)));
            json!({"matchAttribute": self.pick(&attributes), "requests": applies_to})
        }));
        json!({"spec": {"devices": {"requests": requests, "constraints": constraints}}})
    }

    /// Something other than a pod has the claim, so that it stays allocated.
    fn add_allocated_claim(&mut self, at: usize) -> Option<String> {
        let index = self.random.choice(0..self.devices.len())?;
        let ((mut result, selector), name) =
            (self.devices.swap_remove(index), format!("{}-taken{at}", self.name));
        let is_admin = self.chance(15).then_some(true);
        (result["request"], result["adminAccess"]) = ("r".into(), is_admin.into());
        let request =
            json!({"name": "r", "exactly": {"deviceClassName": result["driver"], "adminAccess": is_admin}});
        let status = json!({
            "allocation": {"devices": {"results": [result]}, "nodeSelector": selector},
            "reservedFor": [{"apiGroup": "example.com", "resource": "holders", "name": "holder", "uid": "holder"}],
        });
        self.add(
            VERSION,
            "ResourceClaim",
            &name,
            json!({"spec": {"devices": {"requests": [request]}}, "status": status}),
        );
        Some(name)
    }

    fn add_candidate(&mut self, at: u64, allocated: &[String], scheduler: &str) {
        let (name, mut claims) = (format!("{}-c{at}", self.name), Vec::new());
        for entry in 0..self.pick(&[1, 1, 1, 2]) {
            let mut claim = format!("{name}-{entry}");
            if entry == 0 && !allocated.is_empty() && self.chance(12) {
                claim = self.pick(allocated);
            } else {
                let object = self.claim();
                self.add(VERSION, "ResourceClaim", &claim, object);
            }
            claims.push(json!({"name": format!("e{entry}"), "resourceClaimName": claim}));
        }
        let spec = json!({
            "schedulerName": scheduler, "nodeSelector": {"world": self.name}, "resourceClaims": claims,
            "tolerations": [{"operator": "Exists"}], "containers": [{"name": "app", "image": "app"}],
        });
        self.add("v1", "Pod", &name, json!({"spec": spec}));
    }
}
