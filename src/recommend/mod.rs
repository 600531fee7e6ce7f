//! From usage samples to a VPA's status.
//!
//! [`Histories`] is the only state. Everything in a status is derived from it and from the
//! cluster as it is now.

mod adaptive;
mod backfill;
mod bounds;
mod checkpoint;
mod classic;
mod containers;
mod coverage;
mod estimate;
mod evidence;
mod finding;
mod freshness;
mod guaranteed;
mod histogram;
mod history;
pub mod hpa;
mod inheritance;
mod limit_evidence;
mod misconfiguration;
mod publishing;
mod raises;
pub mod replay;
mod signal_reads;
mod signals;
mod status;
#[cfg(test)]
mod tests;
mod timeline;
mod tuning;
#[cfg(test)]
mod vectors;
mod weights;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use litemap::LiteMap;

pub use backfill::Backfill;
pub use estimate::Estimate;
pub use evidence::{Bar, Evidence};
pub use finding::without_own_conditions;
pub use freshness::Freshness;
pub use history::Unsaved;
pub use misconfiguration::misconfigurations;
pub use signal_reads::{QUICK_INTERVAL, nodes_to_read};
pub use timeline::Timeline;

use self::{history::ContainerHistory, limit_evidence::AllEvidence, publishing::Ages, tuning::tuned};
use crate::{
    api::Vpa,
    cluster::{Cluster, Kind, MemorySize, Originals, RecordedKill},
    config::Settings,
    model::{ContainerUsage, Key, Kill, Name, PerResource, Pod, PodUsage},
};

/// The usage history of every VPA. It is keyed by the VPA's name, so that it survives a change of target.
/// The values are boxed because about half of the room in a `BTreeMap` stays unused.
#[derive(Default)]
pub struct Histories(BTreeMap<Key, Box<VpaHistory>>);

struct VpaHistory {
    /// A pod has few containers, and a `BTreeMap` would allocate room for eleven.
    containers: LiteMap<Name, Box<ContainerHistory>>,
    timelines: Vec<(Name, Timeline)>,
    limit_evidence: AllEvidence,
    /// The pods for which the metrics API serves a stale sample, each with that sample's time.
    stale_samples: BTreeMap<Name, Timestamp>,
    ages: Ages,
    first_seen: Timestamp,
    /// When the VPA was last seen to exist.
    last_seen: Timestamp,
}

impl Histories {
    /// Records usage samples. They need not cover every pod.
    pub fn observe(&mut self, cluster: &Cluster, settings: &Settings, usage: &[PodUsage], now: Timestamp) {
        // One sample from the far future would outweigh all others, and make every later sample look old.
        let usage = usage.iter().filter(|sample| sample.time.duration_since(now) < CLOCK_SKEW);
        let usage: Vec<_> = usage.filter_map(|sample| Some((cluster.pod(&sample.pod)?, sample))).collect();
        for siblings in usage.chunk_by(|(a, _), (b, _)| a.is_owned_like(b)) {
            let (first_pod, _) = siblings[0];
            for vpa in
                cluster.vpas_claiming(first_pod).filter(|vpa| settings.namespaces.covers(&vpa.key.namespace))
            {
                let history = self.entry(&vpa.key, now);
                for (pod, sample) in siblings {
                    if sample.is_stale(now) {
                        history.stale_samples.insert(pod.key.name.clone(), sample.time);
                    } else {
                        history.stale_samples.remove(&pod.key.name);
                        history.observe(cluster, settings, vpa, pod, sample);
                    }
                }
            }
        }
        self.observe_demand(cluster, settings, &usage, now);
    }

    /// Drops the state of a VPA's deleted pods, and of containers that have been gone for longer than their retention.
    pub fn expire(&mut self, cluster: &Cluster, settings: &Settings, vpa: &Vpa, now: Timestamp) {
        let VpaHistory { containers, stale_samples, timelines, .. } = self.entry(&vpa.key, now);
        // With its target missing, nothing is known about which containers exist.
        let example = cluster.example_pod(&vpa.target);
        // Without a pod, the example is the template, whose size no pod may ever have had.
        if let Some(example) = example.filter(|pod| !pod.key.name.is_empty()) {
            timelines.retain_mut(|(name, timeline)| {
                example.applied().container(name).map(|it| timeline.note_size(it, now)).is_some()
            });
        }
        if let Some(example) = example.filter(|_| settings.recommends_for(vpa)) {
            containers.retain(|name, history| {
                let retention = tuned(&settings.recommender, vpa, name).retention_seconds();
                example.spec.running().any(|container| container.name == *name)
                    || history.sampled.is_none_or(|(_, last)| now.duration_since(last).as_secs() < retention)
            });
        }
        let target_pods: BTreeSet<_> =
            cluster.pods_of(&vpa.target).into_iter().map(|pod| &pod.key.name).collect();
        let exists = |pod: &Name| {
            target_pods.contains(pod)
                || cluster.pod(&Key::new(vpa.key.namespace.clone(), pod.clone())).is_some()
        };
        containers.iter_mut().for_each(|(_, history)| history.pods.retain(|pod, _| exists(pod)));
        stale_samples.retain(|pod, _| exists(pod));
    }

    /// Drops the history of VPAs that have been gone for too long. Call [`Self::expire`] for every other VPA first.
    pub fn expire_orphans(&mut self, cluster: &Cluster, settings: &Settings, now: Timestamp) {
        for (_, key, _) in cluster.unreadable().filter(|(kind, ..)| *kind == Kind::Vpa) {
            self.entry(key, now);
        }
        self.0.retain(|vpa, history| {
            history.last_seen == now
                || now.duration_since(history.last_seen) < settings.recommender.keep_orphans_for.0
                || !settings.namespaces.covers(&vpa.namespace)
        });
    }

    /// Records the OOM kills and memory evictions after position `seen` in the cluster's journal of kills, and
    /// returns the VPAs that they affect.
    pub fn observe_kills(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        seen: u64,
        now: Timestamp,
    ) -> BTreeSet<Key> {
        let mut affected = BTreeSet::new();
        for RecordedKill { kill, pod, vpas } in cluster.kills().since(seen) {
            for vpa in vpas.iter().filter_map(|vpa| cluster.vpa(vpa)).chain(cluster.vpas_claiming(pod)) {
                if self.observe_kill(cluster, settings, vpa, pod, kill, now) {
                    affected.insert(vpa.key.clone());
                }
            }
        }
        affected
    }

    /// Records the kills that the statuses of a VPA's pods show. These may have happened before the VPA was
    /// created.
    pub fn recall_kills(&mut self, cluster: &Cluster, settings: &Settings, vpa: &Vpa, now: Timestamp) {
        for pod in cluster.pods_of(&vpa.target) {
            pod.kills.iter().for_each(|kill| _ = self.observe_kill(cluster, settings, vpa, pod, kill, now));
        }
    }

    /// Returns whether the kill was added to the container's history, which happens at most once.
    fn observe_kill(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        pod: &Pod,
        kill: &Kill,
        now: Timestamp,
    ) -> bool {
        let written = Originals::of(cluster, pod).restore(&pod.spec);
        let written = written.running().find(|container| container.name == kill.container);
        let counts =
            settings.namespaces.covers(&vpa.key.namespace) && kill.at.duration_since(now) < CLOCK_SKEW;
        let Some((written, killed_at)) = written.zip(cluster.size_at_kill(pod, kill)).filter(|_| counts)
        else {
            return false;
        };
        let (history, tuned) =
            (self.entry(&vpa.key, now), tuned(&settings.recommender, vpa, &kill.container));
        if kill.usage_at_eviction.is_none()
            && now.duration_since(kill.at).as_secs() < tuned.retention_seconds()
        {
            history.limit_evidence.note_kill(&tuned, &kill.container, kill.at, killed_at);
            let timelines = history.timelines.iter_mut().filter(|(name, _)| *name == kill.container);
            timelines.for_each(|(_, timeline)| timeline.note_kill(kill.at));
        }
        settings.recommends_for(vpa) && {
            let history = history.containers.entry(kill.container.clone()).or_default();
            history.observe_kill(&pod.key.name, kill, killed_at, MemorySize::of(written), &tuned)
        }
    }

    /// Whether a recently started pod has a container that has never been sampled.
    pub fn awaits_first_sample(&self, cluster: &Cluster, vpa: &Vpa, now: Timestamp) -> bool {
        let is_unsampled =
            |name| self.container(&vpa.key, name).is_none_or(|history| history.sampled.is_none());
        cluster.pods_of(&vpa.target).into_iter().any(|pod| {
            let since =
                pod.started.map(|started| vpa.created.map_or(started, |created| created.max(started)));
            pod.is_live()
                && since.is_some_and(|since| now.duration_since(since) < FIRST_SAMPLE_TIMEOUT)
                && pod.spec.running().any(|container| is_unsampled(&container.name))
        })
    }

    /// Whether there are samples of any of a VPA's containers.
    pub fn has_samples(&self, vpa: &Key) -> bool {
        self.0
            .get(vpa)
            .is_some_and(|history| history.containers.values().any(|container| container.samples > 0))
    }

    /// By container.
    pub fn timelines(&self, vpa: &Key) -> Vec<(Name, Timeline)> {
        self.0.get(vpa).map(|history| history.timelines.clone()).unwrap_or_default()
    }

    fn entry(&mut self, vpa: &Key, now: Timestamp) -> &mut VpaHistory {
        let history = self.0.entry(vpa.clone()).or_insert_with(|| {
            Box::new(VpaHistory {
                containers: LiteMap::new(),
                timelines: Vec::new(),
                limit_evidence: AllEvidence::default(),
                stale_samples: BTreeMap::new(),
                ages: Ages::default(),
                first_seen: now,
                last_seen: now,
            })
        });
        history.last_seen = now;
        history
    }

    fn container(&self, vpa: &Key, name: &str) -> Option<&ContainerHistory> {
        self.0.get(vpa)?.containers.get(name).map(|history| &**history)
    }
}

impl VpaHistory {
    fn observe(&mut self, cluster: &Cluster, settings: &Settings, vpa: &Vpa, pod: &Pod, sample: &PodUsage) {
        for ContainerUsage { name, usage } in &sample.containers {
            let Some(container) = pod.spec.running().find(|container| container.name == *name) else {
                continue;
            };
            let (name, tuned) = (&container.name, tuned(&settings.recommender, vpa, name));
            let memory = usage
                .memory
                .map(|bytes| signals::without_excess_cache(cluster, pod, name, sample.time, bytes));
            let usage = &PerResource { memory, ..*usage };
            let known = self.timelines.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                self.timelines.reserve_exact(1);
                self.timelines
                    .push((name.clone(), Timeline::starting(sample.time, tuned.interval.seconds())));
                self.timelines.len() - 1
            });
            self.timelines[known].1.observe(
                sample.time,
                PerResource::from_fn(|it| usage[it].filter(|amount| *amount <= history::LARGEST_SAMPLE[it])),
            );
            if let Some(bytes) = usage.memory.filter(|bytes| *bytes <= history::LARGEST_SAMPLE.memory) {
                self.limit_evidence.note_usage(cluster, &tuned, pod, name, sample.time, bytes);
            }
            if settings.recommends_for(vpa) {
                let history = self.containers.entry(name.clone()).or_default();
                history.observe(&pod.key.name, sample.time, *usage, &tuned);
            }
        }
    }
}

/// How far in the future a timestamp may be and still be accepted.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);
/// metrics-server needs two scrapes of a new pod, by default a minute apart.
const FIRST_SAMPLE_TIMEOUT: SignedDuration = SignedDuration::from_mins(3);
