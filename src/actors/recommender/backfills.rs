//! Loads earlier usage from Prometheus in background tasks, so that a slow Prometheus does not delay status updates.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use tokio::{
    sync::{Notify, Semaphore},
    task::JoinSet,
};

use crate::{
    api::Vpa,
    cluster::Cluster,
    config::{PrometheusSettings, Settings},
    model::{Key, Resource},
    recommend::{Backfill, Histories},
    usage::prometheus::{PrometheusError, WorkloadPodNames, WorkloadQueries},
};

/// Each VPA has at most one load running or queued.
pub struct Backfills {
    loads: JoinSet<(Key, Vec<Load>)>,
    in_progress: BTreeSet<Key>,
    /// A failed load is tried again after the next full pass.
    failed: BTreeSet<Key>,
    permits: Arc<Semaphore>,
    finished: Arc<Notify>,
    /// The settings that the loads were started with. When they change, all loads are cancelled and start over.
    prometheus_settings: Option<PrometheusSettings>,
}

pub struct Load {
    pub backfill: Backfill,
    pub outcome: Result<(), PrometheusError>,
}

impl Default for Backfills {
    fn default() -> Self {
        Self {
            loads: JoinSet::new(),
            in_progress: BTreeSet::new(),
            failed: BTreeSet::new(),
            permits: Arc::new(Semaphore::new(CONCURRENT_LOADS)),
            finished: Arc::default(),
            prometheus_settings: None,
        }
    }
}

impl Backfills {
    pub async fn until_one_finishes(&self) {
        self.finished.notified().await;
    }

    pub fn allow_retries(&mut self) {
        self.failed.clear();
    }

    /// Adds finished loads to the histories, and returns their VPAs.
    pub fn collect(&mut self, settings: &Settings, histories: &mut Histories, now: Timestamp) -> Vec<Key> {
        if self.prometheus_settings.as_ref() != Some(&settings.recommender.prometheus) {
            *self = Self {
                prometheus_settings: Some(settings.recommender.prometheus.clone()),
                ..Self::default()
            };
            histories.retry_backfills();
        }
        let mut finished = Vec::new();
        let mut failure = None;
        while let Some(joined) = self.loads.try_join_next() {
            let (vpa, outcomes) =
                joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            for Load { backfill, outcome } in outcomes {
                let result = if outcome.is_ok() { "loaded" } else { "failed" };
                metrics::counter!("plimsoll_history_loads_total", "result" => result).increment(1);
                match outcome {
                    Ok(()) => histories.finish_backfill(&vpa, backfill, now),
                    Err(error) => {
                        histories.fail_backfill(&vpa, &backfill, error.to_string(), now);
                        self.failed.insert(vpa.clone());
                        failure = Some(error);
                    }
                }
            }
            self.in_progress.remove(&vpa);
            finished.push(vpa);
        }
        if let Some(cause) = failure {
            tracing::warn!(%cause, "cannot load history from Prometheus");
        }
        finished
    }

    pub fn start(
        &mut self,
        cluster: &Cluster,
        settings: &Arc<Settings>,
        histories: &Histories,
        vpa: &Vpa,
        now: Timestamp,
    ) {
        let backfills = histories.backfills(cluster, settings, vpa, now);
        if backfills.is_empty() || self.failed.contains(&vpa.key) || !self.in_progress.insert(vpa.key.clone())
        {
            return;
        }
        let (key, pod_names) = (vpa.key.clone(), WorkloadPodNames::of(cluster, &vpa.target));
        let (settings, permits, finished) = (settings.clone(), self.permits.clone(), self.finished.clone());
        self.loads.spawn(async move {
            let _permit = permits.acquire().await;
            let outcomes = load(&settings.recommender.prometheus, pod_names, backfills, now).await;
            finished.notify_one();
            (key, outcomes)
        });
    }
}

/// Runs the Prometheus queries for one VPA's backfills.
pub async fn load(
    prometheus_settings: &PrometheusSettings,
    pod_names: WorkloadPodNames,
    backfills: Vec<Backfill>,
    now: Timestamp,
) -> Vec<Load> {
    let (mut queries, mut outcomes) =
        (WorkloadQueries::open(prometheus_settings, pod_names, now).await, Vec::new());
    for mut backfill in backfills {
        let outcome = match &mut queries {
            Ok(queries) => fill(queries, &mut backfill).await,
            Err(cause) => Err(cause.clone()),
        };
        outcomes.push(Load { backfill, outcome });
    }
    outcomes
}

async fn fill(queries: &mut WorkloadQueries<'_>, backfill: &mut Backfill) -> Result<(), PrometheusError> {
    let container = backfill.container.clone();
    for period in backfill.periods.clone() {
        for resource in Resource::ALL {
            queries.read(&container, resource, &period, |series| backfill.add(resource, series)).await?;
        }
    }
    Ok(())
}

const CONCURRENT_LOADS: usize = 2;
