//! Builders of CapacityBuffers and ProvisioningRequests, for tests.

use serde_json::json;

use super::fixture::{Draft, object};

pub fn pod_template(name: &str, pod: &Draft) -> Draft {
    object("v1", "PodTemplate", name).with("template", &pod.0)
}

pub fn buffer(name: &str, spec: &str) -> Draft {
    object("autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", name).with_yaml("spec", spec)
}

/// For `count` pods of the PodTemplate `worker`.
pub fn request(name: &str, class: &str, count: u32) -> Draft {
    let sets = json!([{"podTemplateRef": {"name": "worker"}, "count": count}]);
    object("autoscaling.x-k8s.io/v1", "ProvisioningRequest", name)
        .with("spec", json!({"provisioningClassName": class, "podSets": sets}))
}
