//! Builders for the tests of decisions. Objects are built as JSON and pass through the real decoders.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Cluster, Kind};
use crate::{
    api::{Vpa, yaml},
    config::Settings,
    model::{Key, Mark, Pod},
};

/// A cluster, settings and a clock. Objects live in the namespace `shop`.
pub struct World {
    pub cluster: Cluster,
    pub settings: Settings,
    pub now: Timestamp,
}

impl Default for World {
    fn default() -> Self {
        Self {
            cluster: Cluster::new("plimsoll".into()),
            settings: Settings::default(),
            now: START.parse().unwrap(),
        }
    }
}

/// Settings under which limits fall with their requests.
pub const RATIO: &str = "sizing: {limitPolicy: {cpu: ratio, memory: ratio}}";

const START: &str = "2026-01-01T09:00:00Z";

impl World {
    pub fn add(&mut self, Draft(object): Draft) -> &mut Self {
        let kind =
            Kind::named(object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap()).unwrap();
        self.cluster.apply(kind, kind.decode(&object.to_string()).unwrap());
        self
    }

    /// Writes the state ConfigMap, as the leader would.
    pub fn store(&mut self, state: &crate::state::State) -> &mut Self {
        let mut config_map = object("v1", "ConfigMap", crate::state::State::CONFIG_MAP);
        for (field, keys) in state.encode().patch(&[]).as_object_mut().unwrap() {
            keys.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            config_map = config_map.with(field, keys);
        }
        self.add(config_map)
    }

    pub fn configure(&mut self, settings: &str) -> &mut Self {
        self.settings = Settings::parse(settings).unwrap();
        self
    }

    pub fn advance(&mut self, duration: &str) -> &mut Self {
        self.now += duration.parse::<SignedDuration>().unwrap();
        self
    }

    /// A Deployment, its ReplicaSet `NAME-1`, and Ready pods `NAME-0`… on the node `a`.
    pub fn deployment(&mut self, name: &str, replicas: u32, cpu: &str, memory: &str) -> &mut Self {
        self.deployment_of(name, replicas, &pod("").requests(cpu, memory))
    }

    pub fn deployment_of(&mut self, name: &str, replicas: u32, template: &Draft) -> &mut Self {
        let set = format!("{name}-1");
        let workload = |kind, name| {
            object("apps/v1", kind, name)
                .with("spec.replicas", replicas)
                .with("spec.template.spec", &template.0["spec"])
        };
        self.add(workload("Deployment", name)).add(workload("ReplicaSet", &set).owned_by("Deployment", name));
        for index in 0..replicas {
            self.add(
                template
                    .clone()
                    .named(&format!("{name}-{index}"))
                    .owned_by("ReplicaSet", &set)
                    .running_on("a"),
            );
        }
        self
    }

    /// Adds plimsoll's MutatingWebhookConfiguration. It has one webhook for new pods, with `fields` added as YAML.
    pub fn own_webhook(&mut self, fields: &str) -> &mut Self {
        let webhooks = format!("[{{rules: [{{operations: [CREATE], resources: [pods]}}], {fields}}}]");
        let own = Draft(json!({"metadata": {"name": "plimsoll"}})).with_yaml("webhooks", &webhooks);
        let kind = Kind::WebhookConfiguration;
        self.cluster.apply(kind, kind.decode(&own.0.to_string()).unwrap());
        self
    }

    pub fn pod(&self, name: &str) -> Arc<Pod> {
        self.cluster.pod(&Key::new("shop", name)).unwrap().clone()
    }

    pub fn vpa(&self, name: &str) -> Arc<Vpa> {
        self.cluster.vpa(&Key::new("shop", name)).unwrap().clone()
    }
}

/// An object that is being built, as JSON.
#[derive(Clone, Debug)]
pub struct Draft(pub Value);

pub fn object(api_version: &str, kind: &str, name: &str) -> Draft {
    let metadata = json!({"namespace": "shop", "creationTimestamp": START});
    Draft(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})).named(name)
}

/// A pod with one container, `app`.
pub fn pod(name: &str) -> Draft {
    object("v1", "Pod", name).with("spec.containers", json!([{"name": "app"}]))
}

pub fn node(name: &str, cpu: &str, memory: &str) -> Draft {
    object("v1", "Node", name)
        .with("metadata.namespace", "")
        .with("status.allocatable", json!({"cpu": cpu, "memory": memory, "pods": 110}))
        .with_yaml("status.conditions", "[{type: Ready, status: 'True'}]")
}

/// A VPA for the Deployment of the same name.
pub fn vpa(name: &str) -> Draft {
    object("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", name)
        .with("spec.targetRef", json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name}))
}

impl Draft {
    /// Sets the value at a dotted path, in which a number indexes a list.
    pub fn with(mut self, path: &str, value: impl Serialize) -> Self {
        let place = path.split('.').fold(&mut self.0, |place, step| match step.parse::<usize>() {
            Ok(index) => &mut place[index],
            Err(_) => &mut place[step],
        });
        *place = json!(value);
        self
    }

    pub fn with_yaml(self, path: &str, text: &str) -> Self {
        self.with(path, yaml::documents(text).unwrap().remove(0))
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn named(self, name: &str) -> Self {
        self.with("metadata.name", name).with("metadata.uid", format!("uid-{name}"))
    }

    pub fn owned_by(self, kind: &str, name: &str) -> Self {
        let api_version = if kind.starts_with("Machine") { "cluster.x-k8s.io/v1beta1" } else { "apps/v1" };
        let reference = json!({"apiVersion": api_version, "kind": kind, "name": name, "controller": true});
        self.with("metadata.ownerReferences", [reference])
    }

    pub fn requests(self, cpu: &str, memory: &str) -> Self {
        self.with("spec.containers.0.resources.requests", json!({"cpu": cpu, "memory": memory}))
    }

    pub fn limits(self, cpu: &str, memory: &str) -> Self {
        self.with("spec.containers.0.resources.limits", json!({"cpu": cpu, "memory": memory}))
    }

    pub fn running_on(self, node: &str) -> Self {
        let conditions = json!([{"type": "Ready", "status": "True"}]);
        self.with("spec.nodeName", node)
            .with("status", json!({"phase": "Running", "startTime": START, "conditions": conditions}))
    }

    pub fn unschedulable(self) -> Self {
        self.with_yaml("status.conditions", "[{type: PodScheduled, status: 'False', reason: Unschedulable}]")
    }

    /// Taints and cordons a node, as scale-down does before a drain.
    pub fn leaving_since(self, at: Timestamp) -> Self {
        let taint = json!({"key": Mark::Leaving.taint_key(), "value": at.as_second().to_string(), "effect": "NoSchedule"});
        self.annotated(Mark::ANNOTATION, Mark::LEAVING_OUR_CORDON)
            .with("spec.unschedulable", true)
            .with("spec.taints", [taint])
    }

    pub fn mode(self, mode: &str) -> Self {
        self.with("spec.updatePolicy.updateMode", mode)
    }

    /// Gives the VPA one policy, for every container.
    pub fn policy(self, fields: &str) -> Self {
        self.with_yaml(
            "spec.resourcePolicy.containerPolicies",
            &format!("[{{containerName: '*', {fields}}}]"),
        )
    }

    /// Adds a recommendation whose bounds equal its target.
    pub fn recommends(mut self, container: &str, cpu: &str, memory: &str) -> Self {
        let size = json!({"cpu": cpu, "memory": memory});
        let entry =
            json!({"containerName": container, "target": size, "lowerBound": size, "upperBound": size});
        let listed = &mut self.0["status"]["recommendation"]["containerRecommendations"];
        *listed = listed.as_array().into_iter().flatten().cloned().chain([entry]).collect();
        self
    }
}
