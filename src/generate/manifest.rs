//! A generated VPA as JSON. It has none of its workload's labels, so that no GitOps controller claims it.

use serde_json::{Value, json};

use super::Choice;
use crate::{
    api::{LimitPolicy, Vpa, yaml},
    config::Settings,
    model::{Name, Owner, Resource, Workload},
};

/// The VPA that one workload should have.
pub struct Wanted<'a> {
    /// The workload, or the custom resource that controls it.
    pub target: &'a Owner,
    pub workload: &'a Workload,
    pub choice: Choice,
}

impl Wanted<'_> {
    /// Compares only the fields that are generated, so that other fields can be edited.
    pub(super) fn is_met_by(&self, vpa: &Vpa, settings: &Settings) -> bool {
        let Choice { mode, source, policy, limit_policy, .. } = &self.choice;
        vpa.mode() == *mode
            && vpa.container_policies == policy.as_slice()
            && vpa.is_served_by(&settings.recommender.name)
            && vpa.annotations.get(Vpa::GENERATED) == Some(&source.to_string())
            && Resource::ALL.into_iter().all(|resource| vpa.limit_policy(resource) == limit_policy[resource])
    }

    /// The generated fields as a merge patch.
    pub fn patch(&self, settings: &Settings) -> Value {
        let Choice { mode, source, policy, limit_policy, .. } = &self.choice;
        let mut annotations = json!({Vpa::GENERATED: source.to_string()});
        for resource in Resource::ALL {
            annotations[LimitPolicy::annotation(resource)] =
                limit_policy[resource].map(|it| it.to_string()).into();
        }
        let resource_policy = policy.as_ref().map(|policy| {
            let [min, max] = [&policy.min_allowed, &policy.max_allowed].map(|it| (!it.is_empty()).then_some(it));
            let mut entry = json!({
                "containerName": policy.container_name, "minAllowed": min, "maxAllowed": max,
                "controlledResources": policy.controlled_resources, "controlledValues": policy.controlled_values,
            });
            yaml::drop_null_members(&mut entry);
            json!({"containerPolicies": [entry]})
        });
        let name = &settings.recommender.name;
        let spec = json!({
            "updatePolicy": {"updateMode": mode.to_string()},
            "resourcePolicy": resource_policy,
            "recommenders": (&**name != "default").then(|| json!([{"name": name}])),
        });
        json!({"metadata": {"annotations": annotations}, "spec": spec})
    }

    pub fn object(&self, settings: &Settings) -> Value {
        let (mut object, key) = (self.patch(settings), Vpa::generated_key(self.target));
        let reference = json!({"apiVersion": self.api_version(), "kind": self.target.kind.name(), "name": self.target.key.name});
        let metadata = &mut object["metadata"];
        (metadata["namespace"], metadata["name"]) = (json!(key.namespace), json!(key.name));
        metadata["labels"] = json!({"app.kubernetes.io/managed-by": "plimsoll"});
        // The VPA then goes with its workload, even after plimsoll is uninstalled.
        if *self.target == self.workload.id && !self.workload.uid.is_empty() {
            metadata["ownerReferences"] = json!([reference]);
            metadata["ownerReferences"][0]["uid"] = json!(self.workload.uid);
        }
        object["spec"]["targetRef"] = reference;
        (object["apiVersion"], object["kind"]) =
            ("autoscaling.k8s.io/v1".into(), "VerticalPodAutoscaler".into());
        yaml::drop_null_members(&mut object);
        object
    }

    fn api_version(&self) -> Option<Name> {
        if *self.target != self.workload.id {
            return self.workload.top_level.as_ref()?.controller_api_version.clone();
        }
        self.target.kind.built_in_api_version().map(Name::from)
    }
}
