//! Samples usage, writes each VPA's status when it changes, and keeps the history in checkpoints.

mod checkpoints;
mod statuses;

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use tokio::{
    task::block_in_place,
    time::{Instant, sleep, sleep_until},
};

use self::checkpoints::Checkpoints;
use super::{Context, record_pass};
use crate::{
    config::{RecommenderSettings, Settings},
    feed::Failure,
    model::PodUsage,
    recommend::Histories,
    usage::metrics_api,
};

struct Recommender {
    context: Context,
    histories: Histories,
    /// `None` until they have been read. A status from less history than is stored would be false.
    checkpoints: Option<Checkpoints>,
    last_sampled: Option<Instant>,
    metrics_failure: Option<String>,
    /// The count of the cache's journal of kills at the last pass.
    kills_seen: u64,
}

pub async fn run(context: Context) {
    let mut this = Recommender {
        context: context.clone(),
        histories: Histories::default(),
        checkpoints: None,
        last_sampled: None,
        metrics_failure: None,
        kills_seen: 0,
    };
    while let Some(settings) =
        context.next_pass(this.last_sampled, |it| it.recommender.interval, this.next_kill()).await
    {
        context.stopping.run_until_cancelled(this.pass(&settings)).await;
    }
    if let (Some(settings), Some(checkpoints)) = (context.settings(), &mut this.checkpoints) {
        this.histories.observe_kills(
            &context.store.snapshot(),
            &settings.recommender,
            this.kills_seen,
            Timestamp::now(),
        );
        let unsaved = this.histories.unsaved();
        checkpoints.save(&context, &settings.recommender, &mut this.histories, unsaved).await;
    }
}

impl Recommender {
    async fn next_kill(&self) {
        self.context.store.when(|cluster| cluster.kills().count() > self.kills_seen).await;
        // A storm of kills then costs a pass a second.
        sleep(Duration::from_secs(1)).await;
    }

    /// Between intervals, a pass takes no samples and refreshes only the VPAs that had a kill.
    async fn pass(&mut self, settings: &Settings) {
        let (began, tuning) = (Instant::now(), &settings.recommender);
        if self.checkpoints.is_none() {
            return self.load(settings).await;
        }
        let is_due = self.last_sampled.is_none_or(|last| began >= last + tuning.interval.duration());
        let usage = if is_due { Some(self.sample(began).await) } else { None };

        let (cluster, now) = (self.context.store.snapshot(), Timestamp::now());
        let changed = block_in_place(|| {
            // Kills come first, while the peaks of pods that have just gone are still known.
            let killed = self.histories.observe_kills(&cluster, tuning, self.kills_seen, now);
            self.kills_seen = cluster.kills().count();
            usage.into_iter().for_each(|usage| self.histories.observe(&cluster, tuning, &usage, now));
            let vpas = cluster.vpas().filter(|vpa| is_due || killed.contains(&vpa.key));
            let status_of =
                |vpa: &_| self.histories.status(&cluster, tuning, vpa, self.metrics_failure.as_deref(), now);
            statuses::changed(&self.context, &cluster, settings, vpas, status_of, now)
        });
        drop(cluster);
        statuses::write_all(&self.context, tuning, changed).await;
        if let Some(checkpoints) = &mut self.checkpoints {
            checkpoints.maintain(&self.context, tuning, &mut self.histories).await;
        }
        record_pass("recommender", began.elapsed());
    }

    async fn load(&mut self, settings: &Settings) {
        let mut checkpoints = Checkpoints::default();
        match checkpoints.load(&self.context, &settings.recommender, &mut self.histories).await {
            Ok(()) => self.checkpoints = Some(checkpoints),
            Err(error) => {
                let mend = if error.is(404) { "; run `kubectl apply -f manifests/crds/`" } else { "" };
                tracing::error!("recommending nothing until the checkpoints can be read: {error}{mend}");
                sleep(Duration::from_secs(2)).await;
            }
        }
    }

    async fn sample(&mut self, now: Instant) -> Vec<PodUsage> {
        self.last_sampled = Some(now);
        let read = metrics_api::pod_usage(&self.context.client).await.map_err(Failure::from);
        self.metrics_failure = read.as_ref().err().map(Failure::to_string);
        metrics::gauge!("plimsoll_metrics_api_up").set(u8::from(read.is_ok()));
        read.inspect_err(
            |error| tracing::warn!(%error, "cannot read metrics.k8s.io; check that metrics-server runs"),
        )
        .unwrap_or_default()
    }
}

/// Lets writes through at the set pace, except when the daemon is stopping.
fn paced<T>(
    context: &Context,
    settings: &RecommenderSettings,
    writes: Vec<T>,
) -> impl Stream<Item = T> + use<T> {
    let gap = if context.stopping.is_cancelled() {
        Duration::ZERO
    } else {
        Duration::from_secs(1) / settings.writes_per_second.get()
    };
    let mut next = Instant::now();
    stream::iter(writes).then(move |write| {
        // A slow server earns no more than a second's burst afterwards.
        let turn = next.max(Instant::now().checked_sub(Duration::from_secs(1)).unwrap_or(next));
        next = turn + gap;
        async move {
            sleep_until(turn).await;
            write
        }
    })
}
