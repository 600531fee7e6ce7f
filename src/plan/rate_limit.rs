//! `updater.rateLimit`, as one token bucket for evictions and one for resizes.

use jiff::Timestamp;

use crate::{
    config::{RateLimit, Settings},
    gate::Allowance,
};

#[derive(Default)]
pub struct RateLimits {
    /// The tokens that have been spent and not yet refilled.
    pub evictions_spent: f64,
    pub resizes_spent: f64,
    last_refill: Option<Timestamp>,
}

impl RateLimits {
    pub const UNLIMITED: Allowance = Allowance { evictions: usize::MAX, resizes: usize::MAX };

    pub fn allowance(&mut self, settings: &Settings, now: Timestamp) -> Allowance {
        let RateLimit { per_second, burst } = settings.updater.rate_limit;
        if per_second <= 0.0 {
            *self = Self::default();
            return Self::UNLIMITED;
        }
        let elapsed =
            self.last_refill.replace(now).map_or(0.0, |then| now.duration_since(then).as_secs_f64().max(0.0));
        let [evictions, resizes] = [&mut self.evictions_spent, &mut self.resizes_spent].map(|spent| {
            *spent = (*spent - elapsed * per_second).max(0.0);
            // Passes are at least a second apart, so a pass may always spend one second's tokens.
            (f64::from(burst.get()).max(per_second) - *spent) as usize
        });
        Allowance { evictions, resizes }
    }
}
