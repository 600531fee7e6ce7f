//! The page of one workload, pod or node: what `plimsoll explain` says, with charts and links.

use maud::{Markup, html};

use super::{Page, chart, link, section, time_chart};
use crate::{
    model::{Key, Name, Pod, Resource},
    recommend::Timeline,
    report::{Document, Explanation, Forecast, Subject, full_name},
};

impl Page {
    pub fn explanation(
        forecast: &Forecast,
        subject: &Subject,
        explanation: &Explanation,
        timelines: &[(Name, Timeline)],
    ) -> Self {
        let (Forecast { cluster, now, .. }, mut document) = (forecast, explanation.document());
        let (target, namespace) = match subject {
            Subject::Workload(owner) => (Some(owner), &owner.key.namespace),
            Subject::Vpa(key) => (cluster.vpa(key).map(|vpa| &vpa.target), &key.namespace),
            Subject::Pod(key) => (None, &key.namespace),
            Subject::Node(_) | Subject::SpareRoom(_) => (None, &Name::default()),
        };
        let pods = target.into_iter().flat_map(|target| cluster.pods_of(target)).filter(|pod| pod.is_live());
        document.add(
            "Pods",
            &["Pod", "Node", "CPU request", "Memory request", "State"],
            pods.map(|pod| pod_row(pod)),
        );
        let subject_of = |column: &str, name: &str| match column {
            "Pod" => {
                let key = if name.contains('/') {
                    name.to_owned().into()
                } else {
                    Key::new(namespace.clone(), name)
                };
                cluster.pod(&key).map(|_| format!("pod/{key}"))
            }
            "Node" => cluster.node(name).map(|_| format!("node/{name}")),
            _ => None,
        };
        let Document { opening, sections, .. } = &document;
        let body = html! {
            @for (index, line) in opening.iter().enumerate() { @if index == 0 { h1 { (line) } } @else { p { (line) } } }
            @if let Subject::Pod(key) = subject { @if let Some(pod) = cluster.pod(key) { (links_of_pod(forecast, pod)) } }
            div.charts {
                @for (container, timeline) in timelines {
                    @for resource in Resource::ALL {
                        (time_chart::usage(container, resource, timeline, explanation.past.changes(), *now))
                    }
                }
                @for container in &explanation.containers {
                    @for resource in Resource::ALL {
                        @if let Some(derivation) = &container.resources[resource] {
                            (chart::usage(&container.name, resource, derivation))
                        }
                    }
                }
            }
            @for part in sections { (section(part, &subject_of)) }
        };
        Self { title: explanation.subject.clone(), body }
    }
}

fn pod_row(pod: &Pod) -> Vec<String> {
    let [cpu, memory] = Resource::ALL.map(|resource| resource.roughly(pod.demand().get(&resource.into())));
    let state = if pod.ready { "Ready" } else { "not Ready" };
    vec![pod.key.name.to_string(), pod.node.as_deref().unwrap_or("none").into(), cpu, memory, state.into()]
}

fn links_of_pod(Forecast { cluster, .. }: &Forecast, pod: &Pod) -> Markup {
    html! {
        p {
            @if let Some(owner) = cluster.replicating_controller(pod).map(full_name) {
                "It belongs to " (link(Some(owner.clone()), &owner)) ". "
            }
            @if let Some(node) = pod.node.as_ref().filter(|node| cluster.node(node).is_some()) {
                "It is on the node " (link(Some(format!("node/{node}")), node)) "."
            }
        }
    }
}
