//! A world's storage classes, claims and volumes.

use super::*;

impl World {
    pub(super) fn volume(&mut self, at: usize, namespace: &'static str) -> Value {
        let (id, read_only) = (format!("disk-{}", self.pick(&[0, 0, 1])), self.rng.bool());
        let choices = match self.theme {
            Theme::Mixed => 0..24,
            Theme::InlineDisks => 1..7,
            _ => 7..8,
        };
        let reuse = if self.theme == Theme::SharedClaims { 0.8 } else { 0.3 };
        let (kind, source) = match self.rng.u8(choices) {
            0 => ("persistentVolumeClaim", json!({"claimName": "absent"})),
            1 | 2 => (
                "awsElasticBlockStore",
                json!({"volumeID": format!("vol-{}", self.pick(&[0, 0, 1])), "readOnly": read_only}),
            ),
            3 | 4 => ("gcePersistentDisk", json!({"pdName": id, "readOnly": read_only})),
            5 => (
                "iscsi",
                json!({"targetPortal": "127.0.0.9", "iqn": format!("iqn.2026-01.com.example:{id}"), "lun": 0, "readOnly": read_only}),
            ),
            6 => (
                "rbd",
                json!({"monitors": self.one_or_two(|it| json!(it.pick(&["127.0.0.7", "127.0.0.8"]))), "image": id, "readOnly": read_only}),
            ),
            _ => {
                let existing = self
                    .claims
                    .iter()
                    .filter(|(claim_namespace, _)| *claim_namespace == namespace)
                    .map(|(_, name)| name.clone());
                let existing: Vec<_> = existing.collect();
                let existing = self.rng.choice(existing).filter(|_| self.chance(reuse));
                (
                    "persistentVolumeClaim",
                    json!({"claimName": existing.unwrap_or_else(|| self.add_claim(namespace))}),
                )
            }
        };
        json!({"name": format!("v{at}"), kind: source})
    }

    pub(super) fn add_storage(&mut self) {
        let provisioners = [EBS, "kubernetes.io/aws-ebs", DRIVERS[1].0, "kubernetes.io/no-provisioner"];
        for (at, mode) in
            ["WaitForFirstConsumer", "WaitForFirstConsumer", "Immediate"].into_iter().enumerate()
        {
            let name = format!("{}-class{at}", self.name);
            let provisioner = match self.theme {
                Theme::TrackedCapacity => provisioners[2],
                Theme::StaticVolumes => provisioners[3],
                _ => self.pick(&provisioners),
            };
            let mut class =
                json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": mode});
            self.maybe(
                0.4,
                &mut class["allowedTopologies"],
                |it| json!([{"matchLabelExpressions": [{"key": ZONE, "values": [it.pick(&["a", "b"])]}]}]),
            );
            self.add("storage.k8s.io/v1", "StorageClass", class);
            for index in 0..if provisioner == DRIVERS[1].0 { 2 } else { 0 } {
                let mut capacity = json!({"metadata": {"namespace": "red", "name": format!("{name}-{index}")}, "storageClassName": name});
                self.maybe(0.9, &mut capacity["nodeTopology"]["matchLabels"][ZONE], |it| {
                    json!(it.pick(&["a", "b", "c"]))
                });
                for field in ["capacity", "maximumVolumeSize"] {
                    self.maybe(0.7, &mut capacity[field], |it| json!(it.pick(&["1Gi", "2Gi", "3Gi"])));
                }
                self.add("storage.k8s.io/v1", "CSIStorageCapacity", capacity);
            }
        }
        for _ in 0..self.rng.usize(..3) + if self.theme == Theme::StaticVolumes { 4 } else { 0 } {
            self.add_volume(Value::Null, "Available");
        }
        for node in self.nodes.clone() {
            let drivers = DRIVERS.map(|(name, _)| json!({"name": name, "nodeID": node, "allocatable": {"count": self.pick(&[Some(0), Some(1), Some(1), Some(2), None])}}));
            let plugins = self.pick(&["", "kubernetes.io/gce-pd,kubernetes.io/aws-ebs"]);
            let metadata = json!({"name": node, "annotations": {"storage.alpha.kubernetes.io/migrated-plugins": plugins}});
            if self.chance(0.6) {
                self.add(
                    "storage.k8s.io/v1",
                    "CSINode",
                    json!({"metadata": metadata, "spec": {"drivers": drivers}}),
                );
            }
        }
    }

    pub(super) fn claim_spec(&mut self) -> Value {
        let class = self.pick(&[0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 3]);
        let class = format!("{}-class{class}", self.name);
        let mode = self.pick(&["ReadWriteOnce", "ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"]);
        let mode =
            if self.theme == Theme::SharedClaims && self.chance(0.5) { "ReadWriteOncePod" } else { mode };
        let mut spec = json!({"storageClassName": class, "accessModes": [mode], "resources": {"requests": {"storage": self.pick(&["1Gi", "2Gi"])}}});
        self.maybe(0.1, &mut spec["volumeMode"], |_| json!("Block"));
        self.maybe(0.1, &mut spec["selector"]["matchLabels"][ZONE], |_| json!("a"));
        spec
    }

    fn add_claim(&mut self, namespace: &'static str) -> String {
        let name = format!("{}-claim{}", self.name, self.claims.len());
        let (mut metadata, mut spec) = (json!({"namespace": namespace, "name": name}), self.claim_spec());
        let (reference, mut phase) = (metadata.clone(), "Pending");
        let is_delayed = matches!(self.theme, Theme::TrackedCapacity | Theme::StaticVolumes);
        match self.rng.u8(if is_delayed { 11..20 } else { 0..20 }) {
            0..=9 => {
                spec["volumeName"] =
                    if self.chance(0.9) { self.add_volume(reference, "Bound") } else { "absent".into() }
                        .into();
                self.maybe(0.95, &mut metadata["annotations"]["pv.kubernetes.io/bind-completed"], |_| {
                    json!("yes")
                });
                phase = if self.chance(0.95) { "Bound" } else { "Lost" };
            }
            10 | 11 => metadata["annotations"]["volume.kubernetes.io/selected-node"] = self.node().into(),
            12 | 13 => drop(self.add_volume(reference, "Available")),
            _ => {}
        }
        let is_deleted = self.chance(0.04);
        // The finalizer keeps a deleted claim in the API server.
        metadata["finalizers"] = json!(["example.com/hold"]);
        let step = self.add("v1", "PersistentVolumeClaim", json!({"metadata": metadata, "spec": spec}));
        (step.status, step.is_deleted) = ((phase != "Pending").then(|| json!({"phase": phase})), is_deleted);
        self.claims.push((namespace, name.clone()));
        name
    }

    fn add_volume(&mut self, claim: Value, phase: &str) -> String {
        let name = format!("{}-pv{}", self.name, self.steps.len());
        let modes = self.pick(&[json!(["ReadWriteOnce"]), json!(["ReadWriteOnce", "ReadWriteMany"])]);
        let class = format!("{}-class{}", self.name, self.rng.u8(..2));
        let mut spec = json!({"storageClassName": class, "accessModes": modes, "capacity": {"storage": self.pick(&["1Gi", "2Gi", "3Gi"])}, "claimRef": claim});
        let handle = format!("vol-{}", self.rng.u8(..4));
        match self.rng.u8(..4) {
            0 => {
                spec["awsElasticBlockStore"]["volumeID"] =
                    format!("{}{handle}", self.pick(&["", "aws://a/"])).into()
            }
            _ => spec["csi"] = json!({"driver": self.pick(&DRIVERS).0, "volumeHandle": handle}),
        }
        self.maybe(0.5, &mut spec["nodeAffinity"]["required"]["nodeSelectorTerms"], |it| {
            it.one_or_two(|it| json!({"matchExpressions": [{"key": it.pick(&[ZONE, BETA_ZONE, EBS_ZONE]), "operator": "In", "values": [it.pick(&["a", "b"])]}]}))
        });
        let (mut metadata, key) = (json!({"name": name}), self.pick(&[ZONE, BETA_ZONE]));
        self.maybe(0.35, &mut metadata["labels"][key], |it| json!(it.pick(&["a", "b", "a__c"])));
        let driver = spec["csi"]["driver"].as_str().unwrap_or(EBS).to_owned();
        self.add("v1", "PersistentVolume", json!({"metadata": metadata, "spec": spec})).status =
            Some(json!({"phase": phase}));
        if self.chance(0.25) {
            let spec = json!({"attacher": driver, "nodeName": self.node(), "source": {"persistentVolumeName": name}});
            self.add(
                "storage.k8s.io/v1",
                "VolumeAttachment",
                json!({"metadata": {"name": name}, "spec": spec}),
            );
        }
        name
    }
}
