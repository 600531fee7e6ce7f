//! The updater, with the real controllers creating the replacements.

mod evictions;
mod in_place;
mod kills;
mod lessons;
mod limits;
mod node_first;
mod quotas;
mod shrinks;
mod signals;
mod surges;
mod undo;

use serde_json::{Value, json};

use crate::{
    FAST,
    testbed::{
        Daemon, PodState, Testbed,
        objects::{Object, deployment, machine_deployment, object, thousandths, vpa, yaml},
        text, wait_for, wait_until,
    },
};

const PODS: &str = "/api/v1/namespaces/default/pods";

/// The daemon comes first so that it is dropped first.
fn start(settings: &str) -> (Daemon, Testbed) {
    let bed = Testbed::new();
    bed.configure(settings);
    (bed.start_daemon(), bed)
}

/// Creates a workload, waits for its pods, and then recommends this size for them.
fn run(bed: &Testbed, workload: &Object, autoscaler: Object, target: &str) -> Vec<Value> {
    bed.create(workload);
    let replicas = workload.0["spec"]["replicas"].as_u64().unwrap() as usize;
    let pods = bed.wait_until_ready(text(&workload.0["metadata"]["name"]), replicas);
    bed.recommend(autoscaler, &format!("app: {target}"));
    pods
}

impl Object {
    /// Sets a field of the pod template from YAML.
    fn having(self, field: &str, text: &str) -> Self {
        self.with(&format!("spec.template.{field}"), yaml(text))
    }
}

impl Object {
    fn limited(self, cpu: &str, memory: &str) -> Self {
        self.with("spec.template.spec.containers.0.resources.limits", json!({"cpu": cpu, "memory": memory}))
    }
}

fn small(name: &str, replicas: u32) -> Object {
    deployment(name, replicas, "100m", "50Mi")
}

/// Waits until an app has just these Ready pods, by the CPU request that their kubelets report.
fn wait_for_cpu(bed: &Testbed, app: &str, expected: &[&str]) -> Vec<Value> {
    wait_for(&format!("{app} to have {expected:?}"), || {
        let pods = bed.pods(app);
        let cpu = |pod: &Value| match PodState::of(pod) {
            PodState::Ready => {
                text(&pod["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"]).to_owned()
            }
            state => format!("{state:?}"),
        };
        let mut seen: Vec<_> = pods.iter().map(cpu).collect();
        seen.sort();
        if seen == expected { Ok(pods) } else { Err(seen) }
    })
}

/// Waits until an app has just these Ready pods, by the memory limit in MiB that their kubelets report.
fn wait_for_memory_limits(bed: &Testbed, app: &str, expected: &[u64]) -> Vec<Value> {
    wait_for(&format!("{app} to have memory limits of {expected:?}"), || {
        let pods = bed.pods(app);
        let limit = |pod: &Value| (PodState::of(pod), memory_limit(&pod["status"]["containerStatuses"][0]));
        let seen: Vec<_> = pods.iter().map(limit).collect();
        if seen.iter().copied().eq(expected.iter().map(|it| (PodState::Ready, *it))) {
            Ok(pods)
        } else {
            Err(seen)
        }
    })
}

/// In MiB, of a container or of its status.
fn memory_limit(container: &Value) -> u64 {
    (thousandths(&container["resources"]["limits"]["memory"]) / 1000.0) as u64 >> 20
}

fn evictions(bed: &Testbed, app: &str) -> usize {
    bed.kubelets.history(app).iter().filter(|it| it.state == PodState::Gone).count()
}

fn path_of(pod: &Value) -> String {
    format!("{PODS}/{}", text(&pod["metadata"]["name"]))
}

/// Has the API server refuse what does not meet a CEL expression, and waits until it does.
fn forbid(bed: &Testbed, (operation, resource): (&str, &str), rule: &str, is_in_force: impl Fn() -> bool) {
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}]);
    let policy = json!({
        "matchConstraints": {"resourceRules": rules},
        "validations": [{"expression": rule, "message": "house rules"}],
    });
    let binding = json!({"policyName": "house", "validationActions": ["Deny"]});
    for (plural, spec) in [("policies", policy), ("policybindings", binding)] {
        let path = format!("/apis/admissionregistration.k8s.io/v1/validatingadmission{plural}");
        bed.api.post(&path, &json!({"metadata": {"name": "house"}, "spec": spec})).unwrap();
    }
    wait_until("the policy's force", true, is_in_force);
}
