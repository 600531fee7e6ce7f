//! The series about VPAs: each one's, and the totals.

use std::collections::BTreeMap;

use super::Page;
use crate::{
    api::{Condition, UpdateMode, Vpa},
    cluster::{Cluster, Originals},
    model::{Name, PerResource, Pod, Resource},
};

/// For CPU and for memory, the names of what is requested, saved and reclaimable.
type Names = PerResource<[&'static str; 3]>;

const TOTALS: Names = PerResource {
    cpu: ["plimsoll_requested_cpu_cores", "plimsoll_saved_cpu_cores", "plimsoll_reclaimable_cpu_cores"],
    memory: [
        "plimsoll_requested_memory_bytes",
        "plimsoll_saved_memory_bytes",
        "plimsoll_reclaimable_memory_bytes",
    ],
};
const OF_ONE: Names = PerResource {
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
const AMOUNTS_IN_A_UNIT: PerResource<f64> = PerResource { cpu: 1000.0, memory: 1.0 };

pub fn measure(page: &mut Page, cluster: &Cluster, per_vpa: bool) {
    let (mut totals, mut conditions) = (PerResource::<[f64; 3]>::default(), BTreeMap::<_, u32>::new());
    for vpa in cluster.vpas() {
        let pods: Vec<&Pod> = cluster.pods_under(vpa).map(|pod| &**pod).collect();
        let sums = sums(cluster, vpa, &pods);
        for (resource, sums) in sums.values().flat_map(|sums| Resource::ALL.map(|it| (it, sums[it]))) {
            totals[resource].iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
        vpa.status
            .conditions
            .iter()
            .for_each(|it| *conditions.entry((&it.kind, &it.status)).or_default() += 1);
        if per_vpa {
            measure_one(page, vpa, pods.len(), &sums);
        }
    }
    add_sums(page, &TOTALS, &[], &totals);
    for ((kind, status), count) in conditions {
        page.add("plimsoll_vpas", &[("condition", kind), ("status", status)], count.into());
    }
    count_as_upstream_does(page, cluster);
}

fn measure_one(page: &mut Page, vpa: &Vpa, pods: usize, sums: &BTreeMap<&Name, PerResource<[f64; 3]>>) {
    let [namespace, name] = [("vpa_namespace", &*vpa.key.namespace), ("vpa_name", &*vpa.key.name)];
    page.add("plimsoll_vpa_pods", &[namespace, name, ("update_mode", &vpa.mode().to_string())], pods as f64);
    for Condition { kind, status, reason, .. } in &vpa.status.conditions {
        page.add(
            "plimsoll_vpa_condition",
            &[namespace, name, ("condition", kind), ("status", status), ("reason", reason)],
            1.0,
        );
    }
    for (container, sums) in sums {
        add_sums(page, &OF_ONE, &[namespace, name, ("container", container)], sums);
    }
    for it in vpa.status.containers() {
        for (bound, list) in [
            ("lower", &it.lower_bound),
            ("target", &it.target),
            ("upper", &it.upper_bound),
            ("uncapped", &it.uncapped_target),
        ] {
            for (resource, amount) in Resource::ALL.into_iter().filter_map(|it| Some((it, list.amount(it)?)))
            {
                let labels = [namespace, name, ("container", &it.container_name), ("bound", bound)];
                page.add(RECOMMENDATION[resource], &labels, amount as f64 / AMOUNTS_IN_A_UNIT[resource]);
            }
        }
    }
}

fn add_sums(page: &mut Page, names: &Names, labels: &[(&str, &str)], sums: &PerResource<[f64; 3]>) {
    for resource in Resource::ALL {
        for (name, sum) in names[resource].into_iter().zip(sums[resource]) {
            page.add(name, labels, sum / AMOUNTS_IN_A_UNIT[resource]);
        }
    }
}

/// By container, what is requested, saved and reclaimable.
fn sums<'a>(cluster: &Cluster, vpa: &Vpa, pods: &[&'a Pod]) -> BTreeMap<&'a Name, PerResource<[f64; 3]>> {
    let mut sums = BTreeMap::<_, PerResource<[f64; 3]>>::new();
    for alike in pods.chunk_by(|a, b| a.is_sized_like(b)) {
        let written = Originals::of(cluster, alike[0]).restore(&alike[0].spec);
        for (container, written) in alike[0].applied().running().zip(written.running()) {
            for resource in Resource::ALL {
                let [has, wrote] =
                    [container, written].map(|it| it.resources.requests.amount(resource).unwrap_or(0) as f64);
                let target = vpa.status.container(&container.name).and_then(|it| it.target.amount(resource));
                let each = [has, wrote - has, target.map_or(0.0, |target| has - target as f64)];
                let sums = &mut sums.entry(&container.name).or_default()[resource];
                sums.iter_mut().zip(each).for_each(|(sum, each)| *sum += each * alike.len() as f64);
            }
        }
    }
    sums
}

fn count_as_upstream_does(page: &mut Page, cluster: &Cluster) {
    let mut counts = BTreeMap::<_, u32>::new();
    for vpa in cluster.vpas() {
        let holds = |condition| vpa.status.holds(condition);
        let traits = [
            !vpa.status.containers().is_empty(),
            !holds(Condition::NO_PODS_MATCHED),
            holds(Condition::CONFIG_UNSUPPORTED),
        ];
        *counts.entry((vpa.mode() as u8, traits)).or_default() += 1;
    }
    for (mode, bits) in UpdateMode::ALL.into_iter().flat_map(|mode| (0..8).map(move |bits| (mode, bits))) {
        let traits = [1, 2, 4].map(|bit| bits & bit != 0);
        let names = ["has_recommendation", "matches_pods", "unsupported_config"];
        let written = mode.to_string();
        let mut labels = vec![("update_mode", &*written), ("api", "v1")];
        labels.extend(names.into_iter().zip(traits.map(|holds| if holds { "true" } else { "false" })));
        let count = counts.get(&(mode as u8, traits)).copied().unwrap_or(0);
        page.add("vpa_recommender_vpa_objects_count", &labels, count.into());
    }
}
