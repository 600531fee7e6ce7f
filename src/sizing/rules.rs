//! The solver's input: every bound that LimitRanges, pod-level resources, quotas and nodes put on one resource of
//! one pod.

use super::cap::CapSource;
use crate::model::{Field, Quantity};

#[derive(Clone, Default)]
pub struct Rules {
    pub container: Range,
    pub pod: Range,
    /// The pod-level limit, which no container's limit may exceed.
    pub largest_limit: Option<Bound>,
    /// The most that the containers' requests, or their limits, may add up to.
    pub totals: Vec<(Field, Bound)>,
}

/// The tightest rules of one type, `Container` or `Pod`, among a namespace's LimitRanges.
#[derive(Clone, Default)]
pub struct Range {
    pub min: Option<Bound>,
    pub max: Option<Bound>,
    pub ratio: Option<Bound>,
}

/// A bound and its cause. It is in thousandths of a core or a byte, which is the precision at which the API server
/// stores a pod's quantities.
#[derive(Clone)]
pub struct Bound {
    pub millis: i128,
    pub source: CapSource,
}

impl Bound {
    pub fn new(quantity: Quantity, source: CapSource) -> Self {
        Self { millis: quantity.millis(), source }
    }

    /// Reads the bound as a `maxLimitRequestRatio`. The API server divides in floating point, and
    /// so refuses some ratios that are exactly at the bound, such as 1100m to 1 under 1.1.
    pub fn allows_ratio(&self, limit_millis: i128, request_millis: i128) -> bool {
        limit_millis > 0
            && request_millis > 0
            && limit_millis as f64 / request_millis as f64 * 1000.0 <= self.millis as f64
    }
}
