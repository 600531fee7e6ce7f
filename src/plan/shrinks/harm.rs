//! Decides whether a shrink is doing harm, by comparing the shrunk pods with those that keep the old size.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::Throttling,
    cluster::{Cluster, Strain},
    model::{Field, Name, Phase, Pod, Resource, RunState},
    state::{Cut, Harm, Operation, Shrink, Step, Symptom},
};

/// `pods` are the VPA's live pods. Updates the shrink's suspicion, and returns the harm once it is confirmed.
pub fn judge(
    cluster: &Cluster,
    operation: &mut Operation<Shrink>,
    pods: &[&Arc<Pod>],
    now: Timestamp,
) -> Option<Harm> {
    let (shrink, is_on_trial) = (&operation.target, operation.is_on_trial());
    // A pod says nothing about the shrink if its node has failed, or if it has been unready since before the shrink.
    let is_comparable = |pod: &&Pod| {
        pod.node.as_ref().and_then(|node| cluster.node(node)).is_some_and(|node| node.ready)
            && (pod.ready
                || pod.ready_changed.is_none_or(|changed| changed.as_second() >= operation.began.as_second()))
    };
    // A leader may have given the canary its size back, and then have died before it stored why.
    let was_shrunk = |pod: &Pod| operation.step == Step::WatchCanary && pod.key.name == shrink.canary;
    let (mut shrunk, mut siblings): (Vec<_>, Vec<_>) = pods
        .iter()
        .map(|pod| &***pod)
        .filter(is_comparable)
        .partition(|pod| shrink.is_shown_by(pod.applied()) || was_shrunk(pod));
    shrunk.retain(|pod| !is_on_trial || (pod.key.name == shrink.canary && shrink.evicted_uid.is_none()));
    siblings.retain(|pod| pod.revision() == &*shrink.revision);
    let comparison = Comparison { cluster, operation, siblings, now };

    let faults: Vec<_> = shrunk.iter().map(|pod| comparison.faults(pod)).collect();
    let is_any_shared =
        faults.iter().flatten().chain(&shrink.suspicion).any(|fault| comparison.is_shared(fault));
    let harm_of = |(pod, faults): (&&Pod, Vec<Harm>)| {
        faults.into_iter().find(|fault| !comparison.is_shared(fault)).or_else(|| comparison.strain(pod))
    };
    let harms: Vec<_> = shrunk.iter().zip(faults).filter_map(harm_of).collect();
    // In a large workload some pod is always failing.
    let new = harms.first().filter(|_| harms.len() * PODS_PER_TOLERATED_FAULT >= shrunk.len());
    // After the canary, a pod that is Ready again within moments is not worth a put-back.
    let still_counts = |harm: &&Harm| {
        !comparison.is_shared(harm)
            && (is_on_trial || harm.symptom != Symptom::LostReadiness || new.is_some())
    };
    let mut suspicion = shrink.suspicion.as_ref().filter(still_counts).or(new).cloned();
    let is_confirmed = |harm: &mut Harm| match harm.symptom {
        Symptom::Throttled { .. } | Symptom::Pressure { .. } => true,
        Symptom::OomKill(_) | Symptom::ChildKill(_) | Symptom::Restart(_)
            if comparison.siblings.is_empty() =>
        {
            true
        }
        _ => now.duration_since(harm.at).abs() >= TIME_FOR_SIBLINGS,
    };

    let confirmed = suspicion.take_if(is_confirmed);
    if is_any_shared && suspicion.is_none() {
        operation.target.excused_until = Some(now);
    }
    operation.target.suspicion = suspicion;
    confirmed
}

struct Comparison<'a> {
    cluster: &'a Cluster,
    operation: &'a Operation<Shrink>,
    /// The pods that have the old size.
    siblings: Vec<&'a Pod>,
    now: Timestamp,
}

impl Comparison<'_> {
    /// The kills, restarts and lost readiness of a shrunk pod since it got its size.
    fn faults(&self, pod: &Pod) -> Vec<Harm> {
        let Operation { target: shrink, began, .. } = self.operation;
        let resized = pod.resized_at().filter(|_| !self.operation.is_on_trial());
        let since = [resized, pod.created].into_iter().flatten().fold(*began, Timestamp::max);
        let restarts_for_a_cut =
            |cut: &Cut| pod.spec.container(&cut.container).is_some_and(|it| it.restarts_for[cut.resource]);
        // A value that grows, in the same resize or a later one, may restart the pod too.
        let can_restart = pod.spec.running().any(|it| it.restarts_for.cpu || it.restarts_for.memory);
        let last_resize = pod.resized_at().filter(|at| can_restart && at.as_second() >= began.as_second());
        let restarted = last_resize.or(shrink.cuts.iter().any(restarts_for_a_cut).then_some(since));
        let is_new =
            pod.created.is_some_and(|created| created.duration_since(*began) > -SignedDuration::from_secs(1));
        let start = if let Some(at) = restarted {
            Start::Restarted(at)
        } else if is_new {
            Start::Created
        } else {
            Start::KeptRunning
        };
        self.faults_since(pod, since, start)
    }

    fn faults_since(&self, pod: &Pod, since: Timestamp, start: Start) -> Vec<Harm> {
        // A status gives whole seconds, and a kill can follow a shrink within one. A pod may also have turned Ready in
        // that second, just before it became the canary.
        let is_recent = |at: Timestamp| {
            at.as_second() >= since.as_second() && Some(at) > self.operation.target.excused_until
        };
        let is_for_a_resize = |at: Timestamp| matches!(start, Start::Restarted(resized) if at.duration_since(resized) <= TIME_TO_STOP);
        let kills = pod.kills.iter().map(|kill| (kill.at, Symptom::OomKill(kill.container.clone())));
        let child_kills = pod.spec.running().filter_map(|container| {
            Some((
                self.cluster.signals_of(pod, &container.name)?.child_kill?,
                Symptom::ChildKill(container.name.clone()),
            ))
        });
        let restarts = pod.restarts.iter().filter(|restart| {
            restart.state == RunState::CrashLoopBackOff || !is_for_a_resize(restart.last_stop)
        });
        let restarts =
            restarts.map(|restart| (restart.last_stop, Symptom::Restart(restart.container.clone())));
        let lost_readiness =
            pod.ready_changed.filter(|changed| *changed > since).filter(|changed| match start {
                // A canary was Ready when it shrank, so it has been unready even if it is Ready again.
                Start::KeptRunning => {
                    !pod.ready
                        || (self.operation.is_on_trial() && pod.key.name == self.operation.target.canary)
                }
                Start::Created => is_unready_after_its_start(pod),
                Start::Restarted(_) => !pod.ready && !is_for_a_resize(*changed),
            });
        let faults = kills
            .chain(child_kills)
            .chain(restarts)
            .chain(lost_readiness.map(|at| (at, Symptom::LostReadiness)));
        let unready_since =
            [pod.ready_changed, pod.started].into_iter().flatten().fold(since, Timestamp::max);
        let deadline = unready_since.checked_add(TIME_TO_START).ok();
        let stays_unready = deadline.filter(|deadline| {
            !pod.ready
                && pod.phase == Phase::Running
                && *deadline <= self.now
                && pod.ready_changed >= Some(self.operation.began)
        });
        let faults = faults
            .filter(|(at, _)| is_recent(*at))
            .chain(stays_unready.map(|at| (at, Symptom::StaysUnready)));
        faults.map(|(at, symptom)| Harm { at, pod: pod.key.name.clone(), symptom }).collect()
    }

    /// Whether at least half of the unshrunk pods have had a fault of the same kind.
    fn is_shared(&self, fault: &Harm) -> bool {
        let has_it_too = |pod: &&&Pod| match fault.symptom {
            Symptom::StaysUnready if !pod.ready && pod.phase == Phase::Running => true,
            // Pods that fail together also recover together. A pod that is only starting has lost nothing.
            Symptom::LostReadiness if pod.ready => pod.ready_changed.is_some_and(|changed| {
                pod.created < Some(self.operation.began)
                    && changed > self.operation.began
                    && changed.duration_since(fault.at).abs() <= TIME_FOR_SIBLINGS
            }),
            Symptom::LostReadiness => is_unready_after_its_start(pod),
            _ => {
                let faults = self.faults_since(pod, self.operation.began, Start::KeptRunning);
                faults.iter().any(|other| other.symptom.label() == fault.symptom.label())
            }
        };
        !self.siblings.is_empty()
            && 2 * self.siblings.iter().filter(has_it_too).count() >= self.siblings.len()
    }

    /// Throttling under a cut CPU limit, or pressure on a cut resource, that is well above the usual.
    fn strain(&self, pod: &Pod) -> Option<Harm> {
        self.operation.target.cuts.iter().find_map(|cut| {
            let (container, resource) = (&cut.container, cut.resource);
            let throttled = ((resource, cut.field) == (Resource::Cpu, Field::Limit))
                .then(|| self.excess(pod, container, |strain| strain.throttled))
                .flatten()
                .map(|(at, percent, usual)| {
                    (at, Symptom::Throttled { container: container.clone(), percent, usual })
                });
            let (at, symptom) = throttled.or_else(|| {
                let (at, percent, usual) = self.excess(pod, container, |strain| strain.pressure[resource])?;
                Some((at, Symptom::Pressure { container: container.clone(), resource, percent, usual }))
            })?;
            Some(Harm { at, pod: pod.key.name.clone(), symptom })
        })
    }

    /// The time of the reading, its percentage, and the percentage that it is well above.
    fn excess(
        &self,
        pod: &Pod,
        container: &Name,
        measure: impl Fn(Strain) -> Option<u8>,
    ) -> Option<(Timestamp, u8, u8)> {
        // A start uses all the CPU that it can get, and may go on after the pod has turned Ready.
        let warm_up = if pod.ready_changed >= Some(self.operation.began) { WARM_UP_SECONDS } else { 1 };
        let signals = self
            .cluster
            .signals_of(pod, container)
            .filter(|signals| pod.ready && signals.seconds_ready >= warm_up)?;
        let percent = measure(signals.recent)
            .filter(|percent| *percent >= Throttling::HEAVY_PERCENT && signals.at > self.operation.began)?;
        let is_well_above = |usual: &u8| u16::from(percent) >= 2 * u16::from(*usual) + 10;
        let of_siblings =
            self.siblings.iter().filter_map(|sibling| self.cluster.signals_of(sibling, container));
        let mut of_siblings: Vec<_> =
            of_siblings.filter_map(|signals| measure(signals.recent).or(measure(signals.usual))).collect();
        of_siblings.sort_unstable();
        // If the siblings are about as strained, the cause is the load.
        let usual = of_siblings.get(of_siblings.len() / 2).copied().or(measure(signals.usual));
        usual.filter(is_well_above).map(|usual| (signals.at, percent, usual))
    }
}

fn is_unready_after_its_start(pod: &Pod) -> bool {
    let times = pod.ready_changed.zip(pod.started);
    !pod.ready && times.is_some_and(|(changed, started)| changed.duration_since(started) > TIME_TO_REPORT)
}

/// What the pod's containers had to do to get the new size.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    KeptRunning,
    /// By a resize at this time.
    Restarted(Timestamp),
    Created,
}

const PODS_PER_TOLERATED_FAULT: usize = 10;
const WARM_UP_SECONDS: u8 = 60;
/// Probes run every 10 s by default, so pods that fail together are not reported together.
const TIME_FOR_SIBLINGS: SignedDuration = SignedDuration::from_secs(20);
/// How long a resize that restarts a container may take to stop that container.
const TIME_TO_STOP: SignedDuration = SignedDuration::from_mins(2);
/// A new pod's first status, in which it is not Ready, comes within this time of its start.
const TIME_TO_REPORT: SignedDuration = SignedDuration::from_secs(5);
const TIME_TO_START: SignedDuration = SignedDuration::from_mins(10);
