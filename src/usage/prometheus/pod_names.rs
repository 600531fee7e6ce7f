//! Decides which pod names in Prometheus belonged to a workload, including the pods of earlier rollouts.
//!
//! For a pod that still exists, the cache's ownership rule decides. For a deleted pod, kube-state-metrics' owner
//! series decide. Without those, the pod's name must match the names that the workload's controller generates.

use std::collections::{BTreeMap, BTreeSet};

use regex::{Regex, escape};

use super::quoted;
use crate::{
    cluster::Cluster,
    model::{Labels, Name, Owner, OwnerKind, joined, truncated},
};

#[derive(Clone)]
pub struct WorkloadPodNames {
    pub namespace: Name,
    /// The kind and name of the target and, if the target is a custom resource, of the built-in workloads that it
    /// owns.
    owners: BTreeSet<(String, Name)>,
    /// A regular expression for the pod names that the owners' controllers generate.
    pattern: String,
    /// Whether a pod belonged to the workload, for the pods whose owner is known.
    membership: BTreeMap<Name, bool>,
}

impl WorkloadPodNames {
    pub fn of(cluster: &Cluster, target: &Owner) -> Self {
        let pods = cluster.pods_of(target);
        let owned = cluster.workloads_of(target).map(|workload| &workload.id);
        let owned = owned.chain(pods.iter().filter_map(|pod| cluster.replicating_controller(pod)));
        let owners: BTreeSet<_> = owned.filter(|_| !target.kind.is_built_in()).chain([target]).collect();
        let stem = stem(&target.key.name);
        let similarly_named =
            cluster.pods_named(&target.key.namespace, stem).map(|pod| (pod.key.name.clone(), false));
        Self {
            namespace: target.key.namespace.clone(),
            pattern: joined(owners.iter().filter_map(|owner| name_pattern(owner)), "|"),
            owners: owners.iter().map(|owner| (owner.kind.name().into(), owner.key.name.clone())).collect(),
            membership: similarly_named.chain(pods.iter().map(|pod| (pod.key.name.clone(), true))).collect(),
        }
    }

    /// Groups pods into workloads by their names alone, for when there is no cluster to ask.
    pub(super) fn by_name(namespace: &str, pods: &BTreeSet<Name>) -> BTreeMap<String, Self> {
        let suffixes = [
            format!("-{HASH}{{6,10}}-{HASH}{{5}}"),
            format!("-[0-9]{{8,10}}-{HASH}{{5}}"),
            "-[0-9]{1,4}".into(),
            format!("-{HASH}{{5}}"),
            String::new(),
        ];
        let forms: Vec<_> = suffixes
            .iter()
            .filter_map(|suffix| Some((suffix, Regex::new(&format!("^(.+){suffix}$")).ok()?)))
            .collect();
        let mut members = BTreeMap::<_, (BTreeSet<_>, Vec<_>)>::new();
        for pod in pods {
            let form =
                forms.iter().find_map(|(suffix, form)| Some((form.captures(pod)?.get(1)?.as_str(), suffix)));
            let Some((stem, suffix)) = form else { continue };
            let (patterns, pods) = members.entry(stem).or_default();
            patterns.insert(format!("{}{suffix}", escape(stem)));
            pods.push(pod);
        }
        let workloads = members.into_iter().map(|(stem, (patterns, own))| {
            let similarly_named = pods.range(Name::from(stem)..).take_while(|pod| pod.starts_with(stem));
            let membership =
                similarly_named.map(|pod| (pod.clone(), own.binary_search(&pod).is_ok())).collect();
            let (namespace, pattern) = (namespace.into(), joined(patterns, "|"));
            (stem.into(), Self { namespace, owners: BTreeSet::new(), pattern, membership })
        });
        workloads.collect()
    }

    /// PromQL selectors for the kube-state-metrics series that record the owners of the workload's possible pods.
    pub fn ownership_series(&self) -> impl Iterator<Item = String> {
        let stems: BTreeSet<_> =
            self.owners.iter().map(|(_, name)| format!("{}.*", escape(stem(name)))).collect();
        let (namespace, names) = (quoted(&self.namespace), quoted(&joined(stems, "|")));
        OWNERSHIP
            .into_iter()
            .map(move |(series, label, _)| format!("{series}{{namespace={namespace},{label}=~{names}}}"))
    }

    /// Records which pods belonged to the workload, given the series that `ownership_series` selects.
    pub fn learn_owners(&mut self, ownership: &[Labels]) {
        let mut controllers = BTreeMap::new();
        for labels in ownership.iter().filter(|labels| labels.get("owner_is_controller") != Some("false")) {
            let Some((_, label, kind)) =
                OWNERSHIP.iter().find(|(series, ..)| labels.get("__name__") == Some(series))
            else {
                continue;
            };
            if let [Some(name), Some(owner_kind), Some(owner)] =
                [label, "owner_kind", "owner_name"].map(|key| labels.get(key))
            {
                controllers.insert((*kind, name), (owner_kind, owner));
            }
        }
        for (&(_, pod), parent) in controllers.iter().filter(|((kind, _), _)| *kind == "Pod") {
            let grandparent = controllers.get(parent);
            let is_ours =
                |(kind, name): &(&str, &str)| self.owners.contains(&((*kind).into(), (*name).into()));
            let belongs = is_ours(parent) || grandparent.is_some_and(is_ours);
            // Without the owner of its ReplicaSet or Job, a pod may still be the workload's, so its name decides.
            let is_chain_incomplete = grandparent.is_none() && matches!(parent.0, "ReplicaSet" | "Job");
            if belongs || !is_chain_incomplete {
                self.membership.entry(pod.into()).or_insert(belongs);
            }
        }
    }

    /// A regular expression that matches every pod that may belong to the workload.
    pub fn candidate_pattern(&self) -> String {
        let usual = Regex::new(&format!("^(?:{})$", self.pattern)).ok();
        let known = self.membership.iter().filter(|(_, belongs)| **belongs).map(|(pod, _)| pod);
        let unusual = known.filter(|pod| !usual.as_ref().is_some_and(|usual| usual.is_match(pod)));
        let alternatives =
            unusual.take(MAX_LISTED_NAMES).map(|pod| escape(pod)).chain([self.pattern.clone()]);
        joined(alternatives.filter(|alternative| !alternative.is_empty()), "|")
    }

    /// Whether a pod is known not to belong to the workload, even if its name matches.
    pub fn excludes(&self, candidate: &str) -> bool {
        self.membership.get(candidate) == Some(&false)
    }
}

/// The prefix of a workload's name that always survives in its pods' names, which are truncated.
fn stem(name: &str) -> &str {
    truncated(name, 47)
}

/// A regular expression for the names of an owner's pods. Kubernetes truncates a generated name to 58 characters
/// and appends five random ones. Returns `None` if that would truncate the owner's name, which tells workloads
/// apart, or if the owner is a custom resource.
fn name_pattern(Owner { kind, key }: &Owner) -> Option<String> {
    let (name, room) = (escape(&key.name), 57_usize.checked_sub(key.name.len()));
    let (hash, random) = (HASH, "[a-z0-9]{5}");
    Some(match kind {
        OwnerKind::Custom { .. } => return None,
        OwnerKind::StatefulSet => format!("{name}-[0-9]+"),
        OwnerKind::Deployment if room? > 10 => format!("{name}-{hash}{{5,10}}-{random}"),
        OwnerKind::Deployment => format!("{name}-({hash}{{5,10}}-|{hash}{{{}}}){random}", room?),
        OwnerKind::CronJob => format!("{name}-[0-9]{{{},10}}(-[0-9]+)?-?{random}", room?.min(8)),
        OwnerKind::Job => room.map(|_| format!("{name}-([0-9]{{1,5}}-)?{random}"))?,
        _ => room.map(|_| format!("{name}-{random}"))?,
    })
}

/// Each entry is a series, the label that names the owned object, and that object's kind.
const OWNERSHIP: [(&str, &str, &str); 3] = [
    ("kube_pod_owner", "pod", "Pod"),
    ("kube_replicaset_owner", "replicaset", "ReplicaSet"),
    ("kube_job_owner", "job_name", "Job"),
];
/// A character of a generated hash. Hashes have no vowels, so a pod of the Job `web-migrate` does not match the
/// Deployment `web`.
const HASH: &str = "[b-df-hj-np-tv-z0-9]";
const MAX_LISTED_NAMES: usize = 2000;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cluster::fixture::{World, pod},
        model::Key,
    };

    fn includes(pod_names: &WorkloadPodNames, pod: &str) -> bool {
        Regex::new(&format!("^(?:{})$", pod_names.candidate_pattern())).unwrap().is_match(pod)
            && !pod_names.excludes(pod)
    }

    fn owner(kind: OwnerKind, name: &str) -> Owner {
        Owner { kind, key: Key::new("shop", name) }
    }

    #[test]
    fn without_owner_series_a_pod_is_matched_by_its_generated_name() {
        let long = "w".repeat(52);
        for (kind, name, ours, theirs) in [
            (OwnerKind::Deployment, "web", "web-5d8f7c9b64-x7k2p", "web-api-5d8f7c9b64-x7k2p"),
            (OwnerKind::Deployment, "web", "web-5d8f7c9b6-x7k2p", "web-migrate-x7k2p"),
            (OwnerKind::Deployment, "a.b", "a.b-5d8f7c9b6-x7k2p", "axb-5d8f7c9b6-x7k2p"),
            (OwnerKind::Deployment, &long, &format!("{long}-5d8f7x7k2p"), &format!("{long}-api-5x7k2p")),
            (OwnerKind::StatefulSet, "db", "db-12", "db-replica-0"),
            (OwnerKind::DaemonSet, "agent", "agent-x7k2p", "agent-gpu-x7k2p"),
            (OwnerKind::Job, "load", "load-3-x7k2p", "load-29456789-x7k2p"),
            (OwnerKind::CronJob, "load", "load-29456789-x7k2p", "load-x7k2p"),
        ] {
            let pod_names = WorkloadPodNames::of(&World::default().cluster, &owner(kind, name));
            assert!(includes(&pod_names, ours) && !includes(&pod_names, theirs), "{ours} and {theirs}");
        }
    }

    #[test]
    fn the_cache_and_the_owner_series_take_precedence_over_the_name() {
        let mut world = World::default();
        world.deployment("web", 1, "1", "1Gi").add(pod("web-55555-alive"));
        let mut pod_names = WorkloadPodNames::of(&world.cluster, &owner(OwnerKind::Deployment, "web"));
        let owned = |series, label, name, kind, owner| {
            Labels::from_iter([
                ("__name__", series),
                (label, name),
                ("owner_kind", kind),
                ("owner_name", owner),
            ])
        };
        pod_names.learn_owners(&[
            owned("kube_pod_owner", "pod", "web-odd", "ReplicaSet", "web-old"),
            owned("kube_replicaset_owner", "replicaset", "web-old", "Deployment", "web"),
            owned("kube_pod_owner", "pod", "web-55555-agent", "DaemonSet", "web-55555"),
            owned("kube_pod_owner", "pod", "web-66666-x7k2p", "ReplicaSet", "web-66666"),
        ]);
        let pods = ["web-0", "web-odd", "web-66666-x7k2p", "web-55555-alive", "web-55555-agent"];
        assert_eq!(pods.map(|pod| includes(&pod_names, pod)), [true, true, true, false, false]);
    }
}
