//! How much time the samples of one resource cover. Confidence rests on this, and not on the span
//! from the first sample to the last: two runs of a CronJob span a day and cover a few minutes.

use serde::{Deserialize, Serialize};

use crate::config::RecommenderSettings;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Coverage {
    /// Replicas that run at the same time count once.
    pub seconds: i64,
    /// The time of the latest sample, in Unix seconds.
    pub last: Option<i64>,
}

impl Coverage {
    /// A sample covers the time since the previous sample, or one sampling interval if it follows a gap.
    pub fn add_sample(&mut self, time: i64, settings: &RecommenderSettings) {
        let interval = settings.interval.seconds();
        let gap = self.last.map_or(0, |last| time.saturating_sub(last).max(0));
        let covered = if gap <= 2 * interval.max(60) { gap } else { interval };
        self.add(Self { seconds: covered, last: Some(time) });
    }

    /// Adds the coverage of another period.
    pub fn add(&mut self, other: Self) {
        *self = Self { seconds: self.seconds.saturating_add(other.seconds), last: self.last.max(other.last) };
    }

    /// Merges the coverage of a period that may overlap this period.
    pub fn merge_overlapping(&mut self, other: Self) {
        *self = Self { seconds: self.seconds.max(other.seconds), last: self.last.max(other.last) };
    }
}
