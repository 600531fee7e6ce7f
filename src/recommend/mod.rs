//! From usage samples to a VPA's status.
//!
//! [`Histories`] is the only state. Everything in a status is derived from it and from the
//! cluster as it is now.

mod checkpoint;
mod classic;
mod finding;
mod histogram;
mod history;
mod status;
#[cfg(test)]
mod tests;
mod tuning;
#[cfg(test)]
mod vectors;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use self::{history::ContainerHistory, tuning::tuned};
use crate::{
    cluster::{Cluster, Kind},
    config::RecommenderSettings,
    model::{Key, Name, PodUsage},
};

/// The usage history behind every VPA, by its name, so that it survives a change of target.
#[derive(Default)]
pub struct Histories(BTreeMap<Key, VpaHistory>);

struct VpaHistory {
    containers: BTreeMap<Name, ContainerHistory>,
    /// When the VPA was last seen to exist.
    seen: Timestamp,
}

impl Histories {
    /// Takes in one round of samples.
    pub fn observe(
        &mut self,
        cluster: &Cluster,
        settings: &RecommenderSettings,
        usage: &[PodUsage],
        now: Timestamp,
    ) {
        // One sample from the far future would outweigh all others, and shut out every later one.
        let plausible = usage.iter().filter(|sample| sample.time.duration_since(now) < CLOCK_SKEW);
        let by_pod: BTreeMap<&Key, &PodUsage> = plausible.map(|sample| (&sample.pod, sample)).collect();

        for (_, key, _) in cluster.unreadable().filter(|(kind, ..)| *kind == Kind::Vpa) {
            self.entry(key, now);
        }
        for vpa in cluster.vpas() {
            let history = self.entry(&vpa.key, now);
            if !vpa.is_served_by(&settings.name) {
                continue;
            }
            for pod in cluster.pods_of(&vpa.target) {
                let Some(sample) = by_pod.get(&pod.key) else { continue };
                for container in pod.spec.running() {
                    if let Some(measured) =
                        sample.containers.iter().find(|measured| measured.name == container.name)
                    {
                        let history = history.containers.entry(container.name.clone()).or_default();
                        history.observe(
                            &pod.key.name,
                            sample.time,
                            &measured.usage,
                            &tuned(settings, vpa.policy(&container.name)),
                        );
                    }
                }
            }
            // With its target missing, nothing is known about which containers exist.
            if let Some(example) = cluster.example_pod(&vpa.target) {
                history.containers.retain(|name, history| {
                    example.spec.running().any(|container| container.name == *name)
                        || history.sampled.is_none_or(|(_, last)| {
                            now.duration_since(last).as_secs()
                                < tuned(settings, vpa.policy(name)).retention_seconds()
                        })
                });
            }
            for container in history.containers.values_mut() {
                container.retain_pods(|pod| {
                    cluster.pod(&Key::new(vpa.key.namespace.clone(), pod.clone())).is_some()
                });
            }
        }
        self.0.retain(|_, history| now.duration_since(history.seen) < KEPT_AFTER_DELETION);
    }

    /// Takes in the kills since the journal's count was `seen`, and returns the VPAs that they affect.
    pub fn observe_kills(
        &mut self,
        cluster: &Cluster,
        settings: &RecommenderSettings,
        seen: u64,
        now: Timestamp,
    ) -> BTreeSet<Key> {
        let mut affected = BTreeSet::new();
        for (pod, kill) in
            cluster.kills().since(seen).filter(|(_, kill)| kill.at.duration_since(now) < CLOCK_SKEW)
        {
            let Some(container) = pod.spec.running().find(|container| container.name == kill.container)
            else {
                continue;
            };
            for vpa in cluster.vpas_claiming(pod).filter(|vpa| vpa.is_served_by(&settings.name)) {
                let history = self.entry(&vpa.key, now).containers.entry(kill.container.clone()).or_default();
                let settings = tuned(settings, vpa.policy(&kill.container));
                if history.observe_kill(&pod.key.name, kill, &container.resources, &settings) {
                    affected.insert(vpa.key.clone());
                }
            }
        }
        affected
    }

    fn entry(&mut self, vpa: &Key, now: Timestamp) -> &mut VpaHistory {
        let history = self
            .0
            .entry(vpa.clone())
            .or_insert_with(|| VpaHistory { containers: BTreeMap::new(), seen: now });
        history.seen = now;
        history
    }

    fn container(&self, vpa: &Key, name: &str) -> Option<&ContainerHistory> {
        self.0.get(vpa)?.containers.get(name)
    }
}

const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);
/// Deployment tools delete and recreate objects, which should not cost the history.
const KEPT_AFTER_DELETION: SignedDuration = SignedDuration::from_hours(1);
