//! What the latest readings of the nodes' cgroups say: throttling, pressure, peaks and kills of child processes.
//!
//! A container is remembered only while something about it needs a second reading, so a quiet cluster costs almost no
//! memory. What the recommender needs from the other containers is handed over as an [`Observation`].

mod container;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use self::container::ReadingInContext;
pub use self::container::{ContainerSignals, Observation, Strain};
use super::Cluster;
use crate::{
    config::Settings,
    model::{CgroupReading, Kill, Name, Pod, SignalsFailure},
};

#[derive(Clone)]
pub struct NodeSignals {
    /// When the node was last asked, whether or not it answered.
    pub asked_at: Timestamp,
    answered_at: Option<Timestamp>,
    pub failure: Option<Arc<SignalsFailure>>,
    pub containers: Arc<[ContainerSignals]>,
}

impl Cluster {
    pub fn node_signals(&self, node: &str) -> Option<&NodeSignals> {
        self.signals.get(node)
    }

    /// `None` if the container's node has not been read, or the container is quiet.
    pub fn signals_of(&self, pod: &Pod, container: &str) -> Option<&ContainerSignals> {
        self.node_signals(pod.node.as_ref()?)?.containers.iter().find(|signals| signals.is_of(pod, container))
    }

    /// Why the last read of the pod's node failed, if it did.
    pub fn signals_failure(&self, settings: &Settings, pod: &Pod) -> Option<&SignalsFailure> {
        match settings.recommender.reads_signals() {
            true => self.node_signals(pod.node.as_ref()?)?.failure.as_deref(),
            false => Some(&SignalsFailure::Disabled),
        }
    }

    pub fn forget_signals(&mut self) {
        self.signals.clear();
    }

    /// Takes in one read of a node. A kill of a child process goes into the journal of kills.
    pub fn apply_readings(
        &mut self,
        node: &Name,
        outcome: Result<Vec<CgroupReading>, SignalsFailure>,
        now: Timestamp,
    ) -> Vec<Observation> {
        if self.node(node).is_none() {
            return Vec::new();
        }
        let blank =
            || NodeSignals { asked_at: now, answered_at: None, failure: None, containers: Arc::default() };
        let earlier = self.signals.get(node).cloned().unwrap_or_else(blank);
        let readings = match outcome {
            Ok(readings) => readings,
            Err(failure) => {
                self.signals.insert(
                    node.clone(),
                    NodeSignals { asked_at: now, failure: Some(failure.into()), ..earlier },
                );
                return Vec::new();
            }
        };
        let (mut kept, mut observations) = (Vec::new(), Vec::new());
        for (pod, reading) in self.latest_runs(node, readings, now) {
            let Some(vpa) = self.vpa_for(&pod).map(|vpa| vpa.key.clone()) else { continue };
            let Some(container) = pod.applied().running().find(|it| it.name == reading.container) else {
                continue;
            };
            let is_watched = self.updates().shrink(&vpa).is_some();
            let previous = earlier.containers.iter().find(|signals| signals.is_of(&pod, &container.name));
            let context = ReadingInContext {
                cluster: self,
                pod: &pod,
                container,
                reading: &reading,
                previous: previous.filter(|previous| previous.is_same_run(&reading)),
                node_answered_at: earlier.answered_at,
                is_watched,
            };
            if let Some(unchanged) = context.previous.filter(|previous| previous.at >= reading.at) {
                kept.push(unchanged.clone());
                continue;
            }
            let (signals, observation) = context.interpret();
            if observation.counts_as_kill {
                let kill = Kill {
                    container: container.name.clone(),
                    at: reading.at,
                    usage_at_eviction: None,
                    started: None,
                };
                self.note_kill(&pod, kill);
            }
            if is_watched && signals.may_show_harm() {
                self.crashing_vpas.note(vpa);
            }
            observations.extend(container.has_a_limit().then_some(observation));
            kept.extend((is_watched || !signals.is_quiet(container)).then_some(signals));
        }
        let signals =
            NodeSignals { asked_at: now, answered_at: Some(now), failure: None, containers: kept.into() };
        self.signals.insert(node.clone(), signals);
        observations
    }

    /// The newest reading of each container of the node's live pods. A node is not believed about the pods of another.
    fn latest_runs(
        &self,
        node: &Name,
        readings: Vec<CgroupReading>,
        now: Timestamp,
    ) -> Vec<(Arc<Pod>, CgroupReading)> {
        let mut latest = BTreeMap::<_, (Arc<Pod>, CgroupReading)>::new();
        for mut reading in readings {
            let is_its_pod =
                |pod: &&Arc<Pod>| pod.node.as_ref() == Some(node) && pod.is_live() && reading.may_be_of(pod);
            let Some(pod) = self.pod(&reading.pod).filter(is_its_pod) else { continue };
            // A time in the future would make every later reading look old.
            reading.at = reading.at.min(now);
            let key = (&pod.key, reading.container.clone());
            if latest.get(&key).is_none_or(|(_, other)| other.at < reading.at) {
                latest.insert(key, (pod.clone(), reading));
            }
        }
        latest.into_values().collect()
    }
}
