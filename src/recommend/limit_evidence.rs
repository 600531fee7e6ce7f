//! Gathers the memory peaks, OOM kills and restart loops that keep limits up, and publishes them together with the
//! evidence from `signals`, `guaranteed` and `raises`.
//!
//! plimsoll sets limits whichever recommender computes the requests, so this covers the VPAs of other recommenders
//! too. The evidence is stored only in an annotation on the VPA, which is merged back in after a restart.

use jiff::{SignedDuration, Timestamp};

use super::{
    ContainerHistory, Histories, classic::scale, guaranteed::Proof, signals::SignalsSeen, tuning::tuned,
};
use crate::{
    api::{ContainerEvidence, LimitEvidence, MemoryPeak, OomKill, Vpa},
    cluster::{Cluster, MemorySize, Originals},
    config::{RecommenderSettings, Settings},
    model::{Container, Name, Pod, PodSpec, Resource, Restart, RunState},
};

/// All the evidence for one VPA, sorted by container. [`Histories::limit_evidence`] selects the part to publish.
#[derive(Clone, Default)]
pub(super) struct AllEvidence(Vec<Entry>);

#[derive(Clone, Default)]
pub(super) struct Entry {
    pub evidence: ContainerEvidence,
    pub signals_seen: Option<Box<SignalsSeen>>,
    /// The sampled peaks that no later peak has reached, highest first, and at most one a day. When the highest
    /// expires, the next takes its place.
    peaks: Vec<MemoryPeak>,
}

impl Entry {
    pub fn note_peak_of(&mut self, at: Timestamp, least_limit: i64) {
        let mut peak = MemoryPeak { at, least_limit };
        while let Some(reached) = self.peaks.pop_if(|earlier| reaches(&peak, earlier)) {
            peak = MemoryPeak {
                at: peak.at.max(reached.at),
                least_limit: peak.least_limit.max(reached.least_limit),
            };
        }
        if self.peaks.last().is_none_or(|higher| peak.at.duration_since(higher.at).as_hours() >= 24) {
            self.peaks.reserve_exact(1);
            self.peaks.push(peak);
        }
    }

    /// Drops expired evidence, and returns whether any is left.
    fn expire(&mut self, settings: &RecommenderSettings, now: Timestamp) -> bool {
        let age = |at: Timestamp| now.duration_since(at).as_secs().saturating_abs();
        let has_expired = |at| age(at) >= settings.retention_seconds();
        let ContainerEvidence { peak, oom_kill, restart_loop, throttling, raises, .. } = &mut self.evidence;
        // By then the samples from after the throttling outweigh the earlier ones.
        throttling.take_if(|throttling| age(throttling.at) >= settings.cpu.half_life.seconds());
        *raises = raises.iter().copied().filter(|raise| !has_expired(raise.at)).collect();
        peak.take_if(|peak| has_expired(peak.at));
        oom_kill.take_if(|kill| has_expired(kill.at));
        restart_loop.take_if(|at| has_expired(*at));
        self.peaks.retain(|peak| !has_expired(peak.at));
        self.peaks.first().into_iter().for_each(|highest| add_peak(peak, *highest));
        peak.is_some()
            || oom_kill.is_some()
            || restart_loop.is_some()
            || throttling.is_some()
            || !raises.is_empty()
    }
}

impl AllEvidence {
    pub fn note_usage(
        &mut self,
        cluster: &Cluster,
        settings: &RecommenderSettings,
        pod: &Pod,
        container: &Name,
        at: Timestamp,
        bytes: i64,
    ) {
        let mut least_limit = with_margin(bytes, settings);
        let limit_in = |spec: &PodSpec| spec.container(container)?.limit(Resource::Memory);
        // Page cache can fill any limit, so the margin must not raise a limit beyond the current or the written
        // limit.
        if let Some(limit) = limit_in(pod.applied()).filter(|limit| *limit < least_limit) {
            let written = limit_in(&Originals::of(cluster, pod).restore(&pod.spec));
            least_limit = least_limit.min(limit.max(written.unwrap_or(0)));
        }
        self.entry(container).note_peak_of(at, least_limit);
    }

    pub fn note_kill(
        &mut self,
        settings: &RecommenderSettings,
        container: &Name,
        at: Timestamp,
        size: MemorySize,
    ) {
        let kill = OomKill {
            at,
            request: size.request.unwrap_or(0),
            limit: size.limit.unwrap_or(0),
            next_limit: size.limit.map_or(0, |limit| settings.oom_bump(limit)),
        };
        add_kill(&mut self.entry(container).evidence.oom_kill, kill);
    }

    fn note_restart_loops(&mut self, cluster: &Cluster, pod: &Pod, now: Timestamp) {
        for restart in pod.restarts.iter().filter(|restart| is_restart_loop(pod, restart, now)) {
            let written = Originals::of(cluster, pod).restore(&pod.spec);
            let sizes =
                pod.applied().container(&restart.container).zip(written.container(&restart.container));
            let is_lowered = |(applied, written): (&Container, &Container)| {
                Resource::ALL.into_iter().any(|resource| applied.limit(resource) < written.limit(resource))
            };
            if sizes.is_some_and(is_lowered) {
                let seen = &mut self.entry(&restart.container).evidence.restart_loop;
                *seen = (*seen).max(Some(restart.last_stop));
            }
        }
    }

    pub fn inherit(&mut self, earlier: Self) {
        earlier.0.into_iter().for_each(|entry| self.merge(entry.evidence));
    }

    fn merge(&mut self, published: ContainerEvidence) {
        let ContainerEvidence { container, peak, oom_kill, restart_loop, throttling, raises, .. } = published;
        let entry = self.entry(&container);
        throttling.into_iter().for_each(|throttling| entry.note_throttling(*throttling));
        raises.into_iter().for_each(|raise| entry.note_raise(raise));
        let known = &mut entry.evidence;
        peak.into_iter().for_each(|peak| add_peak(&mut known.peak, peak));
        oom_kill.into_iter().for_each(|kill| add_kill(&mut known.oom_kill, kill));
        known.restart_loop = known.restart_loop.max(restart_loop);
    }

    pub fn get(&self, container: &Name) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.evidence.container == *container)
    }

    pub fn entry(&mut self, container: &Name) -> &mut Entry {
        let at =
            self.0.binary_search_by(|entry| entry.evidence.container.cmp(container)).unwrap_or_else(|at| {
                let evidence = ContainerEvidence { container: container.clone(), ..Default::default() };
                self.0.reserve_exact(1);
                self.0.insert(at, Entry { evidence, ..Entry::default() });
                at
            });
        &mut self.0[at]
    }
}

/// Which of a container's samples its history holds.
#[derive(Clone, Copy)]
enum Samples {
    All,
    Latest,
}

impl Histories {
    /// Merges the evidence from a VPA's annotation and from its pods' restarts, and drops expired evidence.
    pub fn update_limit_evidence(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) {
        let history = self.entry(&vpa.key, now);
        history.note_raises(cluster, vpa, now);
        let seen = &mut history.limit_evidence;
        let expire = |entry: &mut Entry| {
            entry.expire(&tuned(&settings.recommender, vpa, &entry.evidence.container), now)
        };
        // Merging keeps the larger size and the later time, which would revive an expired size. So both sides are
        // expired before the merge.
        seen.0.retain_mut(expire);
        for evidence in &vpa.limit_evidence.0 {
            let mut published = Entry { evidence: evidence.clone(), ..Entry::default() };
            if expire(&mut published) {
                seen.merge(published.evidence);
            }
        }
        cluster.pods_of(&vpa.target).into_iter().for_each(|pod| seen.note_restart_loops(cluster, pod, now));
    }

    /// The evidence that a VPA's annotation should hold. This returns the published evidence until a change is
    /// large enough to be worth a write.
    pub fn limit_evidence(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> LimitEvidence {
        self.evidence_to_publish(cluster, settings, vpa, Samples::All, now)
    }

    /// The same, for histories that hold only the latest samples. Those cannot judge the days of history that let a
    /// Guaranteed container shrink, so the published judgement stands.
    pub fn latest_limit_evidence(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> LimitEvidence {
        self.evidence_to_publish(cluster, settings, vpa, Samples::Latest, now)
    }

    fn evidence_to_publish(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        samples: Samples,
        now: Timestamp,
    ) -> LimitEvidence {
        // With its target missing, nothing is known about which containers exist.
        let (Some(history), Some(example)) = (self.0.get(&vpa.key), cluster.example_pod(&vpa.target)) else {
            return vpa.limit_evidence.clone();
        };
        let written = Originals::of(cluster, example).restore(&example.spec);
        let is_guaranteed = written.is_guaranteed_by_containers();
        let relevant = written.running().filter(|container| !vpa.policy(&container.name).is_off());
        let entries = relevant.filter_map(|container| {
            let seen = history.limit_evidence.get(&container.name);
            let blank = || ContainerEvidence { container: container.name.clone(), ..Default::default() };
            let mut entry = seen.map_or_else(blank, |seen| seen.evidence.clone());
            let limit =
                container.limit(Resource::Memory).filter(|_| vpa.policy(&container.name).controls_limits());
            let tuned = tuned(&settings.recommender, vpa, &container.name);
            let usage = history.containers.get(&container.name).map(|history| &**history);
            let mut limits_fall = is_guaranteed || settings.lowers_limits(vpa, Resource::Memory);
            let earlier =
                usage.filter(|_| limits_fall).and_then(|history| highest_peak(history, &tuned, now));
            if let Some(((at, bytes), limit)) = earlier.zip(limit) {
                let least_limit = with_margin(bytes, &tuned).min(limit);
                add_peak(&mut entry.peak, MemoryPeak { at, least_limit });
            }
            if is_guaranteed {
                let published = vpa.limit_evidence.of(&container.name).and_then(|it| it.lowest.as_deref());
                let proof = seen.filter(|_| limit.is_some()).map(|seen| Proof {
                    entry: seen,
                    history: usage.filter(|_| settings.recommends_for(vpa)),
                    published,
                    peak: entry.peak.map(|peak| peak.least_limit),
                });
                let lowest = match samples {
                    Samples::All => proof.and_then(|proof| proof.lowest(container, settings, &tuned, now)),
                    Samples::Latest => published.copied(),
                };
                entry.lowest = lowest.map(Box::new);
                limits_fall = entry.lowest.as_ref().is_some_and(|lowest| lowest.limits.memory.is_some());
            }
            // A peak is published only if the limit could otherwise end up below it, or if the bound on OOM kills
            // needs it.
            let could_fall_below =
                |peak: &MemoryPeak| limit.is_some_and(|limit| limits_fall || peak.least_limit > limit);
            entry.peak = entry.peak.filter(|peak| entry.oom_kill.is_some() || could_fall_below(peak));
            (entry != blank()).then_some(entry)
        });
        let mut evidence = LimitEvidence(entries.collect());
        evidence.0.sort_by(|a, b| a.container.cmp(&b.container));
        if evidence.supersedes(&vpa.limit_evidence) { evidence } else { vpa.limit_evidence.clone() }
    }
}

/// The time and size of the highest unexpired peak in a history. Through checkpoints and Prometheus, the history
/// has peaks from before this daemon started sampling.
fn highest_peak(
    history: &ContainerHistory,
    settings: &RecommenderSettings,
    now: Timestamp,
) -> Option<(Timestamp, i64)> {
    let since = now.as_second().saturating_sub(settings.retention_seconds());
    let (bytes, at) = history.histograms.memory.highest_since(since, settings.memory.half_life.seconds())?;
    Some((Timestamp::from_second(at.min(now.as_second())).ok()?, bytes))
}

fn with_margin(bytes: i64, settings: &RecommenderSettings) -> i64 {
    bytes.saturating_add(scale(bytes, settings.limit_margin()))
}

/// A peak at most 5% below an earlier peak counts as reaching it, and so postpones its expiry.
fn reaches(peak: &MemoryPeak, earlier: &MemoryPeak) -> bool {
    peak.least_limit >= earlier.least_limit - earlier.least_limit / 20
}

fn add_peak(known: &mut Option<MemoryPeak>, peak: MemoryPeak) {
    let known = known.get_or_insert(peak);
    if reaches(&peak, known) {
        known.at = if reaches(known, &peak) { known.at.max(peak.at) } else { peak.at };
        known.least_limit = known.least_limit.max(peak.least_limit);
    }
}

fn add_kill(known: &mut Option<OomKill>, kill: OomKill) {
    let known = known.get_or_insert(kill);
    *known = OomKill {
        at: known.at.max(kill.at),
        request: known.request.max(kill.request),
        limit: known.limit.max(kill.limit),
        next_limit: known.next_limit.max(kill.next_limit),
    };
}

/// Whether a container keeps restarting, other than because of a resize. Too low a limit does not always cause an
/// OOM kill: a JVM exits when its heap is full, and a throttled process fails its probes.
fn is_restart_loop(pod: &Pod, restart: &Restart, now: Timestamp) -> bool {
    let restarts_for_resize = pod
        .spec
        .container(&restart.container)
        .is_some_and(|container| container.restarts_for.cpu || container.restarts_for.memory);
    let stop_time = SignedDuration::from_mins(if restarts_for_resize { 2 } else { 0 });
    let is_after_resize =
        pod.resized_at().is_none_or(|resized| restart.last_stop.duration_since(resized) >= stop_time);
    restart.is_repeated()
        && now.duration_since(restart.last_stop) < SignedDuration::from_hours(1)
        && (is_after_resize || restart.state == RunState::CrashLoopBackOff)
}
