//! One node's pods, its room, and every obstacle to removing it.

use serde::Serialize;

use crate::{
    capacity::NodePrice,
    model::{Amounts, Name, PerResource, Pod, Price, Resource, ResourceName, counted, joined},
    plan::scale_down::{InspectedPod, KeepReason, NodeDecision, NodeVerdict, RemovalDelay},
    report::{Document, Forecast, Reason, node::NodeSummary},
    sizing::Sizer,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeDetails {
    #[serde(flatten)]
    summary: NodeSummary,
    /// The highest price that the node may have.
    hourly_cost: Price,
    price_source: &'static str,
    ready: bool,
    cordoned: bool,
    pods: usize,
    allocatable: PerResource<i64>,
    requested: PerResource<i64>,
    /// The total requests if each pod had the size that admission would give it now, without start-up boosts.
    proposed: PerResource<i64>,
    /// Every obstacle to removing the node, including those of its pods.
    obstacles: Vec<Reason>,
    pod_list: Vec<PodOnNode>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PodOnNode {
    namespace: Name,
    name: Name,
    requested: PerResource<i64>,
    /// Whether a drain would have to evict the pod. Any other pod ends with the node.
    must_move: bool,
    is_surge: bool,
    /// The reasons of the pod's entries in the node's `obstacles`.
    obstacles: Vec<String>,
}

impl NodeDetails {
    pub fn new(forecast: &Forecast, sizer: &Sizer, verdict: &NodeVerdict) -> Self {
        let (NodeVerdict { node, decision, further_delays, .. }, cluster) = (verdict, &forecast.cluster);
        let sum = |demand: &dyn Fn(&Pod) -> Amounts| {
            let demands: Vec<_> = cluster.pods_on(&node.name).map(|pod| demand(pod)).collect();
            PerResource::from_fn(|resource| {
                demands.iter().fold(0, |sum: i64, demand| sum.saturating_add(demand.get(&resource.into())))
            })
        };
        let inspection = forecast.inspect(node);
        let of_pods = inspection.pods.iter().flat_map(|pod| &pod.obstacles);
        let keep_reasons = inspection.obstacles.iter().chain(of_pods).cloned().map(NodeDecision::Stays);
        let delays = further_delays.iter().chain(&inspection.group_delays).cloned().map(NodeDecision::Waits);
        let mut decisions =
            Vec::from_iter((!matches!(decision, NodeDecision::Goes(_))).then(|| decision.clone()));
        for other in keep_reasons.chain(delays) {
            if !decisions.iter().any(|listed| is_same_obstacle(listed, &other)) {
                decisions.push(other);
            }
        }
        let group = verdict.group.as_ref().and_then(|id| forecast.groups.get(id));
        let price = NodePrice::of_node(&forecast.settings.nodes.prices, cluster, node, group);
        Self {
            summary: NodeSummary::new(verdict),
            hourly_cost: price.range.highest,
            price_source: price.source.label(),
            ready: node.ready,
            cordoned: node.cordoned,
            pods: inspection.pods.len(),
            allocatable: PerResource::from_fn(|resource| node.allocatable.get(&ResourceName::from(resource))),
            requested: sum(&Pod::demand),
            proposed: sum(&|pod| sizer.size(pod).map_or_else(|_| pod.demand(), |sized| sized.spec.demand())),
            obstacles: decisions.iter().map(describe_obstacle).collect(),
            pod_list: inspection.pods.into_iter().map(PodOnNode::new).collect(),
        }
    }

    pub fn describe(&self, page: &mut Document) {
        let states =
            [Some(if self.ready { "Ready" } else { "not Ready" }), self.cordoned.then_some("cordoned")];
        let group = self
            .summary
            .group
            .as_ref()
            .map_or("no group that plimsoll can scale".into(), |name| format!("group {name}"));
        let (states, pods) = (joined(states.into_iter().flatten(), " and "), counted(self.pods, "pod"));
        page.opening.push(format!("It is {states}, runs {pods}, and belongs to {group}."));
        let (cost, source) = (self.hourly_cost, self.price_source);
        page.opening.push(format!("It costs {cost} an hour (price source: {source})."));
        let NodeSummary { action, why, tone, .. } = &self.summary;
        page.add_toned(
            "What happens next",
            &["Action", "Why"],
            [(*tone, vec![action.to_string(), why.message.clone()])],
        );
        let obstacles = self.obstacles.iter().map(|it| vec![it.reason.clone(), it.message.clone()]);
        page.add("Every obstacle to removing it", &["Reason", "Obstacle"], obstacles);
        page.add("Pods", &["Pod", "CPU", "Memory", "In a drain"], self.pod_list.iter().map(PodOnNode::row));
        let rows = Resource::ALL.map(|resource| {
            let amounts = [self.allocatable, self.requested, self.proposed]
                .map(|amounts| resource.roughly(amounts[resource]));
            [&[resource.to_string()][..], &amounts].concat()
        });
        page.add("Room", &["Resource", "Allocatable", "Requested", "Once resized"], rows);
    }
}

/// A delay's own sentence begins "it is not needed", which is untrue of a node that has other obstacles.
fn describe_obstacle(decision: &NodeDecision) -> Reason {
    match decision {
        NodeDecision::Waits(RemovalDelay::Unsettled(group, state)) => {
            Reason::new(decision.label(), format!("group {group} {state}"))
        }
        NodeDecision::Waits(RemovalDelay::ClusterUnhealthy) => {
            Reason::new(decision.label(), "the cluster is unhealthy")
        }
        _ => Reason::new(decision.label(), decision),
    }
}

/// The review and the inspection may name different nearest nodes for the same pod.
fn is_same_obstacle(a: &NodeDecision, b: &NodeDecision) -> bool {
    use {
        KeepReason::{KeptFor, NoPlace, NotConsolidated, Pod, Utilized},
        NodeDecision::{Stays, Waits},
    };
    match (a, b) {
        (Stays(NoPlace { pod: a, .. }), Stays(NoPlace { pod: b, .. })) => a == b,
        (Stays(KeptFor(_)), Stays(KeptFor(_))) | (Stays(NotConsolidated(..)), Stays(Utilized(_))) => true,
        (Waits(RemovalDelay::Pod(a, first)), Stays(Pod(b, second)))
        | (Stays(Pod(b, second)), Waits(RemovalDelay::Pod(a, first))) => a == b && *first == **second,
        _ => a == b,
    }
}

impl PodOnNode {
    fn new(InspectedPod { pod, must_move, is_surge, obstacles }: InspectedPod) -> Self {
        let mut obstacles: Vec<_> =
            obstacles.into_iter().map(|reason| NodeDecision::Stays(reason).label().into()).collect();
        obstacles.dedup();
        Self {
            namespace: pod.key.namespace.clone(),
            name: pod.key.name.clone(),
            requested: PerResource::from_fn(|resource| pod.demand().get(&resource.into())),
            must_move,
            is_surge,
            obstacles,
        }
    }

    fn row(&self) -> Vec<String> {
        let [cpu, memory] = Resource::ALL.map(|resource| resource.roughly(self.requested[resource]));
        let fate = match (self.must_move, self.obstacles.is_empty()) {
            (false, _) => "ends with the node".into(),
            (true, true) if self.is_surge => "can move by a surge".into(),
            (true, true) => "can be evicted".into(),
            (true, false) => format!("blocked: {}", joined(&self.obstacles, ", ")),
        };
        vec![format!("{}/{}", self.namespace, self.name), cpu, memory, fate]
    }
}
