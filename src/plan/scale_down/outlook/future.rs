//! The cluster once every pod has the size that it is going to get.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

use super::obstacles::{HeldRequests, IdleReplicas};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::{Cluster, Kind, Record},
    gate::{Blocked, Gate},
    model::{Field, Hpa, Key, Owner, Pod, PodSpec, PodUsage, Resource},
    plan::{
        PlanContext,
        resize::{
            Severity, SkipReason,
            choice::{self, Direction},
        },
    },
    sizing::CapSource,
};

pub struct Future {
    pub cluster: Cluster,
    pub resized: BTreeSet<Key>,
    /// One pod for each replica that an HPA will add because of the smaller requests.
    pub added_replicas: Vec<Arc<Pod>>,
    pub idle_replicas: Vec<IdleReplicas>,
    pub held_requests: BTreeMap<Owner, HeldRequests>,
}

impl Future {
    pub fn of(context: &PlanContext, usage: &[PodUsage], sizes_all: bool) -> Self {
        let (mut cluster, mut resized) = (context.cluster.clone(), BTreeSet::new());
        let mut gate = context.gate();
        for vpa in context.cluster.vpas() {
            for pod in context.cluster.pods_under(vpa) {
                let Some(spec) = final_spec(context, &mut gate, vpa, pod, sizes_all) else { continue };
                cluster.apply(
                    Kind::Pod,
                    Record::Pod(Pod { spec, resize: None, resizing_demand: None, ..Pod::clone(pod) }),
                );
                resized.insert(pod.key.clone());
            }
        }
        let mut scaled = BTreeMap::<_, (&Arc<Hpa>, Vec<_>)>::new();
        for pod in cluster.pods().filter(|pod| pod.is_live()) {
            cluster
                .hpas_on_requests(pod)
                .for_each(|hpa| scaled.entry(&hpa.key).or_insert((hpa, Vec::new())).1.push(pod));
        }
        let usage: BTreeMap<_, _> = usage.iter().map(|sample| (&sample.pod, sample)).collect();
        let (mut added_replicas, mut idle_replicas) = (Vec::new(), Vec::new());
        for (hpa, pods) in scaled.into_values() {
            let Some(needed) = replicas_needed(context.cluster, hpa, &pods, &usage) else { continue };
            let is_resized = pods.iter().any(|pod| resized.contains(&pod.key));
            let more = needed.min(hpa.max_replicas as usize).saturating_sub(pods.len());
            added_replicas
                .extend(iter::repeat_n(pods[0].clone(), if is_resized { more.min(MAX_ADDED) } else { 0 }));
            if needed < pods.len() && pods.len() == hpa.min_replicas() as usize && !hpa.has_other_metrics {
                idle_replicas.push(IdleReplicas { hpa: hpa.clone(), needed, demand: pods[0].demand() });
            }
        }
        Self {
            cluster,
            resized,
            added_replicas,
            idle_replicas,
            held_requests: held_requests(context, sizes_all),
        }
    }
}

fn held_requests(context: &PlanContext, sizes_all: bool) -> BTreeMap<Owner, HeldRequests> {
    let mut held = BTreeMap::new();
    for vpa in context.cluster.vpas().filter(|vpa| sizes_all || !is_idle(vpa)) {
        let acting = vpa.turned_on();
        for pod in context.cluster.pods_under(vpa).filter(|pod| pod.spec.is_guaranteed_by_containers()) {
            let caps = context.once_started.size_under(&acting, pod).into_iter().flat_map(|sized| sized.caps);
            for cap in caps
                .filter(|cap| cap.field == Field::Request && matches!(cap.source, CapSource::Guaranteed(_)))
            {
                let [given, wanted] = [cap.given, cap.wanted].map(|it| cap.resource.amount(it));
                let new = || HeldRequests { why: cap.source.clone(), excess: Default::default() };
                let HeldRequests { excess, .. } = held.entry(vpa.target.clone()).or_insert_with(new);
                let request = cap.request_below_it(pod.applied()).unwrap_or(given);
                excess.add_amount(&cap.resource.into(), request.saturating_sub(wanted).max(0));
            }
        }
    }
    held
}

/// Whether the VPA leaves running pods as they are.
fn is_idle(vpa: &Vpa) -> bool {
    matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial)
}

/// `None` if the pod keeps its size.
fn final_spec(
    context: &PlanContext,
    gate: &mut Gate,
    vpa: &Vpa,
    pod: &Pod,
    sizes_all: bool,
) -> Option<Arc<PodSpec>> {
    let will_change = match is_idle(vpa) {
        true => sizes_all,
        false => match choice::choose(context, vpa, pod, Direction::Any) {
            Ok(action) => {
                let will_pass =
                    |reason| matches!(reason, SkipReason::Gate(blocked) if passes_in_time(&blocked));
                context.check_controls(vpa, pod, &action).err().is_none_or(will_pass)
                    && context.has_min_replicas(vpa, action.request(vpa, pod))
                    && !gate.is_kept_by_a_pdb(action.request(vpa, pod))
            }
            Err(
                SkipReason::Young { .. }
                | SkipReason::Unmeasured(_)
                | SkipReason::SignalsUnavailable
                | SkipReason::Boosted,
            ) => true,
            Err(reason) => reason.severity() == Severity::Waiting,
        },
    };
    will_change.then(|| context.once_started.size_under(&vpa.turned_on(), pod).ok())?.map(|sized| sized.spec)
}

/// Whether this ends by itself, or once plimsoll is installed in place of the upstream VPA.
pub fn passes_in_time(blocked: &Blocked) -> bool {
    blocked.severity() == Severity::Waiting
        || blocked.is_cluster_wide()
        || matches!(blocked, Blocked::Upstream(_) | Blocked::WebhookSkips(_) | Blocked::Job)
}

/// How many replicas the HPA would want at the present usage and the pods' final size, without its bounds. If there are
/// no samples, the HPA is taken to be on its target now. `None` if it is not known to scale on these pods' requests.
fn replicas_needed(
    present: &Cluster,
    hpa: &Hpa,
    pods: &[&Arc<Pod>],
    usage: &BTreeMap<&Key, &PodUsage>,
) -> Option<usize> {
    let scaled_on = Resource::ALL
        .into_iter()
        .flat_map(|resource| hpa.metrics_on(resource).map(move |metric| (resource, metric)));
    let needs = scaled_on.map(|(resource, metric)| {
        let request = |pod: &Pod| -> f64 {
            let covered = pod.spec.running().filter(|container| metric.covers(&container.name));
            covered
                .filter_map(|container| container.amount(Field::Request, resource))
                .map(|amount| amount as f64)
                .sum()
        };
        let target = hpa.scaling(metric).target();
        let used = |pod: &&Arc<Pod>| -> Option<f64> {
            let containers =
                usage.get(&pod.key)?.containers.iter().filter(|container| metric.covers(&container.name));
            containers.map(|container| container.usage[resource].map(|amount| amount as f64)).sum()
        };
        let on_target = || {
            let now = pods.iter().map(|pod| Some(request(present.pod(&pod.key)?) * target));
            now.sum::<Option<f64>>().filter(|_| pods.len() > hpa.min_replicas() as usize)
        };
        let total = pods.iter().map(used).sum::<Option<f64>>().or_else(on_target)?;
        Some(request(pods[0]) * target)
            .filter(|each| *each > 0.0)
            .map(|each| (total / each - 1e-6).ceil().max(1.0) as usize)
    });
    needs.collect::<Option<Vec<_>>>()?.into_iter().max()
}

const MAX_ADDED: usize = 1000;
