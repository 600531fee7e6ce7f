//! The metrics about VPAs: the series of each VPA, and the totals over all VPAs.

use std::{collections::BTreeMap, sync::Arc};

use super::{Page, heading, write_labels, write_value};
use crate::{
    api::{Condition, UpdateMode, Vpa},
    cluster::{Cluster, Originals},
    model::{Name, PerResource, Resource},
};

/// For each resource, the names of the requested, saved and reclaimable metrics, in that order.
type Names = PerResource<[&'static str; 3]>;

const TOTALS: Names = PerResource {
    cpu: ["plimsoll_requested_cpu_cores", "plimsoll_saved_cpu_cores", "plimsoll_reclaimable_cpu_cores"],
    memory: [
        "plimsoll_requested_memory_bytes",
        "plimsoll_saved_memory_bytes",
        "plimsoll_reclaimable_memory_bytes",
    ],
};
const PER_VPA: Names = PerResource {
    cpu: [
        "plimsoll_vpa_requested_cpu_cores",
        "plimsoll_vpa_saved_cpu_cores",
        "plimsoll_vpa_reclaimable_cpu_cores",
    ],
    memory: [
        "plimsoll_vpa_requested_memory_bytes",
        "plimsoll_vpa_saved_memory_bytes",
        "plimsoll_vpa_reclaimable_memory_bytes",
    ],
};
const RECOMMENDATION: PerResource<&str> = PerResource {
    cpu: "plimsoll_vpa_recommendation_cpu_cores",
    memory: "plimsoll_vpa_recommendation_memory_bytes",
};
const VPAS_PER_CHUNK: usize = 100;
/// Amounts are in millicores and bytes, but the metrics are in cores and bytes.
const AMOUNTS_PER_UNIT: PerResource<f64> = PerResource { cpu: 1000.0, memory: 1.0 };

/// One VPA's pod count, and the sums over those pods for each container.
pub struct VpaTotals {
    vpa: Arc<Vpa>,
    pods: usize,
    sums: Box<[(Name, Sums)]>,
}

/// For each resource, the requested, saved and reclaimable amounts, in the same order as `Names`.
type Sums = PerResource<[f64; 3]>;

/// A metric that has series for each VPA.
#[derive(Clone, Copy)]
enum Family {
    Pods,
    Conditions,
    Recommendation(Resource),
    /// The number is an index into the arrays of `Names` and `Sums`.
    Sum(Resource, usize),
}

/// Adds the totals over all VPAs to the page, and returns the totals of each VPA.
pub fn measure(page: &mut Page, cluster: &Cluster) -> Vec<VpaTotals> {
    let vpa_totals: Vec<_> = cluster.vpas().map(|vpa| VpaTotals::new(cluster, vpa)).collect();
    for resource in Resource::ALL {
        for (index, name) in TOTALS[resource].into_iter().enumerate() {
            let sums =
                vpa_totals.iter().flat_map(|totals| &totals.sums).map(|(_, sums)| sums[resource][index]);
            page.add(name, &[], sums.fold(0.0, |total, sum| total + sum) / AMOUNTS_PER_UNIT[resource]);
        }
    }
    let mut conditions = BTreeMap::<_, u32>::new();
    for condition in cluster.vpas().flat_map(|vpa| &vpa.status.conditions) {
        *conditions.entry((&condition.kind, &condition.status)).or_default() += 1;
    }
    for ((kind, status), count) in conditions {
        page.add("plimsoll_vpas", &[("condition", kind), ("status", status)], count.into());
    }
    count_as_upstream_does(page, cluster);
    vpa_totals
}

/// Renders the series of each VPA. They take 60 MB for 15,000 VPAs, so each chunk is rendered only when it is sent.
pub fn per_vpa_chunks(vpa_totals: Vec<VpaTotals>) -> impl Iterator<Item = String> {
    let families_of = |resource| {
        [
            Family::Recommendation(resource),
            Family::Sum(resource, 0),
            Family::Sum(resource, 1),
            Family::Sum(resource, 2),
        ]
    };
    let families =
        [Family::Pods, Family::Conditions].into_iter().chain(Resource::ALL.into_iter().flat_map(families_of));
    let (count, mut last_length) = (vpa_totals.len(), 0);
    let chunks =
        families.flat_map(move |family| (0..count).step_by(VPAS_PER_CHUNK).map(move |from| (family, from)));
    chunks.map(move |(family, from)| {
        let mut lines = if from == 0 { heading(family.name()) } else { String::new() };
        lines.reserve(last_length);
        vpa_totals[from..].iter().take(VPAS_PER_CHUNK).for_each(|totals| totals.write(family, &mut lines));
        last_length = lines.len();
        lines
    })
}

impl Family {
    fn name(self) -> &'static str {
        match self {
            Self::Pods => "plimsoll_vpa_pods",
            Self::Conditions => "plimsoll_vpa_condition",
            Self::Recommendation(resource) => RECOMMENDATION[resource],
            Self::Sum(resource, index) => PER_VPA[resource][index],
        }
    }
}

impl VpaTotals {
    fn new(cluster: &Cluster, vpa: &Arc<Vpa>) -> Self {
        let (pods, mut sums) = (Vec::from_iter(cluster.pods_under(vpa)), BTreeMap::<_, Sums>::new());
        for same_size in pods.chunk_by(|a, b| a.is_sized_like(b)) {
            let (pod, originals) = (same_size[0], Originals::of(cluster, same_size[0]));
            for (container, in_spec) in pod.applied().running().zip(pod.spec.running()) {
                for resource in Resource::ALL {
                    let request = container.resources.requests.amount(resource).unwrap_or(0) as f64;
                    let written_request = originals.request(in_spec, resource) as f64;
                    let target = vpa
                        .status
                        .container(&container.name)
                        .and_then(|recommended| recommended.target.amount(resource));
                    let per_pod = [
                        request,
                        written_request - request,
                        target.map_or(0.0, |target| request - target as f64),
                    ];
                    let sums = &mut sums.entry(container.name.clone()).or_default()[resource];
                    sums.iter_mut()
                        .zip(per_pod)
                        .for_each(|(sum, per_pod)| *sum += per_pod * same_size.len() as f64);
                }
            }
        }
        Self { vpa: vpa.clone(), pods: pods.len(), sums: sums.into_iter().collect() }
    }

    fn write(&self, family: Family, lines: &mut String) {
        let Self { vpa, pods, sums } = self;
        // The name and the labels that all of these lines share are written once, and then copied.
        let mut shared = None;
        let mut line = |labels: &[(&str, &str)], value| {
            match shared.clone() {
                Some(range) => lines.extend_from_within(range),
                None => {
                    let start = lines.len();
                    lines.push_str(family.name());
                    write_labels(
                        lines,
                        '{',
                        &[("vpa_namespace", &vpa.key.namespace), ("vpa_name", &vpa.key.name)],
                    );
                    shared = Some(start..lines.len());
                }
            }
            write_labels(lines, ',', labels);
            lines.push('}');
            write_value(lines, value);
        };
        match family {
            Family::Pods => line(&[("update_mode", &vpa.mode().to_string())], *pods as f64),
            Family::Conditions => {
                for Condition { kind, status, reason, .. } in &vpa.status.conditions {
                    line(&[("condition", kind), ("status", status), ("reason", reason)], 1.0);
                }
            }
            Family::Sum(resource, index) => {
                for (container, sums) in sums {
                    line(&[("container", container)], sums[resource][index] / AMOUNTS_PER_UNIT[resource]);
                }
            }
            Family::Recommendation(resource) => {
                for recommended in vpa.status.containers() {
                    let lists = [
                        &recommended.lower_bound,
                        &recommended.target,
                        &recommended.upper_bound,
                        &recommended.uncapped_target,
                    ];
                    for (bound, list) in ["lower", "target", "upper", "uncapped"].into_iter().zip(lists) {
                        let Some(amount) = list.amount(resource) else { continue };
                        let labels = [("container", &*recommended.container_name), ("bound", bound)];
                        line(&labels, amount as f64 / AMOUNTS_PER_UNIT[resource]);
                    }
                }
            }
        }
    }
}

fn count_as_upstream_does(page: &mut Page, cluster: &Cluster) {
    let mut counts = BTreeMap::<_, u32>::new();
    for vpa in cluster.vpas() {
        let holds = |condition| vpa.status.holds(condition);
        let flags = [
            !vpa.status.containers().is_empty(),
            !holds(Condition::NO_PODS_MATCHED),
            holds(Condition::CONFIG_UNSUPPORTED),
        ];
        *counts.entry((vpa.mode() as u8, flags)).or_default() += 1;
    }
    for (mode, bits) in UpdateMode::ALL.into_iter().flat_map(|mode| (0..8).map(move |bits| (mode, bits))) {
        let flags = [1, 2, 4].map(|bit| bits & bit != 0);
        let names = ["has_recommendation", "matches_pods", "unsupported_config"];
        let mode_name = mode.to_string();
        let mut labels = vec![("update_mode", &*mode_name), ("api", "v1")];
        labels.extend(names.into_iter().zip(flags.map(|holds| if holds { "true" } else { "false" })));
        let count = counts.get(&(mode as u8, flags)).copied().unwrap_or(0);
        page.add("vpa_recommender_vpa_objects_count", &labels, count.into());
    }
}
