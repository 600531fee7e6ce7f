//! Compares the current sizes of a workload's pods with the sizes that they would be given.

use std::sync::Arc;

use serde::Serialize;

use super::usage::Used;
use crate::{
    api::Vpa,
    capacity::packing,
    cluster::Cluster,
    model::{Amounts, Container, Heap, Name, PerResource, Pod, PodSpec, Quantity, Resource},
    sizing::{self, Cap, CapSource, Change, SizedPod, Sizer, Untouched},
};

pub struct Sizes {
    /// The containers' sizes for the most common size among the workload's pods.
    pub rows: Vec<Size>,
    /// The caps that limit the proposed size in `rows`, or why such a pod is left untouched.
    pub caps: Result<Vec<Cap>, Untouched>,
    pub pods: usize,
    pub totals: RequestTotals,
    /// The largest fraction of its proposed request that any container lacks.
    pub shortfall: PerResource<f64>,
}

#[derive(Clone, Serialize)]
pub struct Size {
    pub container: Name,
    pub resource: Resource,
    pub usage: Used,
    pub written: Values,
    pub current: Values,
    pub proposed: Values,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Values {
    pub request: Option<Quantity>,
    pub limit: Option<Quantity>,
}

/// Requests, summed over live pods.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestTotals {
    cpu_millicores: Total,
    memory_bytes: Total,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Total {
    pub current: i64,
    pub proposed: i64,
    /// The sum of the decreases, over the containers that shrink.
    pub reclaimed: i64,
    /// The sum of the increases, over the containers that grow.
    pub needed: i64,
}

impl Sizes {
    /// For a VPA in mode `Off`, proposes the sizes that it would give in mode `Initial`. `sizer` must not apply
    /// start-up boosts.
    pub fn new(cluster: &Cluster, sizer: &Sizer, vpa: &Vpa) -> Self {
        Self::of_pods(cluster, sizer, vpa, cluster.pods_under(vpa).map(|pod| &**pod).collect())
    }

    pub fn of_pods<'a>(cluster: &'a Cluster, sizer: &Sizer, vpa: &Vpa, mut pods: Vec<&'a Pod>) -> Self {
        let acting = vpa.turned_on();
        pods.sort_by_key(|pod| Arc::as_ptr(&pod.spec));
        let mut size_classes: Vec<_> =
            pods.chunk_by(|a, b| a.is_sized_like(b)).map(|class| (class[0], class.len())).collect();
        let is_governed = |pod: &&Pod| cluster.vpa_for(pod).is_some_and(|winner| winner.key == vpa.key);
        let planned = cluster.planned_replicas(&vpa.target).unwrap_or(0) as usize;
        if size_classes.is_empty() {
            size_classes
                .extend(cluster.example_pod(&vpa.target).filter(is_governed).map(|pod| (pod, planned)));
        }
        // The largest class comes last, so that the loop below leaves its rows and caps in the result.
        size_classes.sort_by_key(|(pod, count)| (*count, &pod.key));

        let (rows, caps) = (Vec::new(), Ok(Vec::new()));
        let mut sizes = Self {
            rows,
            caps,
            pods: size_classes.iter().map(|(_, count)| count).sum(),
            totals: RequestTotals::default(),
            shortfall: PerResource::default(),
        };
        for (pod, count) in size_classes {
            let sized = sizer.size_under(&acting, pod);
            let written =
                sized.as_ref().map_or_else(|_| sizer.written(pod).into(), |sized| sized.written.clone());
            // A template lacks the defaults that a LimitRange gives its pods.
            let current = if pod.key.name.is_empty() { &written } else { pod.applied() };
            let proposed = match &sized {
                Ok(sized) if is_only_for_new_pods(sized, current) => current,
                Ok(sized) => &sized.spec,
                Err(Untouched::Restored(_)) => &written,
                Err(_) => current,
            };
            sizes.rows = compare(&written, current, proposed);
            sizes.add_to_totals(count, [current.demand(), proposed.demand()]);
            sizes.caps = sized.map(|sized| sized.caps);
        }
        sizes
    }

    /// Adds `pods` pods of the size in `rows` to the totals and the shortfall. `reserved` is what such a pod reserves on its
    /// node, now and as proposed. Pod-level requests, an init container or overhead can make that differ from the rows.
    fn add_to_totals(&mut self, pods: usize, reserved: [Amounts; 2]) {
        for resource in Resource::ALL.into_iter().filter(|_| pods > 0) {
            let request = |values: &Values| resource.amount(values.request.unwrap_or_default()).max(0);
            let rows = self.rows.iter().filter(|size| size.resource == resource);
            let mut of_containers = Total::default();
            for total in rows.map(|size| Total::of([&size.current, &size.proposed].map(request), pods)) {
                of_containers.add(total);
                self.shortfall[resource] =
                    self.shortfall[resource].max(total.needed as f64 / total.proposed.max(1) as f64);
            }
            let of_pods =
                Total::of(reserved.each_ref().map(|amounts| amounts.get(&resource.into()).max(0)), pods);
            let is_the_same =
                (of_pods.current, of_pods.proposed) == (of_containers.current, of_containers.proposed);
            self.totals.of_mut(resource).add(if is_the_same { of_containers } else { of_pods });
        }
    }
}

/// Low confidence gives a new pod its written size, but takes no running pod back to that size unless the pod has to grow.
fn is_only_for_new_pods(sized: &SizedPod, running: &PodSpec) -> bool {
    let is_a_return = |change: &Change| {
        sized.caps.iter().any(|cap| {
            (&cap.container, cap.resource) == (&change.container, change.resource)
                && matches!(cap.source, CapSource::LowConfidence(_))
                && cap
                    .request_below_it(running)
                    .is_some_and(|it| it + it / 10 >= cap.resource.amount(cap.wanted))
        })
    };
    sizing::changes(running, &sized.spec).iter().all(is_a_return)
}

/// A warning, if a container's memory is sized and its request is less than the heap that it declares.
pub(super) fn request_below_heap(
    vpa: &Vpa,
    pod: &Pod,
    container: &Name,
    request: Quantity,
) -> Option<String> {
    let Heap::Bytes(heap) = pod.spec.container(container)?.program.heap? else { return None };
    let place = if vpa.is_generated() || vpa.is_stand_in() { "a rule in the settings" } else { "the VPA" };
    (vpa.policy(container).controls(Resource::Memory) && request.units() < heap).then(|| {
        format!(
            "{container} declares a heap of {}, and its memory request follows its usage, which is less. No limit is \
             lowered below the heap. To reserve the whole heap, set minAllowed in {place}",
            Resource::Memory.roughly(heap)
        )
    })
}

fn compare(written: &PodSpec, current: &PodSpec, proposed: &PodSpec) -> Vec<Size> {
    let rows = written.running().zip(current.running()).zip(proposed.running()).flat_map(
        |((written, current), proposed)| {
            Resource::ALL.map(|resource| {
                let values = |Container { resources, .. }: &Container| Values {
                    request: resources.requests.get(resource),
                    limit: resources.limits.get(resource),
                };
                Size {
                    container: current.name.clone(),
                    resource,
                    usage: Used::default(),
                    written: values(written),
                    current: values(current),
                    proposed: values(proposed),
                }
            })
        },
    );
    rows.collect()
}

impl Size {
    pub const HEADER: [&str; 4] = ["Container", "Resource", "Request", "Limit"];

    pub fn cells(&self) -> [String; 4] {
        let Self { container, resource, current, proposed, .. } = self;
        let show = |value| self.show(value);
        let change =
            |from, to| if from == to { show(from) } else { format!("{} -> {}", show(from), show(to)) };
        let [request, limit] =
            [change(current.request, proposed.request), change(current.limit, proposed.limit)];
        [container.to_string(), resource.to_string(), request, limit]
    }

    /// The written request and limit.
    pub fn written_cell(&self) -> String {
        format!("{} / {}", self.show(self.written.request), self.show(self.written.limit))
    }

    pub fn show(&self, value: Option<Quantity>) -> String {
        value.map_or("none".into(), |value| self.resource.roughly(self.resource.amount(value)))
    }
}

impl RequestTotals {
    pub fn of(&self, resource: Resource) -> Total {
        PerResource { cpu: self.cpu_millicores, memory: self.memory_bytes }[resource]
    }

    /// The net fall of the requests, as one number to sort by.
    pub fn saving(&self) -> i64 {
        let [cpu, memory] = Resource::ALL.map(|it| self.of(it).current.saturating_sub(self.of(it).proposed));
        packing::Size([cpu, memory, 0, 0, 0, 0]).weight()
    }

    fn of_mut(&mut self, resource: Resource) -> &mut Total {
        if resource == Resource::Cpu { &mut self.cpu_millicores } else { &mut self.memory_bytes }
    }
}

impl std::iter::Sum for RequestTotals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |mut sum, more| {
            Resource::ALL.into_iter().for_each(|resource| sum.of_mut(resource).add(more.of(resource)));
            sum
        })
    }
}

impl Total {
    fn of(current_and_proposed: [i64; 2], pods: usize) -> Self {
        let [current, proposed] = current_and_proposed.map(|amount| amount.saturating_mul(pods as i64));
        Self {
            current,
            proposed,
            reclaimed: (current - proposed).max(0),
            needed: (proposed - current).max(0),
        }
    }
    fn add(&mut self, more: Self) {
        self.current = self.current.saturating_add(more.current);
        self.proposed = self.proposed.saturating_add(more.proposed);
        self.reclaimed = self.reclaimed.saturating_add(more.reclaimed);
        self.needed = self.needed.saturating_add(more.needed);
    }
}
