//! The evidence and the decisions for one workload, pod or node, as `plimsoll explain` and the dashboard show them.

mod document;
mod node;
mod past;
mod subject;

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

pub use self::subject::Subject;
use self::{node::NodeDetails, past::Past};
use super::{Forecast, Reason, Sizers, Sizes, full_name, pending::PendingPodStatus, plan::Workload};
use crate::{
    api::{Condition, Model, Vpa},
    model::{Name, PerResource, Pod, PodUsage, Resource},
    recommend::{Bar, Evidence},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub subject: String,
    dry_run: bool,
    caveats: Vec<String>,
    workload: Option<Workload>,
    pub containers: Vec<Container>,
    /// The subject if it is a pending pod, or else the first of the subject's pods that waits for a node.
    pending_pod: Option<PendingPod>,
    node: Option<NodeDetails>,
    notes: Vec<Reason>,
    /// The live pods of a workload, if they differ in size.
    #[serde(skip)]
    pods_by_size: Vec<(String, Sizes)>,
    #[serde(skip)]
    is_target_missing: bool,
    #[serde(flatten)]
    pub(super) past: Past,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    pub name: Name,
    /// `None` if no usage history of the container has been loaded.
    history: Option<History>,
    #[serde(flatten)]
    pub resources: PerResource<Option<Derivation>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct History {
    /// The model that is configured.
    model: Model,
    /// The models that produced the figures. `classic` is used while `adaptive` is still learning.
    serving: PerResource<Model>,
    samples: u64,
    first_sample: Option<Timestamp>,
    last_sample: Option<Timestamp>,
}

/// How one resource's target was derived. Amounts are millicores or bytes. The bounds and the target are those in
/// the VPA's status.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Derivation {
    pub usage: Vec<Bar>,
    steps: Vec<DerivationStep>,
    pub lower_bound: Option<i64>,
    pub target: i64,
    pub upper_bound: Option<i64>,
    pub current_request: Option<i64>,
    /// The latest sample of the pod that uses the most.
    pub used_now: Option<i64>,
}

#[derive(Serialize)]
struct DerivationStep {
    amount: i64,
    #[serde(flatten)]
    why: Reason,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PendingPod {
    name: Name,
    #[serde(flatten)]
    why: Reason,
    /// kube-scheduler's message about the pod.
    scheduler: Option<Name>,
    groups: Vec<Group>,
}

#[derive(Serialize)]
struct Group {
    group: Name,
    obstacles: Vec<Reason>,
}

impl Explanation {
    /// `evidence` holds the evidence for each container of the subject's VPA.
    pub fn new(forecast: &Forecast, subject: &Subject, evidence: &[Evidence], samples: &[PodUsage]) -> Self {
        let Forecast { cluster, settings, now, .. } = forecast;
        let sizers = Sizers::new(cluster, settings);
        let vpa = subject.vpa(cluster);
        let mut workload = vpa.map(|vpa| Workload::new(forecast, &sizers, vpa));
        let mut notes = Vec::from_iter(
            cluster.upstream(settings, *now).map(|message| Reason::new("UpstreamActive", message)),
        );
        let source = vpa.filter(|vpa| vpa.is_generated()).and_then(|vpa| vpa.annotations.get(Vpa::GENERATED));
        notes.extend(
            source.map(|source| Reason::new("Generated", format!("its VPA is generated from {source}. Edits of the VPA are reverted, so set its mode by a label, and minAllowed or maxAllowed by a rule in the settings"))),
        );
        let blocked = vpa.and_then(|vpa| vpa.status.condition(Condition::UPDATE_BLOCKED));
        notes.extend(blocked.map(|condition| {
            Reason::new(&condition.kind, format!("at the updater's last pass, {}", condition.message))
        }));

        let (name, pods) = match subject {
            Subject::Workload(owner) => {
                let advice = "it has no VPA, so it keeps its size; `plimsoll explain` shows what a VPA would recommend";
                notes.extend(vpa.is_none().then(|| Reason::new("NoVpa", advice)));
                (full_name(owner), cluster.pods_of(owner))
            }
            Subject::Vpa(key) => (
                format!("VerticalPodAutoscaler/{key}"),
                vpa.map(|vpa| cluster.pods_of(&vpa.target)).unwrap_or_default(),
            ),
            Subject::Node(name) => {
                notes.extend(
                    cluster.node(name).is_none().then(|| Reason::new("Gone", "the node no longer exists")),
                );
                (format!("Node/{name}"), Vec::new())
            }
            Subject::SpareRoom(id) => {
                notes.extend(
                    forecast.spare_room().into_iter().filter(|(object, _)| object == id).map(|(_, why)| why),
                );
                (full_name(id), Vec::new())
            }
            Subject::Pod(key) => {
                let pod = cluster.pod(key);
                if let Some(((workload, vpa), pod)) = workload.as_mut().zip(vpa).zip(pod) {
                    workload.pods.retain(|pod| pod.name == key.name);
                    workload.sizes = Sizes::of_pods(cluster, &sizers.once_started, vpa, vec![pod]).rows;
                }
                notes.extend(pod.and_then(|pod| note_on(pod, vpa)));
                (format!("Pod/{key}"), Vec::from_iter(pod))
            }
        };
        let past = Past::new(cluster, subject, vpa, &pods);
        let pods_by_size = vpa.map(|vpa| by_size(forecast, &sizers, vpa, &pods)).unwrap_or_default();
        let keys = BTreeSet::from_iter(pods.iter().map(|pod| &pod.key));
        let samples =
            Vec::from_iter(samples.iter().filter(|it| keys.contains(&it.pod) && !it.is_stale(*now)));
        let waiting = pods.into_iter().filter(|pod| forecast.is_pending(pod)).min_by_key(|pod| &pod.key);
        let node = if let Subject::Node(name) = subject { forecast.nodes.get(name) } else { None };
        Self {
            subject: name,
            dry_run: settings.dry_run,
            caveats: forecast.caveats(),
            containers: vpa
                .zip(workload.as_ref())
                .map(|(vpa, workload)| containers(forecast, vpa, workload, evidence, &samples))
                .unwrap_or_default(),
            workload,
            pending_pod: waiting.and_then(|pod| PendingPod::new(forecast, pod)),
            node: node.map(|node| NodeDetails::new(forecast, &sizers.once_started, node)),
            pods_by_size,
            is_target_missing: vpa.is_some_and(|vpa| !cluster.has(&vpa.target)),
            notes,
            past,
        }
    }
}

/// Each size with the names of its pods. Empty if all the pods have one size.
fn by_size(
    Forecast { cluster, .. }: &Forecast,
    sizers: &Sizers,
    vpa: &Vpa,
    pods: &[&Arc<Pod>],
) -> Vec<(String, Sizes)> {
    let mut classes = Vec::<Vec<&Pod>>::new();
    let has_same_size = |a: &Pod, b: &Pod| {
        a.applied().running().map(|it| &it.resources).eq(b.applied().running().map(|it| &it.resources))
    };
    for pod in pods.iter().filter(|pod| pod.is_live()) {
        match classes.iter().position(|class| has_same_size(class[0], pod)) {
            Some(at) => classes[at].push(pod),
            None => classes.extend((classes.len() < MAX_SIZES).then(|| vec![&***pod])),
        }
    }
    let describe = |class: &Vec<&Pod>| {
        let more = if class.len() > 1 { format!(" +{} more", class.len() - 1) } else { String::new() };
        (
            format!("{}{more}", class[0].key.name),
            Sizes::of_pods(cluster, &sizers.once_started, vpa, vec![class[0]]),
        )
    };
    classes.iter().filter(|_| classes.len() > 1).map(describe).collect()
}

const MAX_SIZES: usize = 50;

fn note_on(pod: &Pod, vpa: Option<&Vpa>) -> Option<Reason> {
    match vpa {
        _ if !pod.is_live() => {
            Some(Reason::new("NotLive", "the pod has finished or is terminating, so it is left alone"))
        }
        None if let Some(set) = pod.released_from() => Some(Reason::new(
            "Surging",
            format!(
                "a surge has taken it out of the ReplicaSet {set}, and it runs until that ReplicaSet's new pod is available"
            ),
        )),
        None if pod.node.is_some() => {
            Some(Reason::new("NoVpa", "no VPA targets a controller of the pod, so it keeps its size"))
        }
        _ => None,
    }
}

fn containers(
    forecast: &Forecast,
    vpa: &Vpa,
    workload: &Workload,
    evidence: &[Evidence],
    samples: &[&PodUsage],
) -> Vec<Container> {
    let is_ours = forecast.settings.recommends_for(vpa);
    let containers = vpa.status.containers().iter().map(|published| {
        let name = &published.container_name;
        let evidence = evidence.iter().find(|evidence| evidence.container == *name && is_ours);
        let derive = |resource: Resource| {
            let target = published.target.amount(resource)?;
            let steps = evidence.iter().flat_map(|evidence| &evidence.steps[resource]);
            let mut steps: Vec<_> = steps
                .map(|(step, amount)| DerivationStep {
                    amount: *amount,
                    why: Reason::new(step.label(), step),
                })
                .collect();
            let uncapped = published.uncapped_target.amount(resource);
            // If the steps do not end at the published target, add a last step that explains the difference.
            let gap = match steps.last().map(|step| step.amount) {
                Some(last) if last == target => None,
                Some(last) if last > target && uncapped >= Some(last) => {
                    Some(Reason::new("NodeSize", "lowered to fit the largest node that the pod can run on"))
                }
                Some(_) => Some(Reason::new(
                    "Published",
                    "the published target, which was computed from earlier or later samples than these",
                )),
                None if is_ours => Some(Reason::new(
                    "Published",
                    "the published target; its steps need the VPA's checkpoint, and none was found",
                )),
                None => Some(Reason::new("Published", "the target that another recommender has published")),
            };
            steps.extend(gap.map(|why| DerivationStep { amount: target, why }));
            let size =
                workload.sizes.iter().find(|size| size.container == *name && size.resource == resource);
            Some(Derivation {
                usage: evidence.map(|evidence| evidence.usage[resource].clone()).unwrap_or_default(),
                steps,
                lower_bound: published.lower_bound.amount(resource),
                target,
                upper_bound: published.upper_bound.amount(resource),
                current_request: size
                    .and_then(|size| size.current.request)
                    .map(|request| resource.amount(request)),
                used_now: (samples.iter().flat_map(|sample| &sample.containers))
                    .filter(|container| container.name == *name)
                    .filter_map(|container| container.usage[resource])
                    .max(),
            })
        };
        let history = evidence.map(|evidence| History {
            model: evidence.chosen,
            serving: evidence.models,
            samples: evidence.samples,
            first_sample: evidence.sampled.map(|(first, _)| first),
            last_sample: evidence.sampled.map(|(_, last)| last),
        });
        Container { name: name.clone(), history, resources: PerResource::from_fn(derive) }
    });
    containers.collect()
}

impl PendingPod {
    fn new(forecast: &Forecast, pod: &Pod) -> Option<Self> {
        let PendingPodStatus { reason, message, .. } =
            forecast.pending_pods().into_iter().find(|status| status.pod.key == pod.key)?;
        let usable =
            pod.needs_a_node().then(|| forecast.survey(pod)).into_iter().flatten().map(|rejection| Group {
                obstacles: rejection
                    .causes()
                    .into_iter()
                    .map(|(label, message)| Reason::new(label, message))
                    .collect(),
                group: rejection.group,
            });
        let unusable = forecast.growth.iter().flat_map(|plan| &*plan.unusable);
        let unusable = unusable.map(|group| Group {
            group: group.id.clone(),
            obstacles: vec![Reason::new("Unusable", &group.problem)],
        });
        Some(Self {
            name: pod.key.name.clone(),
            why: Reason::new(reason, message),
            scheduler: pod.unschedulable.clone().filter(|message| !message.is_empty()),
            groups: usable.chain(unusable).collect(),
        })
    }
}
