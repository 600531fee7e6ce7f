//! What cAdvisor reports about a container's cgroup, and the metrics API does not.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;

use super::{Key, Name, Pod};

/// The series that plimsoll reads. Their names are the same under cgroup v1 and v2.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Series {
    CpuSeconds,
    Periods,
    ThrottledPeriods,
    CpuPressure,
    MemoryPressure,
    Peak,
    Cache,
    ActiveCache,
    Anonymous,
    PageFaults,
    OomEvents,
}

impl Series {
    pub const NAMES: [(Self, &str); 11] = [
        (Self::CpuSeconds, "container_cpu_usage_seconds_total"),
        (Self::Periods, "container_cpu_cfs_periods_total"),
        (Self::ThrottledPeriods, "container_cpu_cfs_throttled_periods_total"),
        (Self::CpuPressure, "container_pressure_cpu_waiting_seconds_total"),
        (Self::MemoryPressure, "container_pressure_memory_waiting_seconds_total"),
        (Self::Peak, "container_memory_max_usage_bytes"),
        (Self::Cache, "container_memory_cache"),
        (Self::ActiveCache, "container_memory_total_active_file_bytes"),
        (Self::Anonymous, "container_memory_rss"),
        (Self::PageFaults, "container_memory_failures_total"),
        (Self::OomEvents, "container_oom_events_total"),
    ];

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| known.as_bytes() == name).map(|(series, _)| *series)
    }
}

/// The value of each series. A missing series is stored as NaN, which takes half the memory of an `Option`.
#[derive(Clone, Copy, Debug)]
pub struct Values([f64; Series::NAMES.len()]);

impl Values {
    pub const UNKNOWN: Self = Self([f64::NAN; Series::NAMES.len()]);
    /// The counters of a container that has just been created.
    pub const AT_START: Self = Self([0.0; Series::NAMES.len()]);

    pub fn get(&self, series: Series) -> Option<f64> {
        Some(self.0[series as usize]).filter(|value| !value.is_nan())
    }

    /// Ignores a value that no cgroup can have. Kernels before 5.19 report a peak of 0 under cgroup v2.
    pub fn set(&mut self, series: Series, value: f64) {
        if (0.0..1e15).contains(&value) && (series != Series::Peak || value > 0.0) {
            self.0[series as usize] = value;
        }
    }

    /// How much a counter has risen. `None` if either value is missing, or the counter was reset.
    pub fn since(&self, earlier: &Self, series: Series) -> Option<f64> {
        Some(self.get(series)? - earlier.get(series)?).filter(|rise| *rise >= 0.0)
    }
}

/// One reading of one run of a container.
#[derive(Clone, Debug)]
pub struct CgroupReading {
    pub pod: Key,
    pub container: Name,
    /// The cgroup's path, which changes when the container restarts. It is empty if the source has dropped it.
    pub cgroup: Name,
    pub at: Timestamp,
    pub values: Values,
}

impl CgroupReading {
    /// A pod's cgroup has the pod's UID in its path, which tells the pod from an earlier one of the same name, and from
    /// one in another cluster. The systemd driver writes the UID with underscores.
    pub fn may_be_of(&self, pod: &Pod) -> bool {
        !self.cgroup.contains("pod")
            || self.cgroup.contains(&*pod.uid)
            || self.cgroup.contains(&pod.uid.replace('-', "_"))
    }
}

/// The labels of a series that matter here. A missing label is empty.
#[derive(Default)]
pub struct SeriesLabels<'a> {
    pub namespace: &'a str,
    pub pod: &'a str,
    pub container: &'a str,
    pub id: &'a str,
    pub cpu: &'a str,
    pub failure_type: &'a str,
    pub scope: &'a str,
}

/// Gathers the series of one node into a reading for each container.
#[derive(Default)]
pub struct CgroupReadings(BTreeMap<String, CgroupReading>);

impl CgroupReadings {
    pub fn add(&mut self, series: Series, labels: &SeriesLabels, value: f64, at: Timestamp) {
        let SeriesLabels { namespace, pod, container, id, cpu, failure_type, scope } = *labels;
        let is_wanted = !matches!(container, "" | "POD")
            && matches!(cpu, "" | "total")
            && (series != Series::PageFaults || (failure_type, scope) == ("pgfault", "container"));
        if !is_wanted {
            return;
        }
        let key = [namespace, pod, container, id].join("\n");
        if key.len() > LONGEST_KEY || (self.0.len() >= MAX_CONTAINERS && !self.0.contains_key(&key)) {
            return;
        }
        let reading = self.0.entry(key).or_insert_with(|| CgroupReading {
            pod: Key::new(namespace, pod),
            container: container.into(),
            cgroup: id.into(),
            at,
            values: Values::UNKNOWN,
        });
        reading.at = reading.at.max(at);
        reading.values.set(series, value);
    }

    /// Fails if no container was reported.
    pub fn finish(self) -> Result<Vec<CgroupReading>, SignalsFailure> {
        if self.0.is_empty() { Err(SignalsFailure::NoSeries) } else { Ok(self.0.into_values().collect()) }
    }
}

/// Why a node's signals cannot be had. The text says what to do about it.
#[derive(Clone, Debug, PartialEq)]
pub enum SignalsFailure {
    Disabled,
    NoAddress,
    NoToken(Name),
    Untrusted(Name),
    Forbidden,
    Unreachable(Name),
    NoSeries,
    /// Prometheus failed too, or was the only source.
    Prometheus {
        cause: Name,
        kubelet: Option<Box<Self>>,
    },
}

impl SignalsFailure {
    /// The ServiceAccount whose token is sent to kubelets.
    pub const ACCOUNT: &str = "plimsoll-kubelet-reader";

    pub fn label(&self) -> &'static str {
        match self {
            Self::Disabled => "SignalsDisabled",
            Self::NoAddress | Self::Unreachable(_) => "KubeletUnreachable",
            Self::NoToken(_) | Self::Forbidden => "KubeletForbidden",
            Self::Untrusted(_) => "KubeletUntrusted",
            Self::NoSeries => "SeriesMissing",
            Self::Prometheus { kubelet: Some(kubelet), .. } => kubelet.label(),
            Self::Prometheus { kubelet: None, .. } => "PrometheusUnavailable",
        }
    }
}

impl fmt::Display for SignalsFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let account = Self::ACCOUNT;
        match self {
            Self::Disabled => f.write_str("set recommender.kubelet.enabled, or recommender.prometheus.url"),
            Self::NoAddress => write!(f, "{NO_ADDRESS}; set recommender.prometheus.url"),
            Self::NoToken(cause) => {
                write!(
                    f,
                    "no token can be had for the ServiceAccount {account} ({cause}); apply manifests/rbac.yaml"
                )
            }
            Self::Untrusted(cause) => write!(
                f,
                "its kubelet's certificate is not trusted ({cause}); give the kubelets certificates from the cluster's CA, \
                 or set recommender.kubelet.caFile or recommender.kubelet.insecureSkipVerify"
            ),
            Self::Forbidden => write!(
                f,
                "its kubelet refuses the ServiceAccount {account}; apply manifests/rbac.yaml, and check that the kubelet \
                 has webhook authentication on"
            ),
            Self::Unreachable(cause) => write!(
                f,
                "its kubelet cannot be read ({cause}); {OPEN_THE_PORT}, or set recommender.prometheus.url"
            ),
            Self::NoSeries => {
                f.write_str("cAdvisor's series of its containers are missing; check its /metrics/cadvisor")
            }
            Self::Prometheus { cause, kubelet } => {
                match kubelet.as_deref() {
                    Some(Self::NoAddress) => write!(f, "{NO_ADDRESS}. ")?,
                    Some(Self::Unreachable(cause)) => {
                        write!(f, "its kubelet cannot be read ({cause}); {OPEN_THE_PORT}. ")?
                    }
                    Some(other) => write!(f, "{other}. ")?,
                    None => {}
                }
                write!(f, "Prometheus does not supply them ({cause}); check recommender.prometheus")
            }
        }
    }
}

const NO_ADDRESS: &str = "its status has no address for its kubelet";
const OPEN_THE_PORT: &str = "let plimsoll's pods reach the kubelet's port";

/// Far more than a node runs, so these only bound the memory that a faulty kubelet can take.
const MAX_CONTAINERS: usize = 4000;
const LONGEST_KEY: usize = 2000;
