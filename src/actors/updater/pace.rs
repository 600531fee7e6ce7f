//! The rate limit, as a token bucket.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::RateLimit;

#[derive(Default)]
pub struct Bucket {
    /// The tokens that have been spent and not yet made good, and as of when.
    owed: f64,
    counted: Option<Instant>,
}

impl Bucket {
    pub fn available(&mut self, RateLimit { per_second, burst }: RateLimit) -> usize {
        let now = Instant::now();
        let elapsed = self.counted.replace(now).map(|then| now - then).unwrap_or_default();
        if per_second <= 0.0 {
            self.owed = 0.0;
            return usize::MAX;
        }
        self.owed = (self.owed - elapsed.as_secs_f64() * per_second).max(0.0);
        // Passes are at least a second apart, so one may spend a second's worth.
        (f64::from(burst.get()).max(per_second) - self.owed) as usize
    }

    pub fn spend(&mut self) {
        self.owed += 1.0;
    }
}

/// How long an empty bucket takes to be worth another pass.
pub fn wait(limit: RateLimit) -> Duration {
    Duration::from_secs_f64(limit.per_second.recip().clamp(1.0, 3600.0))
}
