//! Grows the node groups that `nodes` chooses, and tells each pending pod what was decided.

mod answers;
mod gauges;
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

use self::{answers::Answers, resizes::Resizes, status::Status};
use super::{Term, decide, record_pass, state};
use crate::{
    cluster::{Cluster, Kind},
    config::{ClusterApiSettings, Settings},
    feed::{self, FeedState},
    model::{BrokenGroup, NodeGroups, State},
    nodes,
    providers::cluster_api,
};

struct Scaler {
    context: Term,
    /// The client for the cluster that holds Cluster API's objects, once it has been reached.
    management: watch::Receiver<Option<Client>>,
    /// Read from the cluster once. After that this is the original, and the ConfigMap its copy.
    state: Option<State>,
    /// The cache's count of news at the last pass.
    news_seen: u64,
    templates_read: Option<Instant>,
    resizes: Resizes,
    answers: Answers,
    status: Status,
}

/// Whether a pass left work that should not wait a whole interval.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Done,
    RetrySoon,
}

pub async fn run(context: Term, management: watch::Receiver<Option<Client>>) {
    let mut scaler = Scaler {
        context: context.clone(),
        management,
        state: None,
        news_seen: 0,
        templates_read: None,
        resizes: Resizes::default(),
        answers: Answers::default(),
        status: Status::default(),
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
            () = self.news_since(self.news_seen) => {}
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
        let (context, provider) = (self.context.clone(), &settings.nodes.cluster_api);
        let client = self.management.borrow().clone().filter(|_| provider.enabled);
        let client = client.map(|client| context.mandate.guard(client, &context.pulse));
        if let Some(client) = &client {
            self.read_templates(client, provider).await;
        }
        // Without a provider the pending pods are another autoscaler's business.
        if !provider.enabled {
            self.news_seen = context.store.snapshot().scaler_news();
            self.answers.tell(&context, &[], &Default::default());
            gauges::measure(&context.gauges, None);
            return Pass::Done;
        }
        let mut is_confirmed = settings.dry_run;
        let (cluster, outage, groups, mut plan) = loop {
            let (outage, cluster) = (self.outage(), context.store.snapshot());
            self.news_seen = cluster.scaler_news();
            let Ok(outage) = outage else { return Pass::RetrySoon };
            let groups = self.resizes.with_own_writes(self.groups(&cluster, provider, outage.as_ref()));
            let remembered = self.state.get_or_insert_with(|| cluster.state().clone());
            let plan = decide("scaler", || {
                nodes::plan(&cluster.with_state(remembered.clone()), settings, &groups, Timestamp::now())
            });
            if mem::replace(&mut is_confirmed, true)
                || plan.scale_ups.is_empty() && plan.withdrawals.is_empty()
            {
                break (cluster, outage, groups, plan);
            }
            // A group needs no such check, because its resize is conditional.
            match context.store.rule_out_a_hang(&[Kind::Pod, Kind::Node, Kind::ConfigMap]).await {
                Ok(false) => break (cluster, outage, groups, plan),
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

        let outcomes = self.resizes.carry_out(client.as_ref(), &cluster, settings, &groups, &mut plan).await;
        if outage.is_none() {
            let remembered = self.state.insert(plan.state.clone());
            if cluster.state() != remembered {
                state::publish(&context, cluster.own_namespace(), State::KEY, remembered).await;
            }
        }
        block_in_place(|| self.answers.tell(&context, &plan.answers, &outcomes));
        self.status.publish(&context, settings, &plan, &outcomes).await;
        // A failure is followed at once by the next group.
        if outcomes.values().any(resizes::Outcome::calls_for_a_new_plan) {
            Pass::RetrySoon
        } else {
            Pass::Done
        }
    }

    /// What keeps the groups from being known. An error means that it is too early to say.
    fn outage(&self) -> Result<Option<FeedState>, ()> {
        let store = &self.context.store;
        let is_passing =
            |state: &FeedState| !matches!(state, FeedState::Failing(_, failure) if !failure.is(410));
        let optional = Kind::OPTIONAL.iter().filter_map(|kind| store.live(&[*kind]).err());
        let outage = store.live(Kind::CLUSTER_API).err();
        let must_wait = store.live(Kind::CORE).is_err()
            || outage.as_ref().map_or_else(|| optional.into_iter().any(|it| is_passing(&it)), is_passing);
        if must_wait { Err(()) } else { Ok(outage) }
    }

    fn groups(
        &self,
        cluster: &Cluster,
        provider: &ClusterApiSettings,
        outage: Option<&FeedState>,
    ) -> NodeGroups {
        if let Some(outage) = outage {
            return NodeGroups {
                usable: Vec::new(),
                broken: vec![BrokenGroup { id: "clusterApi".into(), problem: outage.to_string() }],
            };
        }
        let mut groups = cluster_api::groups(cluster, provider);
        if let Err(outage) = self.context.store.live(&[Kind::MachinePool]) {
            let pools = groups
                .usable
                .extract_if(.., |group| group.id.starts_with("MachinePool/"))
                .map(|pool| pool.id);
            let ids = ["MachinePool/*".into()].into_iter().chain(pools);
            groups.broken.extend(ids.map(|id| BrokenGroup { id, problem: outage.to_string() }));
        }
        groups
    }

    /// A new template is read before its group is judged, and all of them once a minute.
    async fn read_templates(&mut self, client: &Client, provider: &ClusterApiSettings) {
        let (store, cluster) = (&self.context.store, self.context.store.snapshot());
        let mut templates = cluster_api::templates(&cluster, provider);
        cluster
            .infrastructure_templates()
            .filter(|it| !templates.contains(it))
            .for_each(|it| store.set_infrastructure(it, None));
        if self.templates_read.is_some_and(|read| read.elapsed() < TEMPLATE_LIFE) {
            templates.retain(|template| cluster.infrastructure(template).is_none());
        } else {
            self.templates_read = Some(Instant::now());
        }
        let _ = timeout(LONGEST_TEMPLATE_READ, feed::read_infrastructure(store, client, templates)).await;
    }
}

const QUIET_SPELL: Duration = Duration::from_millis(500);
const LONGEST_BATCH: Duration = Duration::from_millis(1800);
const TEMPLATE_LIFE: Duration = Duration::from_mins(1);
const LONGEST_TEMPLATE_READ: Duration = Duration::from_secs(5);
