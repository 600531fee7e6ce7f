//! Samples usage, writes each VPA's status when it changes, and keeps the history in checkpoints.
//!
//! A full pass runs every interval. In between, a short pass handles only the VPAs for which something changed: the VPA
//! was edited, a pod was added or removed, a container was OOM-killed or is starved of CPU, or a backfill finished.

pub mod backfills;
mod checkpoints;
mod sampler;
pub mod statuses;

use std::{
    collections::{BTreeMap, BTreeSet},
    future, mem,
    sync::Arc,
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until},
};

use self::{backfills::Backfills, checkpoints::Checkpoints, sampler::Sampler};
use super::{ActorContext, LeaderContext, decide, record_pass, signals::Observations};
use crate::{
    api::{Condition, Vpa},
    cluster::Cluster,
    config::{RecommenderSettings, Settings},
    model::{Key, PodUsage},
    recommend::{self, Freshness, Histories},
    sizing::Sizer,
    usage::Reading,
};

struct Recommender {
    context: LeaderContext,
    /// `None` until the checkpoints have been read. No status is written before then, because it would ignore the
    /// stored history.
    checkpoints: Option<Checkpoints>,
    /// The VPAs whose checkpoints have been read, and for which plimsoll has been the recommender ever since.
    loaded_for: BTreeSet<Key>,
    backfills: Backfills,
    /// When the last read of all usage began. A full pass runs when that read finishes.
    last_reading: Option<Instant>,
    sampler: Sampler,
    observations: Observations,
    /// The reading of the last full pass, without its samples. It is kept to report its failures.
    reading: Reading,
    /// Whether any read of all usage has finished yet.
    has_read_all: bool,
    /// How many entries of the cache's `kills` and `dirty_vpas` journals have been read.
    kills_seen: u64,
    dirty_seen: u64,
    /// VPAs to check again soon: they have no sample yet, their checkpoints could not be read, or their status write
    /// hit a conflict.
    to_recheck: BTreeSet<Key>,
    /// Whether the upstream VPA is running, in which case plimsoll writes no status and no checkpoint.
    is_standing_by: bool,
}

/// The caller owns `histories`, so that they survive when an outage makes the leader lose its Lease and then regain it.
/// The dashboard may read them between passes.
pub async fn run(context: LeaderContext, histories: Arc<Mutex<Histories>>, observations: Observations) {
    let mut recommender = Recommender {
        context: context.clone(),
        checkpoints: None,
        loaded_for: BTreeSet::new(),
        backfills: Backfills::default(),
        last_reading: None,
        sampler: Sampler::default(),
        observations,
        reading: Reading::default(),
        has_read_all: false,
        kills_seen: 0,
        dirty_seen: 0,
        to_recheck: BTreeSet::new(),
        is_standing_by: false,
    };
    while let Some(settings) = context
        .next_pass(recommender.last_reading, |settings| settings.recommender.interval, recommender.wake())
        .await
    {
        let histories = &mut histories.lock().await;
        context.stopping.run_until_cancelled(recommender.pass(&settings, histories)).await;
    }
    let (histories, cluster, now) = (&mut histories.lock().await, context.store.snapshot(), Timestamp::now());
    if let (Some(settings), Some(checkpoints)) = (context.settings(), &mut recommender.checkpoints)
        && cluster.upstream(&settings, now).is_none()
    {
        histories.observe_kills(&cluster, &settings, recommender.kills_seen, now);
        checkpoints.flush(&context, &settings, histories).await;
        let cluster = context.store.snapshot();
        let writes = cluster.vpas().filter(|vpa| settings.recommends_for(vpa));
        let writes = writes.filter_map(|vpa| {
            Some(statuses::Write::of_status(vpa, &vpa.status.without_fetching_history(now)?))
        });
        statuses::write_all(&context, &settings.recommender, writes.collect()).await;
    }
}

impl Recommender {
    /// Completes when there is a reason for a pass before the interval is over.
    async fn wake(&self) {
        let has_changes = |cluster: &Cluster| {
            cluster.kills().count() > self.kills_seen || cluster.dirty_vpas().count() > self.dirty_seen
        };
        let recheck = async {
            if self.to_recheck.is_empty() && !self.is_standing_by {
                future::pending().await
            } else {
                sleep(RECHECK_INTERVAL).await
            }
        };
        tokio::select! {
            _ = self.context.store.when(has_changes) => {}
            () = self.backfills.until_one_finishes() => {}
            () = self.sampler.until_one_finishes() => {}
            () = self.observations.until_one_is_urgent() => {}
            () = recheck => {}
        }
        // This limits a burst of changes to one pass a second.
        sleep(Duration::from_secs(1)).await;
    }

    async fn pass(&mut self, settings: &Arc<Settings>, histories: &mut Histories) {
        self.check_upstream(settings);
        if self.checkpoints.is_none() {
            return self.load_checkpoints(settings, histories).await;
        }
        let (began, interval) = (Instant::now(), settings.recommender.interval.duration());
        if self.last_reading.is_none_or(|last| began >= last + interval) {
            self.last_reading = Some(began);
            self.sampler.read_all(&self.context, settings).await;
        }
        let mut dirty = mem::take(&mut self.to_recheck);
        let cluster = self.context.store.snapshot();
        dirty.extend(cluster.dirty_vpas().since(self.dirty_seen).cloned());
        self.dirty_seen = cluster.dirty_vpas().count();
        let reading = self.sampler.collect_all().await;
        let is_full = reading.is_some();
        let mut samples = reading.map(|reading| self.take_samples(reading)).unwrap_or_default();
        if !is_full && self.has_read_all {
            let now = Timestamp::now();
            let awaits_sample = |key: &&Key| {
                let vpa = cluster.vpa(key).filter(|vpa| settings.recommends_for(vpa));
                vpa.is_some_and(|vpa| histories.awaits_first_sample(&cluster, vpa, now))
            };
            let waiting = dirty.iter().filter(awaits_sample).cloned().collect();
            self.sampler.read_early(&self.context, cluster.clone(), settings, waiting).await;
        }
        drop(cluster);
        samples.extend(self.sampler.collect_early().await);

        let cluster = self.context.store.snapshot();
        let not_loaded = self
            .load_checkpoints_of_new_vpas(&cluster, settings, histories, (!is_full).then_some(&dirty))
            .await;
        let now = Timestamp::now();
        let writes = decide(if is_full { "recommender" } else { "recommender_news" }, || {
            // OOM kills are recorded first, while the peak usage of pods that were just deleted is still known.
            let killed =
                BTreeSet::from_iter(histories.observe_kills(&cluster, settings, self.kills_seen, now));
            dirty.extend(killed.iter().cloned());
            self.kills_seen = cluster.kills().count();
            histories.observe(&cluster, settings, &samples, now);
            dirty.extend(histories.observe_signals(&cluster, settings, &self.observations.take(), now));
            dirty.extend(self.backfills.collect(settings, histories, now));
            let (sizer, upstream) = (Sizer::new(&cluster, settings), cluster.upstream(settings, now));
            self.is_standing_by |= upstream.is_some();
            let vpas: Vec<_> = if is_full {
                self.backfills.allow_retries();
                cluster.vpas().collect()
            } else {
                let vpas = dirty.iter().filter_map(|vpa| cluster.vpa(vpa));
                // Before the first full read, a status would wrongly report that there are no samples. Only an OOM kill
                // is urgent enough to publish that early.
                vpas.filter(|vpa| self.has_read_all || killed.contains(&vpa.key)).collect()
            };
            let (mut writes, mut sampled_pods) =
                (Vec::new(), BTreeMap::from(Freshness::NAMES.map(|name| (name, 0.0))));
            // All the work on a VPA is done together, while its pods are in the processor's cache.
            for vpa in vpas {
                let is_ours = settings.recommends_for(vpa);
                if is_full {
                    histories.expire(&cluster, settings, vpa, now);
                }
                if is_full && is_ours {
                    for (_, freshness) in histories.freshness(&cluster, settings, vpa, now) {
                        *sampled_pods.entry(freshness.name()).or_default() += 1.0;
                    }
                }
                match &upstream {
                    _ if not_loaded.contains(&vpa.key) => {}
                    Some(upstream) if is_ours => {
                        self.context.events.normal(&**vpa, "UpstreamActive", upstream)
                    }
                    Some(_) => {}
                    None => {
                        writes.extend(self.plan_status_write(&cluster, settings, &sizer, histories, vpa, now))
                    }
                }
            }
            if is_full {
                histories.expire_orphans(&cluster, settings, now);
                let series =
                    sampled_pods.into_iter().map(|(name, count)| (vec![("sample", name.into())], count));
                self.context.gauges.set_all("plimsoll_sampled_pods", series);
            }
            writes
        });
        drop((cluster, samples));
        self.to_recheck.extend(not_loaded);
        self.to_recheck.extend(statuses::write_all(&self.context, &settings.recommender, writes).await);
        if let Some(checkpoints) = self.checkpoints.as_mut().filter(|_| !self.is_standing_by) {
            checkpoints.maintain(&self.context, settings, histories, is_full).await;
        }
        if is_full {
            record_pass("recommender", began.elapsed());
        }
    }

    /// The write that would bring the VPA up to date, if it needs one.
    fn plan_status_write(
        &mut self,
        cluster: &Cluster,
        settings: &Arc<Settings>,
        sizer: &Sizer,
        histories: &mut Histories,
        vpa: &Arc<Vpa>,
        now: Timestamp,
    ) -> Option<statuses::Write> {
        histories.recall_kills(cluster, settings, vpa, now);
        histories.update_limit_evidence(cluster, settings, vpa, now);
        if settings.recommends_for(vpa) {
            self.backfills.start(cluster, settings, histories, vpa, now);
            if histories.awaits_first_sample(cluster, vpa, now) {
                self.to_recheck.insert(vpa.key.clone());
            }
        }
        if !settings.namespaces.covers(&vpa.key.namespace) {
            return None;
        }
        let limit_evidence = histories.limit_evidence(cluster, settings, vpa, now);
        let mut next = Vpa { limit_evidence, ..Vpa::clone(vpa) };
        if settings.recommends_for(vpa) {
            let failure = self.reading.failure_in(&vpa.key.namespace);
            let latest = histories.status(cluster, settings, vpa, failure, now);
            let status = histories.worth_publishing(cluster, settings, &next, latest, now);
            next = sizer.with_status(&next, status, now);
        } else if let Some(capped) = sizer.capped(&next) {
            // Another recommender owns this VPA's status, so the cap is reported in an event.
            self.context.events.normal(&**vpa, Condition::CAPPED, capped.message);
        }
        if !settings.recommends_for(vpa) && has_had_time_for_a_status(vpa, settings, now) {
            for (reason, message) in recommend::misconfigurations(cluster, settings, vpa) {
                self.context.events.warning(&**vpa, reason, message);
            }
        }
        statuses::Write::between(vpa, &next, settings)
    }

    /// Stands by while the upstream VPA runs, although sampling continues. When the upstream VPA is gone, the
    /// checkpoints are read again first, because it may have updated them.
    fn check_upstream(&mut self, settings: &Settings) {
        let upstream = self.context.store.snapshot().upstream(settings, Timestamp::now());
        self.context.gauges.set("plimsoll_upstream_active", upstream.is_some());
        match (mem::replace(&mut self.is_standing_by, upstream.is_some()), upstream) {
            (false, Some(upstream)) => tracing::warn!("{upstream}"),
            (true, None) => {
                tracing::info!("the upstream VPA has gone; taking over");
                (self.checkpoints, self.last_reading) = (None, None);
            }
            _ => {}
        }
    }

    async fn load_checkpoints(&mut self, settings: &Settings, histories: &mut Histories) {
        let mut checkpoints = Checkpoints::default();
        let present = own_vpas(&self.context.store.snapshot(), settings);
        match checkpoints.load(&self.context, &settings.recommender, histories, None).await {
            Ok(()) => {
                inherit(&self.context.store.snapshot(), settings, histories, &present);
                (self.checkpoints, self.loaded_for) = (Some(checkpoints), present);
            }
            Err(error) => {
                let advice = if error.is(404) { "; run `kubectl apply -f manifests/crds/`" } else { "" };
                tracing::error!("recommending nothing until the checkpoints can be read: {error}{advice}");
                sleep(Duration::from_secs(2)).await;
            }
        }
    }

    /// Reads checkpoints for the VPAs that plimsoll has just become the recommender of. Such a VPA may already have
    /// checkpoints, from a backup or from another recommender. `candidates` limits which VPAs are considered. Returns
    /// the VPAs whose checkpoints could not be read.
    async fn load_checkpoints_of_new_vpas(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        histories: &mut Histories,
        candidates: Option<&BTreeSet<Key>>,
    ) -> BTreeSet<Key> {
        let is_ours = |key: &Key| cluster.vpa(key).is_some_and(|vpa| settings.recommends_for(vpa));
        let mut new_vpas = match candidates {
            Some(dirty) => dirty.iter().filter(|vpa| is_ours(vpa)).cloned().collect(),
            None => own_vpas(cluster, settings),
        };
        self.loaded_for.retain(is_ours);
        new_vpas.retain(|vpa| !self.loaded_for.contains(vpa));
        // Any checkpoints of a generated VPA are this daemon's own, and are in memory. Labelling many namespaces would
        // otherwise list all checkpoints again and again.
        let mut generated =
            new_vpas.extract_if(.., |key| cluster.vpa(key).is_some_and(|vpa| vpa.is_generated())).collect();
        inherit(cluster, settings, histories, &generated);
        self.loaded_for.append(&mut generated);
        if let (Some(checkpoints), Some(first), Some(last)) =
            (&mut self.checkpoints, new_vpas.first(), new_vpas.last())
        {
            let namespace = (first.namespace == last.namespace).then_some(&first.namespace);
            match checkpoints.load(&self.context, &settings.recommender, histories, namespace).await {
                Ok(()) => {
                    inherit(cluster, settings, histories, &new_vpas);
                    self.loaded_for.append(&mut new_vpas);
                }
                Err(error) => {
                    tracing::warn!(%error, "new VPAs get no status until the checkpoints can be read")
                }
            }
        }
        new_vpas
    }

    /// Returns the reading's samples, and keeps the rest of the reading to report its failures.
    fn take_samples(&mut self, reading: Reading) -> Vec<PodUsage> {
        (self.reading, self.has_read_all) = (reading, true);
        let failure = self.reading.failure();
        failure.inspect(|cause| tracing::warn!("{cause}"));
        self.context.gauges.set("plimsoll_metrics_api_up", failure.is_none());
        let is_error = if failure.is_some() { "true" } else { "false" };
        metrics::counter!("vpa_recommender_metric_server_responses", "is_error" => is_error).increment(1);
        mem::take(&mut self.reading.samples)
    }
}

fn inherit(cluster: &Cluster, settings: &Settings, histories: &mut Histories, vpas: &BTreeSet<Key>) {
    let now = Timestamp::now();
    vpas.iter()
        .filter_map(|key| cluster.vpa(key))
        .for_each(|vpa| histories.inherit(cluster, settings, vpa, now));
}

/// The VPAs for which plimsoll is the recommender.
fn own_vpas(cluster: &Cluster, settings: &Settings) -> BTreeSet<Key> {
    cluster.vpas().filter(|vpa| settings.recommends_for(vpa)).map(|vpa| vpa.key.clone()).collect()
}

fn has_had_time_for_a_status(vpa: &Vpa, settings: &Settings, now: Timestamp) -> bool {
    vpa.created.is_none_or(|created| {
        now.duration_since(created).as_secs() >= 3 * settings.recommender.interval.seconds()
    })
}

/// Yields the writes at the rate `writesPerSecond`, or without delay when the daemon is stopping.
pub(super) fn paced<T>(
    context: &ActorContext,
    settings: &RecommenderSettings,
    writes: Vec<T>,
) -> impl Stream<Item = T> + use<T> {
    let gap = if context.stopping.is_cancelled() {
        Duration::ZERO
    } else {
        Duration::from_secs(1) / settings.writes_per_second.get()
    };
    let mut next = Instant::now();
    // Waking up for each write would cost as much CPU as the write, so a few writes go together. Each of those takes a
    // connection, and so memory.
    let together = (settings.writes_per_second.get() as usize / 50).clamp(1, 4);
    stream::iter(writes).enumerate().then(move |(at, write)| {
        // After a slow response, at most one second's worth of writes is sent in a burst.
        let due = next.max(Instant::now().checked_sub(Duration::from_secs(1)).unwrap_or(next));
        next = due + gap;
        async move {
            if at % together == 0 {
                sleep_until(due).await;
            }
            write
        }
    })
}

const RECHECK_INTERVAL: Duration = Duration::from_secs(4);
