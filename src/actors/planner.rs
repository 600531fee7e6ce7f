//! The leader's one planner, which the updater and the scaler take turns at.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use super::{LeaderContext, decide, state::StateWriter};
use crate::{
    cluster::Cluster,
    config::Settings,
    plan::{Facts, Inputs, Plan, Planner, Task, WorkCounters},
};

/// It lasts as long as the leadership, so an actor that is restarted finds the work in flight as it was.
#[derive(Clone)]
pub struct SharedPlanner {
    /// Held only while computing, and never across a call.
    planner: Arc<Mutex<Planner>>,
    counters: watch::Sender<WorkCounters>,
    writer: Arc<Mutex<StateWriter>>,
}

impl SharedPlanner {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            planner: Arc::new(Planner::new(cluster, Timestamp::now()).into()),
            counters: watch::Sender::default(),
            writer: Arc::default(),
        }
    }

    pub async fn with<T>(&self, work: impl FnOnce(&mut Planner) -> T) -> T {
        let mut planner = self.planner.lock().await;
        let outcome = work(&mut planner);
        self.counters.send_if_modified(|counters| std::mem::replace(counters, planner.news()) != *counters);
        outcome
    }

    /// `label` names the step in the metric of its duration.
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
