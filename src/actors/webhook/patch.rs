//! Turns a sized pod into a JSON patch. The patch changes only the values that differ, so it is empty when the webhook
//! is called again for the same pod.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use crate::{
    api::admission::PatchOperation,
    cluster::Originals,
    model::{Field, Pod, joined},
    sizing::{self, CAPS_ANNOTATION as CAPS, Change, SizedPod},
};

const UPDATES: &str = Pod::SIZED_AT_ADMISSION;
const OBSERVED_CONTAINERS: &str = Pod::SEEN_AT_ADMISSION;
/// A pod's annotations may total 256 KiB. plimsoll's annotations must never cause a pod to be refused.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// Records which parent objects exist in the submitted pod, because a JSON patch can add a value only under an existing
/// parent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outline {
    metadata: MetadataOutline,
    spec: SpecOutline,
}

#[derive(Default, Deserialize)]
struct MetadataOutline {
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SpecOutline {
    init_containers: Vec<ContainerOutline>,
    containers: Vec<ContainerOutline>,
}

#[derive(Deserialize)]
struct ContainerOutline {
    resources: Option<ResourcesOutline>,
}

#[derive(Deserialize)]
struct ResourcesOutline {
    requests: Option<IgnoredAny>,
    limits: Option<IgnoredAny>,
}

/// The patch is empty if the pod already has this size and these annotations, or if the annotations would not fit.
pub fn build(pod: &Pod, outline: &Outline, vpa: &str, sized: &SizedPod) -> Vec<PatchOperation> {
    let own_changes = sizing::changes(&sized.written, &sized.spec);
    let mut patch = Patch(Vec::with_capacity(16));
    for change in sizing::changes(&pod.spec, &sized.spec) {
        // LimitRange defaults are left for the API server to fill in. But if plimsoll sets a limit, the API server
        // would first copy that limit into a missing request, so the request is written too.
        let requires_write = |own: &Change| {
            (own.index, own.resource) == (change.index, change.resource)
                && (own.field == change.field || own.field == Field::Limit)
        };
        if change.from.is_some() || own_changes.iter().any(requires_write) {
            patch.resize(&outline.spec, &change);
        }
    }

    let before = outline.metadata.annotations.as_ref();
    let own_annotations = annotations(vpa, sized, &own_changes);
    let is_rewritten = |key: &str| own_annotations.iter().any(|(own_key, _)| own_key == key);
    let is_stale =
        |key: &str| [UPDATES, CAPS, Originals::ANNOTATION].contains(&key) || key.starts_with(Pod::BOOSTED);
    let (stale, kept): (Vec<_>, Vec<_>) = before
        .into_iter()
        .flatten()
        .filter(|(key, _)| !is_rewritten(key))
        .partition(|(key, _)| is_stale(key));
    let after = kept.into_iter().chain(own_annotations.iter().map(|(key, value)| (key, value)));
    if after.map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_ANNOTATION_BYTES {
        return Vec::new();
    }
    let path = |key: &str| ["/metadata/annotations/", &key.replace('/', "~1")].concat();
    for (key, value) in own_annotations
        .into_iter()
        .filter(|(key, value)| before.and_then(|before| before.get(key)) != Some(value))
    {
        patch.ensure_object(&["/metadata/annotations"], before.is_some());
        patch.set(path(&key), Some(value.into()));
    }
    stale.into_iter().for_each(|(key, _)| patch.set(path(key), None));
    patch.0
}

struct Patch(Vec<PatchOperation>);

impl Patch {
    fn resize(&mut self, spec: &SpecOutline, change: &Change) {
        let (list, containers, index) = match change.index.checked_sub(spec.init_containers.len()) {
            Some(index) => ("containers", &spec.containers, index),
            None => ("initContainers", &spec.init_containers, change.index),
        };
        let present = containers.get(index).and_then(|container| container.resources.as_ref());
        let (values, has_values) = match change.field {
            Field::Request => ("/requests", present.is_some_and(|resources| resources.requests.is_some())),
            Field::Limit => ("/limits", present.is_some_and(|resources| resources.limits.is_some())),
        };
        let path =
            ["/spec/", list, "/", &index.to_string(), "/resources", values, "/", change.resource.name()];
        self.ensure_object(&path[..5], present.is_some());
        self.ensure_object(&path[..6], has_values);
        self.set(path.concat(), change.to.map(|to| to.exact().into()));
    }

    fn ensure_object(&mut self, path: &[&str], exists: bool) {
        let creation = (!exists).then(|| PatchOperation::Add { path: path.concat(), value: json!({}) });
        self.0.extend(creation.filter(|it| !self.0.contains(it)));
    }

    fn set(&mut self, path: String, value: Option<Value>) {
        self.0.push(match value {
            Some(value) => PatchOperation::Add { path, value },
            None => PatchOperation::Remove { path },
        });
    }
}

/// The annotations to put on the pod. The keys without a `plimsoll.dev` prefix come from the upstream VPA, whose
/// updater reads them, as do users' scripts.
fn annotations(vpa: &str, sized: &SizedPod, changes: &[Change]) -> Vec<(String, String)> {
    let containers = &sized.written.containers;
    let init_containers = containers.iter().filter(|container| !container.is_main()).count();
    let main_names = containers[init_containers..].iter().map(|container| &container.name);
    let mut annotations = vec![(OBSERVED_CONTAINERS.into(), joined(main_names, ", "))];
    if !changes.is_empty() {
        let updates = changes.chunk_by(|a, b| a.index == b.index).map(|changes| {
            let fields = joined(
                changes.iter().map(|change| [change.resource.name(), change.field.name()].join(" ")),
                ", ",
            );
            match changes[0].index.checked_sub(init_containers) {
                Some(index) => format!("container {index}: {fields}"),
                None => format!("init container {}: {fields}", changes[0].index),
            }
        });
        annotations
            .push((UPDATES.into(), format!("Pod resources updated by {vpa}: {}", joined(updates, "; "))));
        annotations.push((Originals::ANNOTATION.into(), sized.originals().to_json()));
    }
    if !sized.caps.is_empty() {
        annotations.push((CAPS.into(), joined(&sized.caps, "; ")));
    }
    for container in sized.boosted.iter().map(|index| &containers[*index]) {
        annotations
            .push((format!("{}{}", Pod::BOOSTED, container.name), json!(container.resources).to_string()));
    }
    annotations
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cluster::fixture::{Draft, World, object, pod, vpa},
        sizing::Sizer,
    };

    /// The patch's operations on the pod's first container.
    fn spec_operations(submitted: Draft, limits: &str, policy: &str) -> Vec<String> {
        let mut world = World::default();
        world.deployment("web", 0, "1", "1").add(vpa("web").policy(policy).recommends("app", "2", "1Gi"));
        world.add(object("v1", "LimitRange", "bounds").with_yaml("spec.limits", limits));
        let json = submitted.owned_by("ReplicaSet", "web-1").0.to_string();
        let pod = serde_json::from_str(&json).unwrap();
        let sized = Sizer::new(&world.cluster, &world.settings).size(&pod).unwrap();
        let describe = |operation| match operation {
            PatchOperation::Add { path, value } => format!("{path} = {value}"),
            PatchOperation::Remove { path } => format!("{path} removed"),
        };
        let patch =
            build(&pod, &serde_json::from_str(&json).unwrap(), "web", &sized).into_iter().map(describe);
        patch
            .filter_map(|operation| Some(operation.strip_prefix("/spec/containers/0/")?.to_owned()))
            .collect()
    }

    #[test]
    fn defaults_that_the_api_server_has_yet_to_fill_in_are_not_written() {
        let defaults = "[{type: Container, default: {cpu: 4, memory: 1Gi}, defaultRequest: {cpu: 1}}]";
        assert_eq!(
            spec_operations(pod(""), defaults, "controlledResources: [cpu], controlledValues: RequestsOnly"),
            ["resources = {}", "resources/requests = {}", "resources/requests/cpu = \"2\""]
        );
    }

    #[test]
    fn a_second_call_removes_a_request_that_the_first_added() {
        let record = r#"{"app": {"requests": {"memory": null}}}"#;
        let once_sized = pod("").requests("2", "1Gi").annotated(Originals::ANNOTATION, record);
        assert_eq!(
            spec_operations(once_sized, "[]", "controlledResources: [cpu]"),
            ["resources/requests/memory removed"]
        );
    }

    #[test]
    fn a_pod_with_no_room_for_annotations_is_left_alone() {
        let crowded = pod("").annotated("notes", &"x".repeat(MAX_ANNOTATION_BYTES - 50));
        assert!(
            spec_operations(crowded, "[]", "").is_empty() && !spec_operations(pod(""), "[]", "").is_empty()
        );
    }
}
