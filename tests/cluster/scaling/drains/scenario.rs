//! One generated cluster. Its pods select only its own nodes, so that many scenarios can share a control plane.

use fastrand::Rng;

use super::super::*;

/// The annotation that lists, with dots between them, the features that a pod was given.
pub const FEATURES_ANNOTATION: &str = "features";
pub const FEATURES: [&str; 10] = [
    "volume",
    "ephemeral",
    "zone-spread",
    "host-spread",
    "affinity",
    "anti-affinity",
    "port",
    "priority",
    "budget",
    "stateful",
];

#[derive(Default)]
pub struct Scenario {
    pub groups: Vec<Object>,
    /// The objects that must exist before the workloads.
    pub prerequisites: Vec<Object>,
    pub workloads: Vec<Object>,
}

/// The objects that all scenarios share.
pub fn shared_objects() -> Vec<Object> {
    let class = |name, value: i32| {
        object("scheduling.k8s.io/v1", "PriorityClass", name).global().with("value", value)
    };
    vec![
        class("high", 1000),
        class("low", -5),
        class("expendable", -100),
        class("polite", 500).with("preemptionPolicy", "Never"),
    ]
}

pub fn scenario(seed: u64) -> Scenario {
    let (mut rng, name, mut scenario) = (Rng::with_seed(seed), format!("s{seed}"), Scenario::default());
    let zones = &["a", "b", "c"][..rng.usize(1..=3)];
    let attach_limit = rng.u8(1..=4);
    for zone in zones {
        let nodes = if zones.len() == 1 { rng.u32(3..=4) } else { rng.u32(1..=2) };
        let group =
            machine_deployment(&format!("{name}-{zone}"), 10, rng.choice(["2", "4"]).unwrap(), "16Gi")
                .declaring("labels", &format!("scenario={name},{ZONE}={zone}"))
                .annotated(
                    "sandbox/drivers",
                    &format!("[{{name: disks, nodeID: node, allocatable: {{count: {attach_limit}}}}}]"),
                );
        scenario.groups.push(group.with("spec.replicas", nodes));
    }
    for index in 0..rng.usize(2..=4) {
        let generator = Generator { rng: &mut rng, scenario: &mut scenario, name: &name, zones, index };
        generator.add_workload();
    }
    scenario
}

struct Generator<'a> {
    rng: &'a mut Rng,
    scenario: &'a mut Scenario,
    name: &'a str,
    zones: &'a [&'a str],
    /// How many workloads the scenario has so far.
    index: usize,
}

impl Generator<'_> {
    fn add_workload(mut self) {
        let (app, replicas) = (self.app(self.index), self.rng.u32(1..=4));
        let mut workload = deployment(&app, replicas, &format!("{}m", 100 * self.rng.u32(1..=9)), "100Mi")
            .with("spec.template.metadata.labels.scenario", self.name)
            .whose("nodeSelector", &format!("{{scenario: {}}}", self.name));
        let mut features: Vec<_> = FEATURES.into_iter().filter(|_| self.rng.u8(..100) < 22).collect();
        features.retain(|feature| *feature != "affinity" || self.index > 0);
        for feature in &features {
            workload = self.with_feature(workload, feature, &app, replicas);
        }
        let field = format!("spec.template.metadata.annotations.{FEATURES_ANNOTATION}");
        self.scenario.workloads.push(workload.with(&field, features.join(".")));
    }

    fn with_feature(&mut self, workload: Object, feature: &str, app: &str, replicas: u32) -> Object {
        let any_key = self.rng.choice([ZONE, "kubernetes.io/hostname"]).unwrap();
        match feature {
            "volume" => {
                let spec = self.add_volumes(&format!("{app}-data"), replicas);
                let template = json!({"metadata": {"name": "data"}, "spec": spec});
                self.stateful(workload).with("spec.volumeClaimTemplates", [template])
            }
            "ephemeral" => {
                // A replacement needs a volume of its own, and a released volume is not reused.
                let spare = self.rng.u32(0..=3);
                let spec = self.add_volumes(&format!("{app}-scratch"), replicas + spare);
                let volume = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": spec}}});
                workload.with("spec.template.spec.volumes", [volume])
            }
            "zone-spread" | "host-spread" => {
                let key = if feature == "zone-spread" { ZONE } else { "kubernetes.io/hostname" };
                let mut constraint = yaml(&spread(app, key))[0].take();
                constraint["maxSkew"] = self.rng.u8(1..=2).into();
                constraint["nodeTaintsPolicy"] = self.rng.choice(["Honor", "Ignore"]).into();
                constraint["minDomains"] = self.rng.choice([1, 1, 1, 2]).into();
                let earlier =
                    items(&workload.0["spec"]["template"]["spec"]["topologySpreadConstraints"]).to_vec();
                workload.with(
                    "spec.template.spec.topologySpreadConstraints",
                    [earlier, vec![constraint]].concat(),
                )
            }
            "affinity" => {
                let other = self.rng.usize(..=self.index);
                workload.whose(&format!("affinity.podAffinity.{REQUIRED}"), &term(&self.app(other), any_key))
            }
            "anti-affinity" => {
                let other = self.rng.usize(..=self.index + 1).min(self.index);
                workload
                    .whose(&format!("affinity.podAntiAffinity.{REQUIRED}"), &term(&self.app(other), any_key))
            }
            "port" => workload.whose("containers.0.ports", "[{containerPort: 80, hostPort: 80}]"),
            "priority" => workload.whose(
                "priorityClassName",
                self.rng.choice(["high", "low", "expendable", "polite"]).unwrap(),
            ),
            "budget" => {
                self.scenario.prerequisites.push(budget(app, self.rng.choice([0, 1, 1, 1, 2]).unwrap()));
                workload
            }
            _ => self.stateful(workload),
        }
    }

    fn stateful(&mut self, workload: Object) -> Object {
        let policy = self.rng.choice(["Parallel", "OrderedReady"]).unwrap();
        workload.with("kind", "StatefulSet").with("spec.podManagementPolicy", policy)
    }

    /// Adds a StorageClass with this many zonal volumes, and returns the spec of a claim for one of them.
    fn add_volumes(&mut self, class: &str, count: u32) -> Value {
        let storage_class = object("storage.k8s.io/v1", "StorageClass", class).global();
        let storage_class = storage_class.with("provisioner", "kubernetes.io/no-provisioner");
        self.scenario.prerequisites.push(storage_class.with("volumeBindingMode", "WaitForFirstConsumer"));
        for at in 0..count {
            let (name, zone) = (format!("{class}-{at}"), self.rng.choice(self.zones).unwrap());
            let term = json!({"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]});
            let spec = json!({
                "storageClassName": class, "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
                "csi": {"driver": "disks", "volumeHandle": name}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
            });
            self.scenario
                .prerequisites
                .push(object("v1", "PersistentVolume", &name).global().with("spec", spec));
        }
        claim("").with("spec.storageClassName", class).0["spec"].take()
    }

    fn app(&self, index: usize) -> String {
        format!("{}-w{index}", self.name)
    }
}
