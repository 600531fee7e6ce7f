//! Builders of devices and claims, for tests. Every device is a GPU of the driver `gpu.io`, in the class `gpu`.

use serde_json::json;

use super::fixture::{Draft, World, object};

const VERSION: &str = "resource.k8s.io/v1";

impl World {
    /// Also adds the DeviceClass.
    pub fn claim_template(&mut self, name: &str, devices: &str) -> &mut Self {
        let selectors = json!([{"cel": {"expression": "device.driver == 'gpu.io'"}}]);
        self.add(
            object(VERSION, "DeviceClass", "gpu")
                .with("metadata.namespace", "")
                .with("spec.selectors", selectors),
        )
        .add(object(VERSION, "ResourceClaimTemplate", name).with_yaml("spec.spec.devices", devices))
    }

    pub fn gpus(&mut self, node: &str, count: usize, model: &str) -> &mut Self {
        let device = |at| json!({"name": format!("gpu-{at}"), "attributes": {"model": {"string": model}, "uuid": {"string": format!("{node}-{at}")}}});
        let pool = json!({"name": node, "resourceSliceCount": 1});
        let spec = json!({"driver": "gpu.io", "nodeName": node, "pool": pool, "devices": Vec::from_iter((0..count).map(device))});
        self.add(object(VERSION, "ResourceSlice", node).with("metadata.namespace", "").with("spec", spec))
    }

    /// Adds the claim that is made from a template for a pod, with one GPU of a node.
    pub fn allocate(&mut self, pod: &str, template: &str, node: &str, gpu: usize) -> &mut Self {
        let user = json!([{"resource": "pods", "name": pod, "uid": self.pod(pod).uid}]);
        let claim = object(VERSION, "ResourceClaim", &format!("{pod}-{template}"))
            .annotated("resource.kubernetes.io/pod-claim-name", template)
            .with("metadata.ownerReferences", &user)
            .with("status.reservedFor", user);
        self.add(claim.allocated(node, gpu))
    }
}

impl Draft {
    /// Gives a pod a claim from this template.
    pub fn claiming(self, template: &str) -> Self {
        self.with("spec.resourceClaims", json!([{"name": template, "resourceClaimTemplateName": template}]))
    }

    /// Gives a claim one GPU of a node.
    pub fn allocated(self, node: &str, gpu: usize) -> Self {
        let result = json!({"driver": "gpu.io", "pool": node, "device": format!("gpu-{gpu}")});
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        self.with(
            "status.allocation",
            json!({"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}}),
        )
    }
}
