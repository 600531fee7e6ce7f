//! Turns a size into a JSON patch that touches only what differs.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use crate::{
    api::admission::Add,
    model::{Pod, Role, joined},
    sizing::{self, Change, Field, Originals, Sized},
};

/// Which parents exist in the submitted pod. A patch can add only beneath one that does.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outline {
    metadata: MetadataOutline,
    spec: SpecOutline,
}

#[derive(Default, Deserialize)]
struct MetadataOutline {
    annotations: Option<IgnoredAny>,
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

/// Empty if the pod already has the size.
pub fn build(pod: &Pod, outline: &Outline, sized: &Sized) -> Vec<Add> {
    let mut patch = Patch::default();
    let init_containers = outline.spec.init_containers.len();
    let outlines: Vec<_> = outline.spec.init_containers.iter().chain(&outline.spec.containers).collect();
    for Change { index, resource, field, to, .. } in sizing::changes(&pod.spec, &sized.spec) {
        let (Some(to), Some(container)) = (to, outlines.get(index)) else { continue };
        let resources = match index.checked_sub(init_containers) {
            Some(index) => format!("/spec/containers/{index}/resources"),
            None => format!("/spec/initContainers/{index}/resources"),
        };
        let list = format!("{resources}/{}s", field.name());
        let has_list = container.resources.as_ref().is_some_and(|present| match field {
            Field::Request => present.requests.is_some(),
            Field::Limit => present.limits.is_some(),
        });
        patch.ensure_object(&resources, container.resources.is_some());
        patch.ensure_object(&list, has_list);
        patch.0.push(Add { path: format!("{list}/{resource}"), value: json!(to) });
    }
    if !patch.0.is_empty() {
        patch.ensure_object("/metadata/annotations", outline.metadata.annotations.is_some());
        for (key, value) in annotations(sized) {
            patch.0.push(Add {
                path: format!("/metadata/annotations/{}", key.replace('/', "~1")),
                value: value.into(),
            });
        }
    }
    patch.0
}

#[derive(Default)]
struct Patch(Vec<Add>);

impl Patch {
    fn ensure_object(&mut self, path: &str, exists: bool) {
        if !exists && !self.0.iter().any(|added| added.path == path) {
            self.0.push(Add { path: path.into(), value: json!({}) });
        }
    }
}

/// The first two are upstream's, which its updater and people's scripts read.
fn annotations(sized: &Sized) -> [(&'static str, String); 3] {
    let containers = &sized.spec.containers;
    let init_containers = containers.iter().filter(|container| container.role != Role::Main).count();
    let changes = sizing::changes(&sized.written, &sized.spec);
    let updates = changes.chunk_by(|a, b| a.index == b.index).map(|changes| {
        let fields =
            joined(changes.iter().map(|change| format!("{} {}", change.resource, change.field.name())), ", ");
        match changes[0].index.checked_sub(init_containers) {
            Some(index) => format!("container {index}: {fields}"),
            None => format!("init container {}: {fields}", changes[0].index),
        }
    });
    [
        ("vpaUpdates", format!("Pod resources updated by {}: {}", sized.vpa.key.name, joined(updates, "; "))),
        (
            "vpaObservedContainers",
            joined(containers[init_containers..].iter().map(|container| &container.name), ", "),
        ),
        (Originals::ANNOTATION, json!(Originals::between(&sized.written, &sized.spec)).to_string()),
    ]
}
