//! Resizes and evicts the pods that `disruption` chooses, and publishes what it learns.

mod calls;
mod drains;
mod measurements;
mod pace;
mod reports;
mod rescues;

use std::{collections::BTreeSet, future, time::Duration};

use jiff::Timestamp;
use tokio::{
    task::block_in_place,
    time::{Instant, sleep},
};

pub use self::measurements::Measurements;
use self::{pace::Bucket, reports::Reports, rescues::Rescues};
use super::{
    Term, decide,
    eviction::evict,
    probe::{self, Registration},
    record_pass, state,
};
use crate::{
    cluster::{Cluster, Kind},
    config::Settings,
    feed::{self, Failure, FeedState},
    gate::Blocked,
    model::{Key, ResizeSupport},
    plan::resize::{self, Action, Facts, Hold, UpdaterState, Verdict},
    state::Updates,
};

struct Updater {
    context: Term,
    registration: Registration,
    measurements: Measurements,
    memory: UpdaterState,
    resizing: Option<(ResizeSupport, Instant)>,
    evictions: Bucket,
    resizes: Bucket,
    reports: Reports,
    news_seen: u64,
    rescues: Rescues,
    /// When the rate limit next lets a waiting pod go.
    next_token: Option<Duration>,
    /// When a drain that is under way is next looked at.
    next_drain: Option<Duration>,
    leading_since: Timestamp,
}

pub async fn run(context: Term, registration: Registration) {
    let mut updater = Updater {
        memory: UpdaterState::recall(&context.store.snapshot()),
        context: context.clone(),
        registration,
        measurements: Measurements::default(),
        resizing: None,
        evictions: Bucket::default(),
        resizes: Bucket::default(),
        reports: Reports::new(context.clone()),
        news_seen: 0,
        rescues: Rescues::default(),
        next_token: None,
        next_drain: None,
        leading_since: Timestamp::now(),
    };
    // The first interval gives the API server time to take up the webhook's registration.
    let mut last = Instant::now();
    while let Some(settings) = context.next_pass(Some(last), |it| it.updater.interval, updater.wake()).await {
        let began = Instant::now();
        let is_due = began >= last + settings.updater.interval.duration();
        let is_waiting = updater.next_token.is_some()
            || updater.measurements.0.is_finished()
            || updater.memory.updates.demands().next().is_some();
        if is_due {
            last = began;
        }
        if let Err(state) = updater.pass(&settings, is_due || is_waiting).await {
            tracing::warn!(cause = %state, "changing no pod");
            // A measurement that is left uncollected would keep waking the updater.
            updater.measurements.0.collect().await;
        }
        if is_due {
            record_pass("updater", began.elapsed());
        }
    }
}

impl Updater {
    async fn wake(&self) {
        let wake_ups = self.memory.expects_wake_ups(Timestamp::now()).then_some(WAKE_UP_PAUSE);
        let token = async {
            match [self.next_token, self.next_drain, wake_ups].into_iter().flatten().min() {
                Some(wait) => sleep(wait).await,
                None => future::pending().await,
            }
        };
        let news = async {
            self.context.store.when(|cluster| cluster.updater_news() > self.news_seen).await;
            sleep(QUIET_SPELL).await;
        };
        let measured = async {
            self.measurements.0.until_finished().await;
            sleep(QUIET_SPELL).await;
        };
        tokio::select! {
            () = token => {}
            () = news => {}
            () = measured => {}
            () = self.rescues.until_due(&self.context.store) => {}
        }
    }

    /// Unless it `acts`, it only learns and rescues.
    async fn pass(&mut self, settings: &Settings, acts: bool) -> Result<(), FeedState> {
        let store = self.context.store.clone();
        (self.news_seen, self.next_token) = (store.snapshot().updater_news(), None);
        let crashing = self.rescues.take_due(&store.snapshot());
        store.live(Kind::CORE)?;
        // A drain goes first: its node is paid for while it waits.
        let began = Instant::now();
        self.next_drain = None;
        if store.snapshot().state().removals.draining().next().is_some() {
            let drained = self.drain(settings).await;
            self.next_drain = Some((5 * began.elapsed()).clamp(DRAIN_PAUSE, FRESH));
            drained?;
        }
        if acts || !(crashing.is_empty() || settings.dry_run) {
            let (cluster, verdicts) = self.decide(settings, (!acts).then_some(&crashing)).await?;
            if acts {
                self.memory.note_demands(&verdicts, Timestamp::now());
                block_in_place(|| self.reports.publish(settings, &verdicts));
            }
            self.rescues.follow_up(&verdicts);
            self.carry_out(&cluster, settings, &verdicts).await;
        } else {
            self.rescues.follow_up(&[]);
            block_in_place(|| self.memory.review(&store.snapshot(), settings, Timestamp::now()));
        }
        let (cluster, updates) = (store.snapshot(), self.memory.updates.within(ROOM_FOR_STATE));
        self.reports.publish_counts(&cluster, settings);
        self.reports.announce_refusals(&cluster, &updates);
        if *cluster.updates() != updates {
            state::publish(&self.context, cluster.own_namespace(), Updates::KEY, &updates).await;
        }
        if !settings.dry_run {
            for pod in block_in_place(|| self.memory.pods_to_touch(&cluster, settings, Timestamp::now())) {
                calls::wake_controller(&self.context.client, &pod).await;
            }
        }
        Ok(())
    }

    /// Plans for the best case, and again if the plan rests on something that turns out otherwise.
    /// With `only_rescues`, it plans only the rescues of those VPAs.
    async fn decide(
        &mut self,
        settings: &Settings,
        only_rescues: Option<&BTreeSet<Key>>,
    ) -> Result<(Cluster, Vec<Verdict>), FeedState> {
        let limit = settings.updater.rate_limit;
        let mut facts = Facts {
            resizing: self.resizing().await,
            evictions: self.evictions.available(limit),
            resizes: self.resizes.available(limit),
            ..Facts::default()
        };
        let (mut is_probed, mut is_confirmed) = (false, settings.dry_run);
        loop {
            let (cluster, verdicts) =
                decide(if only_rescues.is_some() { "updater_rescues" } else { "updater" }, || {
                    let now = Timestamp::now();
                    let cluster = self.memory.review(&self.context.store.snapshot(), settings, now);
                    let verdicts = match only_rescues {
                        Some(vpas) => resize::plan_rescues(&cluster, settings, &facts, vpas, now),
                        None => resize::plan(&cluster, settings, &facts, now),
                    };
                    (cluster, verdicts)
                });
            if facts.memory_in_use.is_none()
                && let Some(samples) =
                    self.measurements.needed_by(&self.context, &cluster, settings, &verdicts).await
            {
                facts.measure(&samples, Timestamp::now());
                continue;
            }
            if !is_confirmed && verdicts.iter().any(|it| it.decision.is_ok()) {
                is_confirmed = true;
                if self.rule_out_a_hang().await? {
                    continue;
                }
            }
            let needs_webhook =
                |it: &Verdict| it.decision.as_ref().map_or_else(Hold::is_demand, |it| it.patch().is_none());
            if !is_probed && verdicts.iter().any(needs_webhook) {
                let began = Instant::now();
                facts.webhook = probe::before_eviction(&self.context, &self.registration).await;
                is_probed = true;
                if facts.webhook.is_err() || began.elapsed() > QUIET_SPELL {
                    continue;
                }
            }
            return Ok((cluster, verdicts));
        }
    }

    async fn rule_out_a_hang(&self) -> Result<bool, FeedState> {
        self.context.store.rule_out_a_hang(Kind::CORE).await
    }

    /// An upgrade can change the answer. If there is none the last stands, or else the best case:
    /// a failed resize costs less than a needless eviction.
    async fn resizing(&mut self) -> ResizeSupport {
        if self.resizing.is_none_or(|(_, asked)| asked.elapsed() >= DISCOVERY_LIFE) {
            match feed::resize_support(&self.context.client).await {
                Ok(support) => self.resizing = Some((support, Instant::now())),
                Err(error) => tracing::warn!(%error, "cannot discover whether pods can be resized"),
            }
        }
        self.resizing.map(|(support, _)| support).unwrap_or_default()
    }

    /// Disruptions go first, while the plan is fresh. What is left when it has grown stale, or when
    /// the API server is in trouble, waits for the next.
    async fn carry_out(&mut self, cluster: &Cluster, settings: &Settings, verdicts: &[Verdict]) {
        let mut actions: Vec<_> =
            verdicts.iter().filter_map(|it| Some((it, it.decision.as_ref().ok()?))).collect();
        actions.sort_by_key(|(_, action)| !action.disrupts());
        let began = Instant::now();
        for (verdict, action) in actions {
            let shelf_life =
                if action.disrupts() { FRESH } else { settings.updater.interval.duration().max(FRESH) };
            if settings.dry_run {
                self.reports.dry_run(verdict, action);
            } else if began.elapsed() < shelf_life
                && !self.context.stopping.is_cancelled()
                && self.context.still_has(settings)
                && !self.memory.is_refused(&verdict.vpa, action)
                && self.act(cluster, verdict, action).await.is_err()
            {
                break;
            }
        }
        if !settings.dry_run
            && verdicts.iter().any(|it| matches!(it.decision, Err(Hold::Gate(Blocked::RateLimit))))
        {
            self.next_token = Some(pace::wait(settings.updater.rate_limit));
        }
    }

    /// Fails if the fault is the API server's.
    async fn act(&mut self, cluster: &Cluster, verdict: &Verdict, action: &Action) -> Result<(), ()> {
        let Verdict { pod, vpa, .. } = verdict;
        let result = match action.patch() {
            Some(patch) => {
                self.resizes.spend();
                calls::resize(&self.context.client, pod, action, patch).await
            }
            None => {
                self.evictions.spend();
                evict(&self.context.client, pod, None).await
            }
        };
        self.reports.outcome(verdict, action, &result);
        let now = Timestamp::now();
        match &result {
            Err(Failure::Refused { code: 404 | 409, .. }) => {}
            Err(Failure::Refused { code: code @ 400..500, message }) => {
                self.memory.note_refusal(verdict, action, (*code, message), now)
            }
            Err(Failure::Refused { code: 500, .. }) => {}
            Ok(()) | Err(_) => self.memory.note_done(cluster, vpa, pod, action, now),
        }
        result.or_else(|failure| {
            matches!(failure, Failure::Refused { code: ..=500, .. }).then_some(()).ok_or(())
        })
    }
}

const QUIET_SPELL: Duration = Duration::from_millis(500);
const DRAIN_PAUSE: Duration = Duration::from_secs(1);
const WAKE_UP_PAUSE: Duration = Duration::from_secs(3);
const FRESH: Duration = Duration::from_secs(10);
const DISCOVERY_LIFE: Duration = Duration::from_mins(10);
/// A ConfigMap holds 1 MiB, and the scaler needs its part.
const ROOM_FOR_STATE: usize = 384 << 10;
