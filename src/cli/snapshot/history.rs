//! Loads usage history as the recommender would, and computes the recommendations that are missing.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::{Snapshot, SnapshotArguments};
use crate::{
    actors::recommender::backfills,
    api::{self, Checkpoint, Vpa},
    cli::{CommandError, output::progress, print_diagnostic, prometheus_failed},
    cluster::{Kind, Record},
    feed,
    model::counted,
    recommend::Histories,
    sizing::Sizer,
    usage::prometheus::WorkloadPodNames,
};

impl Snapshot {
    /// Whether a VPA's recommendation must be computed here: it has none, or `--config` tries other settings.
    fn needs_new_status(&self, source: &SnapshotArguments, vpa: &Vpa) -> bool {
        vpa.status.containers().is_empty() || source.config.is_some()
    }

    /// Loads the history of these VPAs. Each VPA that needs a new status gets the status that the daemon's first
    /// pass would write, in this copy of the cache only.
    pub async fn recommend(
        &mut self,
        source: &SnapshotArguments,
        mut vpas: Vec<Arc<Vpa>>,
    ) -> Result<(), CommandError> {
        vpas.retain(|vpa| self.settings.recommends_for(vpa));
        self.read_checkpoints(&vpas).await;
        vpas.iter().for_each(|vpa| self.histories.inherit(&self.cluster, &self.settings, vpa, self.now));
        // The Prometheus URL in the ConfigMap is meant for the daemon, and may be unreachable from here. It is
        // tried only for workloads without a VPA, which have checkpoints only if they once had a generated VPA.
        let has_stand_ins = vpas.iter().any(|vpa| vpa.is_stand_in());
        if source.prometheus.is_some() || source.config.is_some() || has_stand_ins && self.client.is_some() {
            self.backfill(&vpas).await?;
        } else {
            self.settings.recommender.prometheus.url.clear();
        }
        let lacks_history = vpas.iter().any(|vpa| vpa.is_stand_in() && !self.histories.has_samples(&vpa.key));
        if lacks_history && !self.settings.recommender.prometheus.is_enabled() {
            print_diagnostic(
                "warning",
                "a workload without a VPA is sized from a single sample, so it cannot shrink; add --prometheus URL",
            );
        }
        vpas.retain(|vpa| {
            vpa.status.containers().is_empty()
                || self.needs_new_status(source, vpa) && self.histories.has_samples(&vpa.key)
        });
        let Self { cluster, settings, histories, usage, now, .. } = self;
        let before = cluster.clone();
        histories.observe_kills(&before, settings, 0, *now);
        // Drop the samples of a VPA that has a published status but no history here. A single sample would
        // otherwise be shown as the evidence for that status.
        let uses_samples =
            |vpa: &Arc<Vpa>| vpa.status.containers().is_empty() || histories.has_samples(&vpa.key);
        let mut samples = usage.samples.clone();
        samples.retain(|sample| {
            before.pod(&sample.pod).is_some_and(|pod| before.vpas_claiming(pod).any(uses_samples))
        });
        histories.observe(&before, settings, &samples, *now);
        let sizer = Sizer::new(&before, settings);
        let is_learning = |vpa: &&Arc<Vpa>| {
            let evidence = histories.evidence(&before, settings, vpa, *now);
            evidence
                .iter()
                .any(|container| [container.models.cpu, container.models.memory] != [container.chosen; 2])
        };
        if let learning @ 1.. = vpas.iter().filter(is_learning).count() {
            let workloads = counted(learning, "workload");
            print_diagnostic(
                "warning",
                format!(
                    "the adaptive model has too little history of {workloads}, so the classic model's figures are \
                     shown; `plimsoll backtest --prometheus` compares the two"
                ),
            );
        }
        for vpa in vpas {
            let status =
                histories.status(&before, settings, &vpa, usage.failure_in(&vpa.key.namespace), *now);
            histories.update_limit_evidence(&before, settings, &vpa, *now);
            let limit_evidence = histories.limit_evidence(&before, settings, &vpa, *now);
            let next = sizer.with_status(&Vpa { limit_evidence, ..Vpa::clone(&vpa) }, status, *now);
            cluster.apply(Kind::Vpa, Record::Vpa(next));
        }
        self.add_latest_evidence();
        Ok(())
    }

    /// Gives every VPA what the daemon's next pass would add to a published recommendation: the usage peaks and OOM
    /// kills that its pods show now, and the condition about stale samples.
    fn add_latest_evidence(&mut self) {
        let Self { cluster, settings, usage, now, .. } = self;
        let (before, mut latest) = (cluster.clone(), Histories::default());
        latest.observe_kills(&before, settings, 0, *now);
        latest.observe(&before, settings, &usage.samples, *now);
        for vpa in before.vpas().filter(|vpa| settings.namespaces.covers(&vpa.key.namespace)) {
            latest.update_limit_evidence(&before, settings, vpa, *now);
            let mut next = Vpa {
                limit_evidence: latest.latest_limit_evidence(&before, settings, vpa, *now),
                ..Vpa::clone(vpa)
            };
            if settings.recommends_for(vpa) {
                latest.note_stale_samples(&before, settings, &mut next, *now);
            }
            cluster.apply(Kind::Vpa, Record::Vpa(next));
        }
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) {
        if let Err(problem) = self.histories.restore(checkpoint, &self.settings.recommender, self.now) {
            print_diagnostic(
                "warning",
                format!("ignoring a checkpoint of {}: {problem}", checkpoint.history_id.vpa),
            );
        }
    }

    async fn read_checkpoints(&mut self, vpas: &[Arc<Vpa>]) {
        let mut namespaces = vpas.iter().map(|vpa| &*vpa.key.namespace);
        let Some((client, first)) = self.client.clone().zip(namespaces.next()) else { return };
        let only = namespaces.all(|namespace| namespace == first).then_some(first);
        let take = |json: &str| {
            api::from_json::<Checkpoint>(json).iter().for_each(|checkpoint| self.restore(checkpoint))
        };
        // Before plimsoll is installed, the cluster does not serve checkpoints.
        if let Err(failure) = feed::read_checkpoints(&client, only, take).await
            && !failure.is(404)
        {
            print_diagnostic(
                "warning",
                format!("going on without the checkpoints, which cannot be read: {failure}"),
            );
        }
    }

    async fn backfill(&mut self, vpas: &[Arc<Vpa>]) -> Result<(), CommandError> {
        let Self { cluster, settings, histories, now, .. } = self;
        let (now, prometheus) = (*now, &settings.recommender.prometheus);
        let wanted = vpas.iter().map(|vpa| (vpa, histories.backfills(cluster, settings, vpa, now)));
        let wanted: Vec<_> = wanted.filter(|(_, backfills)| !backfills.is_empty()).collect();
        let bar = progress("Loading history", wanted.len());
        let loads = stream::iter(wanted).map(async |(vpa, missing)| {
            (vpa, backfills::load(prometheus, WorkloadPodNames::of(cluster, &vpa.target), missing, now).await)
        });
        let mut loads = loads.buffer_unordered(CONCURRENT_LOADS);
        let mut without_cpu = 0;
        while let Some((vpa, outcomes)) = loads.next().await {
            for load in outcomes {
                load.outcome.map_err(|cause| prometheus_failed(prometheus, &cause))?;
                without_cpu += usize::from(load.backfill.has_only_memory());
                histories.finish_backfill(&vpa.key, load.backfill, now);
            }
            bar.inc(1);
        }
        if without_cpu > 0 {
            let containers = counted(without_cpu, "container");
            let advice = "CPU needs two scrapes within 5 minutes, or within recommender.prometheus.step; also check \
                          recommender.prometheus.series";
            print_diagnostic(
                "warning",
                format!("Prometheus has memory but no CPU usage of {containers}. {advice}"),
            );
        }
        Ok(())
    }
}

const CONCURRENT_LOADS: usize = 4;
