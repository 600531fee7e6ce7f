//! The length of a pause that doubles with each failure.

use jiff::SignedDuration;

/// `first` doubled `doublings` times, but no more than `longest`.
pub fn exponential_backoff(first: SignedDuration, doublings: u32, longest: SignedDuration) -> SignedDuration {
    first.saturating_mul(2_i32.saturating_pow(doublings)).min(longest)
}
