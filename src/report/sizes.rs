//! Compares the current sizes of a workload's pods with the sizes that they would be given.

use std::{borrow::Cow, sync::Arc};

use serde::Serialize;

use crate::{
    api::{UpdateMode, Vpa},
    cluster::Cluster,
    model::{Container, Name, PerResource, Pod, PodSpec, Quantity, Resource},
    sizing::{Cap, Sizer, Untouched},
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
        let mut acting = Cow::Borrowed(vpa);
        if vpa.mode() == UpdateMode::Off {
            acting.to_mut().update_policy.get_or_insert_default().update_mode = Some(UpdateMode::Initial);
        }
        let mut pods: Vec<&Pod> = cluster.pods_under(vpa).map(|pod| &**pod).collect();
        pods.sort_by_key(|pod| Arc::as_ptr(&pod.spec));
        let mut size_classes: Vec<_> =
            pods.chunk_by(|a, b| a.is_sized_like(b)).map(|class| (class[0], class.len())).collect();
        let is_governed = |pod: &&Pod| cluster.vpa_for(pod).is_some_and(|winner| winner.key == vpa.key);
        if size_classes.is_empty() {
            size_classes.extend(cluster.example_pod(&vpa.target).filter(is_governed).map(|pod| (pod, 0)));
        }
        // The largest class comes last, so that the loop below leaves its rows and caps in the result.
        size_classes.sort_by_key(|(pod, count)| (*count, &pod.key));

        let (rows, caps) = (Vec::new(), Ok(Vec::new()));
        let mut sizes = Self {
            rows,
            caps,
            pods: pods.len(),
            totals: RequestTotals::default(),
            shortfall: PerResource::default(),
        };
        for (pod, count) in size_classes {
            let sized = sizer.size_under(&acting, pod);
            let written =
                sized.as_ref().map_or_else(|_| sizer.written(pod).into(), |sized| sized.written.clone());
            let proposed = match &sized {
                Ok(sized) => &sized.spec,
                Err(Untouched::Restored(_)) => &written,
                Err(_) => pod.applied(),
            };
            sizes.rows = compare(&written, pod.applied(), proposed);
            sizes.caps = sized.map(|sized| sized.caps);
            sizes.add_to_totals(count);
        }
        sizes
    }

    /// Adds `pods` pods of the size in `rows` to the totals and the shortfall.
    fn add_to_totals(&mut self, pods: usize) {
        for Size { resource, current, proposed, .. } in self.rows.iter().filter(|_| pods > 0) {
            let [current, proposed] = [current, proposed].map(|values| {
                resource.amount(values.request.unwrap_or_default()).max(0).saturating_mul(pods as i64)
            });
            let (reclaimed, needed) = ((current - proposed).max(0), (proposed - current).max(0));
            self.totals.of_mut(*resource).add(Total { current, proposed, reclaimed, needed });
            let share = needed as f64 / proposed.max(1) as f64;
            self.shortfall[*resource] = self.shortfall[*resource].max(share);
        }
    }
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

    fn show(&self, value: Option<Quantity>) -> String {
        value.map_or("none".into(), |value| self.resource.roughly(self.resource.amount(value)))
    }
}

impl RequestTotals {
    pub fn of(&self, resource: Resource) -> Total {
        PerResource { cpu: self.cpu_millicores, memory: self.memory_bytes }[resource]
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
    fn add(&mut self, more: Self) {
        self.current = self.current.saturating_add(more.current);
        self.proposed = self.proposed.saturating_add(more.proposed);
        self.reclaimed = self.reclaimed.saturating_add(more.reclaimed);
        self.needed = self.needed.saturating_add(more.needed);
    }
}
