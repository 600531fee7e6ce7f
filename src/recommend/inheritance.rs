//! Hands a workload's history on when a written VPA replaces a generated one, or the other way round.

use jiff::Timestamp;

use super::{Histories, Unsaved, tuning::tuned};
use crate::{api::Vpa, cluster::Cluster, config::Settings, model::Key};

impl Histories {
    /// Call this once the VPA's own checkpoints have been read. Calling it again changes nothing.
    pub fn inherit(&mut self, cluster: &Cluster, settings: &Settings, vpa: &Vpa, now: Timestamp) {
        let predecessors = match vpa.is_generated() {
            true => Vec::from_iter(cluster.deleted_vpa_of(&vpa.target).cloned()),
            false => cluster.generatable_targets(&vpa.target).iter().map(Vpa::generated_key).collect(),
        };
        predecessors.iter().filter(|key| **key != vpa.key).for_each(|key| self.copy(key, settings, vpa, now));
    }

    fn copy(&mut self, from: &Key, settings: &Settings, vpa: &Vpa, now: Timestamp) {
        let Some(earlier) = self.0.get(from) else { return };
        let (containers, limit_evidence) = (earlier.containers.clone(), earlier.limit_evidence.clone());
        let history = self.entry(&vpa.key, now);
        history.limit_evidence.inherit(limit_evidence);
        for (name, inherited) in containers {
            let settings = tuned(&settings.recommender, vpa, &name);
            let own = history.containers.entry(name).or_default();
            let samples = own.samples;
            own.reconcile(*inherited, &settings);
            if own.samples != samples {
                own.unsaved = Unsaved::Kill;
            }
        }
    }
}
