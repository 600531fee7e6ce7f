//! Grows the node groups that `nodes` chooses, and tells each pending pod what was decided. Then
//! removes the nodes that are not needed.

mod answers;
mod fleet;
mod gauges;
pub mod marks;
mod poller;
mod removals;
mod resizes;
mod status;

use std::{mem, time::Duration};

use jiff::Timestamp;
use kube::Client;
use tokio::{
    sync::watch,
    task::block_in_place,
    time::{Instant, sleep, timeout},
};

use self::{
    answers::Answers,
    fleet::{Fleet, Inventory},
    removals::Reviews,
    resizes::Resizes,
    status::Status,
};
use super::{Term, decide, record_pass, state};
use crate::{
    cluster::{Kind, StandBy},
    config::Settings,
    plan::scale_up,
    state::State,
};

struct Scaler {
    context: Term,
    fleet: Fleet,
    /// Read from the cluster once. After that this is the original, and the ConfigMap its copy.
    state: Option<State>,
    /// The cache's count of news at the last pass.
    news_seen: u64,
    /// What the ConfigMap was last seen, or made, to hold.
    published: Option<State>,
    resizes: Resizes,
    reviews: Reviews,
    answers: Answers,
    status: Status,
    saw_cluster_autoscaler: bool,
}

/// Whether a pass left work that should not wait a whole interval.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Done,
    /// A removal is under way.
    Busy,
    RetrySoon,
}

pub async fn run(context: Term, management: watch::Receiver<Option<Client>>) {
    let mut scaler = Scaler {
        context: context.clone(),
        fleet: Fleet::new(context.clone(), management),
        state: None,
        news_seen: 0,
        published: None,
        resizes: Resizes::default(),
        reviews: Reviews::default(),
        answers: Answers::default(),
        status: Status::default(),
        saw_cluster_autoscaler: false,
    };
    let (mut last, mut outcome) = (None, Pass::Done);
    while context.next_pass(last, |settings| settings.nodes.interval, scaler.wake(outcome)).await.is_some() {
        let _ = timeout(LONGEST_BATCH, scaler.rest_of_the_burst()).await;
        let Some(settings) = context.settings() else { continue };
        let began = *last.insert(Instant::now());
        outcome = scaler.pass(&settings).await;
        record_pass("scaler", began.elapsed());
    }
}

impl Scaler {
    async fn wake(&self, outcome: Pass) {
        let mut edits = self.context.settings.subscribe();
        tokio::select! {
            () = sleep(QUIET_SPELL), if outcome == Pass::RetrySoon => {}
            () = sleep(BUSY_PAUSE), if outcome == Pass::Busy => {}
            () = self.news_since(self.news_seen) => {}
            () = self.fleet.news.notified() => {}
            _ = edits.changed() => {}
        }
    }

    /// Pods turn unschedulable one by one, and pack better together.
    async fn rest_of_the_burst(&self) {
        let mut seen = self.news_seen;
        while let latest = self.context.store.snapshot().scaler_news()
            && latest > seen
        {
            seen = latest;
            let _ = timeout(QUIET_SPELL, self.news_since(seen)).await;
        }
    }

    async fn news_since(&self, seen: u64) {
        self.context.store.when(|cluster| cluster.scaler_news() > seen).await;
    }

    async fn pass(&mut self, settings: &Settings) -> Pass {
        let context = self.context.clone();
        self.fleet.prepare(&settings.nodes).await;
        self.published = Some(context.store.snapshot().state().clone());
        self.report_cluster_autoscaler(settings);
        // Without a provider the pending pods are another autoscaler's business.
        if !settings.nodes.has_provider() {
            self.news_seen = context.store.snapshot().scaler_news();
            self.answers.tell(&context, &[], &Default::default());
            gauges::measure(&context.gauges, None);
            if context.store.live(Kind::CORE).is_err() {
                return Pass::Done;
            }
            return self.shrink(settings, &Inventory::default(), &scale_up::Plan::default()).await;
        }
        let mut is_confirmed = false;
        let (cluster, inventory, mut plan) = loop {
            self.news_seen = context.store.snapshot().scaler_news();
            let Ok((cluster, mut inventory)) = self.fleet.list(&settings.nodes).await else {
                return Pass::RetrySoon;
            };
            self.resizes.apply_own_writes(&mut inventory);
            let remembered = self.state.get_or_insert_with(|| cluster.state().clone());
            let plan = decide("scaler", || {
                scale_up::plan(
                    &cluster.with_state(remembered.clone()),
                    settings,
                    &inventory.groups,
                    Timestamp::now(),
                )
            });
            if mem::replace(&mut is_confirmed, true)
                || plan.stand_by.is_some()
                || plan.scale_ups.is_empty() && plan.withdrawals.is_empty()
            {
                break (cluster, inventory, plan);
            }
            // A group needs no such check, because its resize is conditional.
            match context.store.rule_out_a_hang(&[Kind::Pod, Kind::Node, Kind::ConfigMap]).await {
                Ok(false) => break (cluster, inventory, plan),
                Ok(true) => {}
                Err(state) => {
                    tracing::warn!(cause = %state, "resizing no group");
                    return Pass::RetrySoon;
                }
            }
        };
        if !context.still_has(settings) {
            return Pass::RetrySoon;
        }

        let outcomes = self.resizes.carry_out((&context, &cluster, &inventory), settings, &mut plan).await;
        let has_written = !outcomes.is_empty();
        let is_changing = plan.health.is_growing || plan.state.removals.is_busy() || has_written;
        self.fleet.set_pace(&settings.nodes, !is_changing, has_written);
        self.remember(plan.state.clone()).await;
        self.fleet.publish(&cluster, &inventory).await;
        block_in_place(|| self.answers.tell(&context, &plan.answers, &outcomes));
        self.status.publish(&context, settings, &plan, &outcomes).await;
        let next = self.shrink(settings, &inventory, &plan).await;
        // A failure is followed at once by the next group.
        if outcomes.values().any(resizes::Outcome::calls_for_a_new_plan) { Pass::RetrySoon } else { next }
    }

    fn report_cluster_autoscaler(&mut self, settings: &Settings) {
        let sign = self.context.store.snapshot().cluster_autoscaler(settings, Timestamp::now());
        self.context.gauges.set("plimsoll_cluster_autoscaler_active", sign.is_some());
        match (mem::replace(&mut self.saw_cluster_autoscaler, sign.is_some()), sign) {
            (false, Some(sign)) => {
                tracing::warn!("{}, so plimsoll adds and removes no node", StandBy::ClusterAutoscaler(sign))
            }
            (true, None) => tracing::info!("no longer standing by for cluster-autoscaler"),
            _ => {}
        }
    }

    /// Returns whether the ConfigMap holds it.
    async fn remember(&mut self, state: State) -> bool {
        let (state, cluster) = (self.state.insert(state), self.context.store.snapshot());
        if self.published.as_ref() != Some(state)
            && state::publish(&self.context, cluster.own_namespace(), State::KEY, state).await
        {
            self.published = Some(state.clone());
        }
        self.published == self.state
    }
}

const QUIET_SPELL: Duration = Duration::from_millis(500);
const BUSY_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_BATCH: Duration = Duration::from_millis(1800);
