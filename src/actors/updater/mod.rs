//! Asks the planner what to do with pods, and makes its resizes and evictions.

mod calls;
mod measurements;
mod reports;
mod rescues;

use std::{future, time::Duration};

use jiff::Timestamp;
use tokio::{
    task::block_in_place,
    time::{Instant, sleep},
};

pub use self::measurements::Measurements;
use self::{reports::Reports, rescues::Rescues};
use super::{
    LeaderContext,
    planner::SharedPlanner,
    probe::{self, RegistrationStatus},
    record_pass,
};
use crate::{
    cluster::Kind,
    config::Settings,
    feed::{self, ApiError, FeedState},
    gate::Blocked,
    model::ResizeSupport,
    plan::{
        Facts, Outcome, Plan, PodEffects, PodScope, Task, WebhookProbe, WorkCounters, resize::SkipReason,
    },
};

struct Updater {
    context: LeaderContext,
    planner: SharedPlanner,
    registration: RegistrationStatus,
    measurements: Measurements,
    resizing: Option<(ResizeSupport, Instant)>,
    reports: Reports,
    rescues: Rescues,
    /// As of the start of the last pass.
    news_seen: WorkCounters,
    refusals_seen: u64,
    /// When a drain, the rate limit or a sleeping controller next calls for a pass.
    next_look: Option<Duration>,
    is_rate_limited: bool,
}

pub async fn run(context: LeaderContext, planner: SharedPlanner, registration: RegistrationStatus) {
    let mut updater = Updater {
        context: context.clone(),
        planner,
        registration,
        measurements: Measurements::default(),
        resizing: None,
        reports: Reports::new(context.clone()),
        rescues: Rescues::default(),
        news_seen: WorkCounters::default(),
        refusals_seen: 0,
        next_look: None,
        is_rate_limited: false,
    };
    // The first interval gives the API server time to take up the webhook's registration.
    let mut last = Instant::now();
    while let Some(settings) = context.next_pass(Some(last), |it| it.updater.interval, updater.wake()).await {
        let began = Instant::now();
        let is_due = began >= last + settings.updater.interval.duration();
        if is_due {
            last = began;
        }
        if let Err(state) = updater.pass(&settings, is_due).await {
            tracing::warn!(cause = %state, "changing no pod");
        }
        updater.next_look = updater.next_look(&settings, began.elapsed()).await;
        if is_due {
            record_pass("updater", began.elapsed());
        }
    }
}

impl Updater {
    async fn wake(&self) {
        let timer = async {
            match self.next_look {
                Some(wait) => sleep(wait).await,
                None => future::pending().await,
            }
        };
        let for_pods = |news: &WorkCounters| (news.replacement_fits_changed, news.removals_begun);
        let news = async {
            tokio::select! {
                _ = self.context.store.when(|cluster| cluster.refusal_count() > self.refusals_seen) => {}
                () = self.planner.until(|news| for_pods(news) != for_pods(&self.news_seen)) => {}
                () = self.measurements.until_answered() => {}
            }
            sleep(QUIET_SPELL).await;
        };
        tokio::select! {
            () = timer => {}
            () = news => {}
            () = self.rescues.until_due(&self.context.store) => {}
        }
    }

    async fn next_look(&self, settings: &Settings, last_pass: Duration) -> Option<Duration> {
        let token =
            Duration::from_secs_f64(settings.updater.rate_limit.per_second.recip().clamp(1.0, 3600.0));
        let waits = self.planner.with(|planner| {
            let is_draining =
                planner.state().removals.under_way.values().any(|removal| removal.is_draining());
            [
                is_draining.then(|| (5 * last_pass).clamp(SHORTEST_DRAIN_PAUSE, LONGEST_DRAIN_PAUSE)),
                planner.expects_wake_ups(Timestamp::now()).then_some(WAKE_UP_PAUSE),
                self.is_rate_limited.then_some(token),
            ]
        });
        waits.await.into_iter().flatten().min()
    }

    async fn pass(&mut self, settings: &Settings, is_due: bool) -> Result<(), FeedState> {
        let (store, news) = (self.context.store.clone(), self.planner.news());
        let are_pods_waiting = std::mem::take(&mut self.is_rate_limited)
            | self.measurements.collect().await
            | (news.replacement_fits_changed != self.news_seen.replacement_fits_changed);
        (self.news_seen, self.refusals_seen) = (news, store.snapshot().refusal_count());
        let crashing = self.rescues.take_due(&store.snapshot());
        store.live(Kind::CORE)?;
        let scope = if is_due || are_pods_waiting { PodScope::AllPods } else { PodScope::Rescues(&crashing) };
        let Plan { pods, pod_effects, .. } = self.plan(settings, scope).await?;
        if let PodScope::AllPods = scope {
            block_in_place(|| self.reports.publish(settings, &pods));
        }
        self.rescues.follow_up(&pods);
        self.is_rate_limited = !settings.dry_run
            && pods.iter().any(|it| matches!(it.decision, Err(SkipReason::Gate(Blocked::RateLimit))));
        drop(pods);
        self.carry_out(settings, pod_effects).await;
        self.reports.publish_counts(&store.snapshot(), settings);
        self.planner
            .with(|planner| self.reports.announce_refusals(&store.snapshot(), &planner.state().updates))
            .await;
        self.planner.save(&self.context).await;
        Ok(())
    }

    /// Steps until the planner has all the facts that it asks for. It asks for each at most once.
    async fn plan(&mut self, settings: &Settings, scope: PodScope<'_>) -> Result<Plan, FeedState> {
        let mut facts = Facts { resizing: self.resizing().await, ..Facts::unchecked() };
        let label = if let PodScope::AllPods = scope { "updater" } else { "updater_rescues" };
        loop {
            let cluster = self.context.store.snapshot();
            let plan = self.planner.step(label, &cluster, settings, &facts, Task::UpdatePods(scope)).await;
            if plan.checks.is_empty() {
                return Ok(plan);
            }
            let Plan { checks, .. } = { plan };
            if !checks.usage.is_empty() {
                let samples = self.measurements.read(&self.context, settings, checks.usage).await;
                facts.measure(&samples.unwrap_or_default(), Timestamp::now());
            }
            if checks.watches {
                self.context.store.rule_out_a_hang(Kind::CORE).await?;
                facts.are_watches_checked = true;
            }
            if checks.webhook {
                let outcome = probe::before_eviction(&self.context, &self.registration).await;
                facts.webhook = outcome.map_or_else(
                    |cause| WebhookProbe::Failed(cause.to_string().into()),
                    |()| WebhookProbe::Passed,
                );
            }
        }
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

    async fn carry_out(&mut self, settings: &Settings, mut effects: PodEffects) {
        let Self { context, planner, reports, .. } = self;
        while let Some(effect) =
            planner.with(|it| it.next_pod_effect(&mut effects, settings, Timestamp::now())).await
            && !context.stopping.is_cancelled()
            && context.still_has(settings)
        {
            let result = calls::make(&context.client, &effect, settings).await;
            let outcome = match &result {
                Ok(()) => Outcome::Done,
                Err(ApiError::Refused { code, message }) => Outcome::of_failure(*code, message),
                Err(_) => Outcome::Unknown,
            };
            planner.with(|it| it.record_pod_effect(&mut effects, &effect, outcome, Timestamp::now())).await;
            reports.outcome(&effect, outcome, result.as_ref().err());
        }
    }
}

const QUIET_SPELL: Duration = Duration::from_millis(500);
const SHORTEST_DRAIN_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_DRAIN_PAUSE: Duration = Duration::from_secs(10);
const WAKE_UP_PAUSE: Duration = Duration::from_secs(3);
const DISCOVERY_LIFE: Duration = Duration::from_mins(10);
