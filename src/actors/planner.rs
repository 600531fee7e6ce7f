//! The leader's single planner, which the updater and the scaler share behind a lock.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use super::{LeaderContext, decide, state::StateWriter};
use crate::{
    cluster::Cluster,
    config::Settings,
    plan::{Facts, Inputs, Plan, Planner, Task, WorkCounters},
};

/// The planner lives as long as this replica leads, so work in flight survives the restart of an actor.
#[derive(Clone)]
pub struct SharedPlanner {
    /// Locked only while computing, and never across an API call.
    planner: Arc<Mutex<Planner>>,
    counters: watch::Sender<WorkCounters>,
    writer: Arc<Mutex<StateWriter>>,
}

impl SharedPlanner {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            planner: Arc::new(Planner::take_over(cluster).into()),
            counters: watch::Sender::default(),
            writer: Arc::default(),
        }
    }

    /// Runs `work` on the locked planner, and wakes the callers of [`Self::until`] if the work counters changed.
    pub async fn with<T>(&self, work: impl FnOnce(&mut Planner) -> T) -> T {
        let mut planner = self.planner.lock().await;
        let outcome = work(&mut planner);
        self.counters
            .send_if_modified(|counters| std::mem::replace(counters, planner.work_counters()) != *counters);
        outcome
    }

    /// Runs one planning step. `label` is the `actor` label of `plimsoll_decision_duration_seconds`.
    pub async fn step(
        &self,
        label: &'static str,
        cluster: &Cluster,
        settings: &Settings,
        facts: &Facts,
        task: Task<'_>,
    ) -> Plan {
        let step = |planner: &mut Planner| {
            decide(label, || planner.step(Inputs { cluster, settings, facts, now: Timestamp::now() }, task))
        };
        self.with(step).await
    }

    pub fn work_counters(&self) -> WorkCounters {
        *self.counters.borrow()
    }

    /// Waits until the work counters satisfy `condition`.
    pub async fn until(&self, condition: impl FnMut(&WorkCounters) -> bool) {
        let _ = self.counters.subscribe().wait_for(condition).await;
    }

    /// Brings the state ConfigMap up to date.
    pub async fn save(&self, context: &LeaderContext) {
        let mut writer = self.writer.lock().await;
        let state = self.with(|planner| planner.state().clone()).await;
        let outcome = writer.write(context, &state).await.map_err(|failure| failure.to_string().into());
        self.with(|planner| planner.record_save(outcome.map(|()| &state))).await;
    }
}
