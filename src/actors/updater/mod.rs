//! Asks the planner which pods to resize or evict, and makes those API calls.

mod calls;
mod measurements;
mod reports;
mod rescues;
mod surges;

use std::{future, time::Duration};

use jiff::Timestamp;
use tokio::{
    task::block_in_place,
    time::{Instant, sleep},
};

use self::{measurements::Measurements, reports::Reports, rescues::Rescues};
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
        Facts, Inputs, Outcome, Plan, PodEffect, PodEffects, PodScope, StrayPod, Task, WebhookProbe,
        WorkCounters, resize::SkipReason,
    },
};

struct Updater {
    context: LeaderContext,
    planner: SharedPlanner,
    registration: RegistrationStatus,
    measurements: Measurements,
    /// Whether the API server can resize pods in place, and when that was discovered.
    resize_support: Option<(ResizeSupport, Instant)>,
    reports: Reports,
    rescues: Rescues,
    /// The planner's work counters at the start of the last pass.
    counters_seen: WorkCounters,
    /// The cache's count of refused pod creations at the start of the last pass.
    refusals_seen: u64,
    /// The delay before an extra pass, if a drain, the rate limit or a controller in back-off needs one.
    next_pass_in: Option<Duration>,
    is_rate_limited: bool,
}

pub async fn run(context: LeaderContext, planner: SharedPlanner, registration: RegistrationStatus) {
    let mut updater = Updater {
        context: context.clone(),
        planner,
        registration,
        measurements: Measurements::default(),
        resize_support: None,
        reports: Reports::new(context.clone()),
        rescues: Rescues::default(),
        counters_seen: WorkCounters::default(),
        refusals_seen: 0,
        next_pass_in: None,
        is_rate_limited: false,
    };
    // Waiting one interval before the first full pass gives the API server time to load the webhook's registration.
    let mut last = Instant::now();
    while let Some(settings) =
        context.next_pass(Some(last), |settings| settings.updater.interval, updater.wake()).await
    {
        let began = Instant::now();
        let is_due = began >= last + settings.updater.interval.duration();
        if is_due {
            last = began;
        }
        if let Err(state) = updater.pass(&settings, is_due).await {
            tracing::warn!(cause = %state, "changing no pod");
        }
        updater.next_pass_in = updater.next_pass_in(&settings, began.elapsed()).await;
        if is_due {
            record_pass("updater", began.elapsed());
        }
    }
    if let Some(settings) = context.settings() {
        updater.abandon_surges(&settings).await;
    }
}

impl Updater {
    /// Completes when there is a reason for a pass before the interval is over.
    async fn wake(&self) {
        let timer = async {
            match self.next_pass_in {
                Some(wait) => sleep(wait).await,
                None => future::pending().await,
            }
        };
        let pod_counters =
            |counters: &WorkCounters| (counters.replacement_fits_changed, counters.removals_begun);
        let new_work = async {
            tokio::select! {
                _ = self.context.store.when(|cluster| cluster.refusal_count() > self.refusals_seen) => {}
                () = self.planner.until(|counters| pod_counters(counters) != pod_counters(&self.counters_seen)) => {}
                () = self.measurements.until_answered() => {}
            }
            sleep(DEBOUNCE).await;
        };
        tokio::select! {
            () = timer => {}
            () = new_work => {}
            () = self.rescues.until_due(&self.context.store) => {}
        }
    }

    async fn next_pass_in(&self, settings: &Settings, last_pass_duration: Duration) -> Option<Duration> {
        let token_interval =
            Duration::from_secs_f64(settings.updater.rate_limit.per_second.recip().clamp(1.0, 3600.0));
        let waits = self.planner.with(|planner| {
            let is_draining =
                planner.state().removals.under_way.values().any(|removal| removal.is_draining());
            [
                is_draining.then(|| (5 * last_pass_duration).clamp(MIN_DRAIN_PAUSE, MAX_DRAIN_PAUSE)),
                planner.expects_wake_ups(Timestamp::now()).then_some(WAKE_UP_PAUSE),
                planner.has_urgent_shrinks(Timestamp::now()).then_some(SHRINK_PAUSE),
                planner.has_surges(Timestamp::now()).then_some(SURGE_PAUSE),
                self.is_rate_limited.then_some(token_interval),
            ]
        });
        waits.await.into_iter().flatten().min()
    }

    /// Considers all pods if the interval is over (`is_due`) or a waiting pod may be able to proceed. Otherwise it
    /// handles only drains, surges, crashing pods, canaries and put-backs.
    async fn pass(&mut self, settings: &Settings, is_due: bool) -> Result<(), FeedState> {
        let (store, counters) = (self.context.store.clone(), self.planner.work_counters());
        let are_pods_waiting = std::mem::take(&mut self.is_rate_limited)
            | self.measurements.collect().await
            | (counters.replacement_fits_changed != self.counters_seen.replacement_fits_changed);
        (self.counters_seen, self.refusals_seen) = (counters, store.snapshot().refusal_count());
        let crashing = self.rescues.take_due(&store.snapshot());
        store.live(Kind::CORE)?;
        let scope =
            if is_due || are_pods_waiting { PodScope::AllPods } else { PodScope::CrashingPods(&crashing) };
        let Plan { pods, pod_effects, shrink_notices, .. } = self.plan(settings, scope).await?;
        if !shrink_notices.is_empty() {
            // A put-back that a new leader did not know of would be shrunk again.
            self.planner.save(&self.context).await;
            shrink_notices.iter().for_each(|notice| self.reports.report_shrink(notice));
        }
        if let PodScope::AllPods = scope {
            block_in_place(|| self.reports.publish(settings, &pods));
        }
        self.rescues.retain_waiting(&pods);
        self.is_rate_limited = !settings.dry_run
            && pods
                .iter()
                .any(|verdict| matches!(verdict.decision, Err(SkipReason::Gate(Blocked::RateLimit))));
        match scope {
            PodScope::AllPods => self.context.decisions.record_pods(pods),
            PodScope::CrashingPods(_) => drop(pods),
        }
        self.carry_out(settings, pod_effects).await;
        self.reports.publish_counts(&store.snapshot(), settings);
        self.planner
            .with(|planner| {
                self.reports.announce_refusals(&store.snapshot(), &planner.state().updates);
                self.context.gauges.set("plimsoll_canaries", planner.canaries().count() as f64);
            })
            .await;
        self.planner.save(&self.context).await;
        Ok(())
    }

    /// Steps the planner repeatedly, and runs the checks that it asks for in between. The planner asks for each check
    /// at most once.
    async fn plan(&mut self, settings: &Settings, scope: PodScope<'_>) -> Result<Plan, FeedState> {
        let mut facts = Facts { resizing: self.resize_support().await, ..Facts::unchecked() };
        let label = if let PodScope::AllPods = scope { "updater" } else { "updater_rescues" };
        loop {
            let cluster = self.context.store.snapshot();
            let plan = self.planner.step(label, &cluster, settings, &facts, Task::UpdatePods(scope)).await;
            if plan.missing_facts.is_empty() {
                return Ok(plan);
            }
            // Drop the rest of the plan before the slow checks.
            let Plan { missing_facts, .. } = { plan };
            if !missing_facts.usage.is_empty() {
                let samples = self.measurements.read(&self.context, settings, missing_facts.usage).await;
                facts.measure(&samples.unwrap_or_default(), Timestamp::now());
            }
            if missing_facts.watches {
                self.context.store.reconnect_silent_watches(Kind::CORE).await?;
                facts.are_watches_checked = true;
            }
            if missing_facts.webhook {
                let outcome = probe::before_eviction(&self.context, &self.registration).await;
                facts.webhook = outcome.map_or_else(
                    |cause| WebhookProbe::Failed(cause.to_string().into()),
                    |()| WebhookProbe::Passed,
                );
            }
        }
    }

    /// Repeats the discovery periodically, because a cluster upgrade can change the answer. If discovery fails, the
    /// last answer is used. With no answer at all, full support is assumed, because a failed resize costs less than a
    /// needless eviction.
    async fn resize_support(&mut self) -> ResizeSupport {
        if self.resize_support.is_none_or(|(_, asked)| asked.elapsed() >= DISCOVERY_INTERVAL) {
            match feed::resize_support(&self.context.client).await {
                Ok(support) => self.resize_support = Some((support, Instant::now())),
                Err(error) => tracing::warn!(%error, "cannot discover whether pods can be resized"),
            }
        }
        self.resize_support.map(|(support, _)| support).unwrap_or_default()
    }

    async fn carry_out(&mut self, settings: &Settings, mut effects: PodEffects) {
        let Self { context, planner, reports, .. } = self;
        while let Some(effect) =
            planner.with(|planner| planner.next_pod_effect(&mut effects, settings, Timestamp::now())).await
            && !context.stopping.is_cancelled()
            && context.settings_are_current(settings)
        {
            let result = calls::apply(&context.client, &effect, settings).await;
            let outcome = outcome_of(&result);
            planner
                .with(|planner| planner.record_pod_effect(&mut effects, &effect, outcome, Timestamp::now()))
                .await;
            reports.report_outcome(&effect, outcome, result.as_ref().err());
        }
    }

    async fn abandon_surges(&mut self, settings: &Settings) {
        let (cluster, facts) = (&self.context.store.snapshot(), &Facts::unchecked());
        let inputs = Inputs { cluster, settings, facts, now: Timestamp::now() };
        let effects = self.planner.with(|planner| planner.abandon_surges(inputs)).await;
        // An eviction needs checks for which there is no time left.
        for effect in
            effects.iter().filter(|effect| matches!(effect, PodEffect::UndoSurge(_, StrayPod::Relabel(_), _)))
        {
            let result = calls::apply(&self.context.client, effect, settings).await;
            self.reports.report_outcome(effect, outcome_of(&result), result.as_ref().err());
        }
        if !effects.is_empty() {
            self.planner.save(&self.context).await;
        }
    }
}

fn outcome_of(result: &Result<(), ApiError>) -> Outcome<'_> {
    match result {
        Ok(()) => Outcome::Done,
        Err(ApiError::Refused { code, message }) => Outcome::of_failure(*code, message),
        Err(_) => Outcome::Unknown,
    }
}

const DEBOUNCE: Duration = Duration::from_millis(500);
const MIN_DRAIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_DRAIN_PAUSE: Duration = Duration::from_secs(10);
const WAKE_UP_PAUSE: Duration = Duration::from_secs(3);
const SURGE_PAUSE: Duration = Duration::from_secs(2);
const SHRINK_PAUSE: Duration = Duration::from_secs(2);
const DISCOVERY_INTERVAL: Duration = Duration::from_mins(10);
