//! Interprets a reading of one container, together with the reading before it.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use jiff::{SignedDuration, Timestamp};

use crate::{
    api::Throttling,
    cluster::{Cluster, Originals},
    model::{CgroupReading, Container, Key, Name, PerResource, Pod, Resource, RunState, Series, Values},
};

#[derive(Clone, Debug)]
pub struct ContainerSignals {
    pod_uid: Name,
    container: Name,
    /// A hash of the cgroup's path.
    run: u64,
    pub at: Timestamp,
    values: Values,
    /// Between the last two readings.
    pub recent: Strain,
    /// For how many seconds, up to 255, the pod had been Ready at the earlier of those readings.
    pub seconds_ready: u8,
    /// Over the container's life, until a shrink of its workload began.
    pub usual: Strain,
    /// When a process in the container was last seen to be killed.
    pub child_kill: Option<Timestamp>,
    /// For how many readings in a row the CPU limit has held the container's usage down.
    starved_readings: u8,
    has_had_large_cache: bool,
    /// Whether the container's node should be read again soon.
    pub is_suspect: bool,
}

/// In percent. `None` means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Strain {
    /// The share of its CPU periods in which the container was throttled.
    pub throttled: Option<u8>,
    /// The share of the time in which some of its tasks waited for the resource.
    pub pressure: PerResource<Option<u8>>,
}

/// What one reading tells the recommender.
#[derive(Clone, Debug)]
pub struct Observation {
    pub pod: Key,
    pub container: Name,
    pub at: Timestamp,
    /// The most bytes that the container has ever held, page cache included.
    pub peak: Option<i64>,
    /// Whether page cache may account for much of the peak.
    pub has_large_cache: bool,
    pub reports_throttling: bool,
    /// The CPU limit and the throttled percentage, if the Ready container had that limit between two readings.
    pub throttling: Option<(i64, u8)>,
    /// Whether the CPU limit has held the container's usage down for several readings.
    pub is_starved: bool,
    /// Whether a process was killed under the present memory limit.
    pub counts_as_kill: bool,
    /// Whether the kernel reported that kill. Otherwise it was inferred.
    pub is_kill_reported: bool,
}

impl Strain {
    fn between(earlier: &Values, later: &Values, length: SignedDuration) -> Self {
        let rise = |series| later.since(earlier, series);
        let percent = |part: f64, whole: f64| (100.0 * part / whole).round().min(100.0) as u8;
        // An idle container runs in few periods, and one throttled period among those says nothing.
        let periods = rise(Series::Periods).map(|periods| periods.max(FEWEST_PERIODS));
        let pressure = |series| rise(series).map(|waited| percent(waited, length.as_secs_f64().max(1.0)));
        Self {
            throttled: rise(Series::ThrottledPeriods).zip(periods).map(|(part, whole)| percent(part, whole)),
            pressure: PerResource {
                cpu: pressure(Series::CpuPressure),
                memory: pressure(Series::MemoryPressure),
            },
        }
    }
}

impl ContainerSignals {
    pub(super) fn is_of(&self, pod: &Pod, container: &str) -> bool {
        self.pod_uid == pod.uid && *self.container == *container
    }

    pub(super) fn is_same_run(&self, reading: &CgroupReading) -> bool {
        let is_reset = |series| {
            reading.values.get(series).zip(self.values.get(series)).is_some_and(|(new, old)| new < old)
        };
        self.run == run_of(reading) && !is_reset(Series::CpuSeconds) && !is_reset(Series::Periods)
    }

    /// The bytes of page cache that count in the container's working set.
    pub fn active_cache(&self) -> Option<i64> {
        self.values.get(Series::ActiveCache).map(|bytes| bytes as i64)
    }

    pub(super) fn may_show_harm(&self) -> bool {
        let Strain { throttled, pressure } = self.recent;
        self.child_kill == Some(self.at)
            || throttled.max(pressure.cpu).max(pressure.memory) >= Some(Throttling::NOTABLE_PERCENT)
    }

    /// Whether a later reading can do without this one.
    pub(super) fn is_quiet(&self, container: &Container) -> bool {
        let is_positive = |series| self.values.get(series) > Some(0.0);
        let has_active_cache = (self.values.get(Series::ActiveCache).zip(self.values.get(Series::Anonymous)))
            .is_some_and(|(cache, anonymous)| cache > anonymous * LARGE_ACTIVE_CACHE);
        !(is_positive(Series::ThrottledPeriods)
            || is_positive(Series::OomEvents)
            || has_active_cache
            || has_reached_limit(&self.values, container))
    }
}

pub(super) struct ReadingInContext<'a> {
    pub cluster: &'a Cluster,
    pub pod: &'a Pod,
    /// With its applied size.
    pub container: &'a Container,
    pub reading: &'a CgroupReading,
    pub previous: Option<&'a ContainerSignals>,
    pub node_answered_at: Option<Timestamp>,
    /// Whether a shrink of the pod's workload is being watched.
    pub is_watched: bool,
}

impl ReadingInContext<'_> {
    pub fn interpret(&self) -> (ContainerSignals, Observation) {
        let Self { pod, container, reading, previous, .. } = *self;
        let CgroupReading { at, values, .. } = *reading;
        let recent = previous
            .map(|previous| Strain::between(&previous.values, &values, at.duration_since(previous.at)));
        let usual =
            previous.filter(|_| self.is_watched).map_or_else(|| self.lifetime_strain(), |it| it.usual);
        // A container that was not remembered had no kill when its node last answered.
        let has_kept_its_size =
            self.has_kept_its_size_since(previous.map(|it| it.at).or(self.node_answered_at));
        let is_serving = pod.ready && !pod.is_boosted(&container.name);
        let percent = recent.and_then(|strain| strain.throttled).filter(|_| has_kept_its_size && is_serving);
        let throttling = container.limit(Resource::Cpu).zip(percent);
        let starved_readings = match previous.zip(throttling) {
            Some((previous, (limit, percent))) if self.is_starved(previous, limit, percent) => {
                previous.starved_readings.saturating_add(1)
            }
            _ => 0,
        };
        let has_large_cache = (values.get(Series::Cache).zip(values.get(Series::Peak)))
            .is_none_or(|(cache, peak)| cache > peak * LARGE_CACHE);
        let has_had_large_cache = has_large_cache || previous.is_some_and(|it| it.has_had_large_cache);
        let is_kill_reported =
            values.since(previous.map_or(&Values::AT_START, |it| &it.values), Series::OomEvents) > Some(0.0);
        let is_killed = is_kill_reported || (!has_had_large_cache && self.has_filled_its_limit_again());
        // The time of a kill in a container's first reading is unknown, unless the node's last answer had none.
        let is_recent_kill = is_killed && (previous.is_some() || self.node_answered_at.is_some());
        let child_kill = if is_recent_kill { Some(at) } else { previous.and_then(|it| it.child_kill) };

        let lacks_an_interval = previous.is_none() || !has_kept_its_size;
        let may_be_starved =
            is_serving && recent.unwrap_or(usual).throttled >= Some(Throttling::HEAVY_PERCENT);
        let may_be_killed = !has_had_large_cache && has_reached_limit(&values, container);
        let signals = ContainerSignals {
            pod_uid: pod.uid.clone(),
            container: container.name.clone(),
            run: run_of(reading),
            at,
            values,
            recent: recent.unwrap_or_default(),
            seconds_ready: previous.filter(|_| pod.ready).map_or(0, |previous| {
                let ready_for = previous.at.duration_since(pod.ready_changed.unwrap_or_default());
                ready_for.as_secs().clamp(0, u8::MAX.into()) as u8
            }),
            usual,
            child_kill,
            starved_readings,
            has_had_large_cache,
            is_suspect: (lacks_an_interval && (may_be_starved || may_be_killed))
                || (1..MOST_QUICK_READINGS).contains(&starved_readings)
                || child_kill.is_some_and(|kill| at.duration_since(kill) < SUSPECT_AFTER_KILL),
        };
        let observation = Observation {
            pod: pod.key.clone(),
            container: container.name.clone(),
            at,
            peak: values.get(Series::Peak).map(|bytes| bytes as i64),
            has_large_cache,
            reports_throttling: values.get(Series::ThrottledPeriods).is_some(),
            throttling,
            is_starved: starved_readings >= STARVED_READINGS,
            counts_as_kill: is_killed && has_kept_its_size,
            is_kill_reported,
        };
        (signals, observation)
    }

    fn lifetime_strain(&self) -> Strain {
        let restarted = self.pod.restart_of(&self.container.name).and_then(|restart| match restart.state {
            RunState::Running { since } => since,
            RunState::Stopped | RunState::CrashLoopBackOff => None,
        });
        let age = restarted.or(self.pod.started).map(|started| self.reading.at.duration_since(started));
        age.map(|age| Strain::between(&Values::AT_START, &self.reading.values, age)).unwrap_or_default()
    }

    /// What happened under an earlier size must not raise the new size again. `None` means since the pod's start.
    fn has_kept_its_size_since(&self, since: Option<Timestamp>) -> bool {
        let was_applied_by_then =
            |resized| since.is_some_and(|since| since.duration_since(resized) >= TIME_TO_APPLY);
        self.pod.applied() == &self.pod.spec && self.pod.resized_at().is_none_or(was_applied_by_then)
    }

    /// Short bursts are throttled under most limits. So under a limit that its author accepted, a container counts as
    /// starved only if its mean usage is near that limit.
    fn is_starved(&self, previous: &ContainerSignals, limit: i64, percent: u8) -> bool {
        let seconds = self.reading.at.duration_since(previous.at).as_secs_f64();
        let millicores = self
            .reading
            .values
            .since(&previous.values, Series::CpuSeconds)
            .map(|used| 1000.0 * used / seconds);
        let is_lowered = || {
            let written = Originals::of(self.cluster, self.pod).restore(&self.pod.spec);
            written.container(&self.container.name).and_then(|it| it.limit(Resource::Cpu)) > Some(limit)
        };
        percent >= Throttling::HEAVY_PERCENT
            && (millicores >= Some(limit as f64 * NEAR_CPU_LIMIT) || is_lowered())
    }

    /// Infers a kill, for kubelets that cannot read the kernel's log and so report none: the peak is at the limit, most
    /// of that memory has been freed again, and since the last reading processes have touched enough to fill it.
    fn has_filled_its_limit_again(&self) -> bool {
        let (values, Some(previous)) = (&self.reading.values, self.previous) else { return false };
        let [now, before] = [values, &previous.values].map(|values| values.get(Series::Anonymous));
        let (Some(peak), Some((now, before))) = (values.get(Series::Peak), now.zip(before)) else {
            return false;
        };
        let freed = peak - now.min(before);
        let touched = values.since(&previous.values, Series::PageFaults).map(|faults| faults * PAGE_BYTES);
        has_reached_limit(values, self.container) && freed > peak / 4.0 && touched >= Some(freed * 0.9)
    }
}

fn has_reached_limit(values: &Values, container: &Container) -> bool {
    let peak_and_limit = values.get(Series::Peak).zip(container.limit(Resource::Memory));
    peak_and_limit.is_some_and(|(peak, limit)| (0.995..1.005).contains(&(peak / limit as f64)))
}

fn run_of(reading: &CgroupReading) -> u64 {
    FixedState::default().hash_one(&reading.cgroup)
}

const FEWEST_PERIODS: f64 = 20.0;
const NEAR_CPU_LIMIT: f64 = 0.7;
const STARVED_READINGS: u8 = 3;
/// A container that stays starved for longer cannot grow, so its node is not worth reading often.
const MOST_QUICK_READINGS: u8 = 12;
const SUSPECT_AFTER_KILL: SignedDuration = SignedDuration::from_mins(3);
const TIME_TO_APPLY: SignedDuration = SignedDuration::from_secs(3);
/// As a share of the peak.
const LARGE_CACHE: f64 = 0.1;
/// As a share of anonymous memory. A smaller cache is left in the samples, where it cannot make a size run away.
const LARGE_ACTIVE_CACHE: f64 = 0.5;
const PAGE_BYTES: f64 = 4096.0;
