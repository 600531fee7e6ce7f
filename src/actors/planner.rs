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
    news: watch::Sender<WorkCounters>,
    writer: Arc<Mutex<StateWriter>>,
}

impl SharedPlanner {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            planner: Arc::new(Planner::new(cluster, Timestamp::now()).into()),
            news: watch::Sender::default(),
            writer: Arc::default(),
        }
    }

    pub async fn with<T>(&self, work: impl FnOnce(&mut Planner) -> T) -> T {
        let mut planner = self.planner.lock().await;
        let outcome = work(&mut planner);
        self.news.send_if_modified(|news| std::mem::replace(news, planner.news()) != *news);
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

    pub fn news(&self) -> WorkCounters {
        *self.news.borrow()
    }

    pub async fn until(&self, test: impl FnMut(&WorkCounters) -> bool) {
        let _ = self.news.subscribe().wait_for(test).await;
    }

    /// Brings the state ConfigMap up to date.
    pub async fn save(&self, context: &LeaderContext) {
        let mut writer = self.writer.lock().await;
        let state = self.with(|planner| planner.state().clone()).await;
        let outcome = writer.write(context, &state).await.map_err(|failure| failure.to_string().into());
        self.with(|planner| planner.record_save(outcome.map(|()| &state))).await;
    }
}
