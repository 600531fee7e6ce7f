//! The annotations by which people tell other tools not to evict a pod. plimsoll honours them all.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

use crate::model::{Name, Pod, truncated};

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// The name of [`DO_NOT_DISRUPT`] before Karpenter 0.32.
const DO_NOT_EVICT: &str = "karpenter.sh/do-not-evict";
const PREFER_NO_EVICTION: &str = "descheduler.alpha.kubernetes.io/prefer-no-eviction";

#[derive(Clone, Debug, PartialEq)]
pub struct NoEvictionMark {
    pub key: &'static str,
    value: Name,
}

impl NoEvictionMark {
    /// The first mark that is in force on a pod. A value that is neither `true` nor `false` is taken
    /// to forbid eviction.
    pub fn on(pod: &Pod, now: Timestamp) -> Option<Self> {
        [DO_NOT_DISRUPT, DO_NOT_EVICT, PREFER_NO_EVICTION, SAFE_TO_EVICT].into_iter().find_map(|key| {
            let value = pod.annotations.value(key)?;
            let says = |word: &str| value.trim().eq_ignore_ascii_case(word);
            // Karpenter also takes a duration, which runs from the pod's start.
            let period = value.parse::<SignedDuration>().ok().filter(|_| key == DO_NOT_DISRUPT);
            let is_over =
                period.zip(pod.started).is_some_and(|(period, start)| now.duration_since(start) >= period);
            let allows = if key == SAFE_TO_EVICT { says("true") } else { says("false") || is_over };
            (!allows).then(|| Self { key, value: truncated(value, 40).into() })
        })
    }
}

impl fmt::Display for NoEvictionMark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}
