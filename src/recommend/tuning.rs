use std::borrow::Cow;

use jiff::SignedDuration;

use crate::{
    api::Vpa,
    config::{Interval, Period, RecommenderSettings},
};

/// The settings with a VPA's overrides for one container. Overrides are resolved at each use, so removing one takes
/// effect at once. An override that is out of range is ignored.
pub fn tuned<'a>(
    settings: &'a RecommenderSettings,
    vpa: &Vpa,
    container: &str,
) -> Cow<'a, RecommenderSettings> {
    let (mut tuned, policy) = (Cow::Borrowed(settings), vpa.policy(container));
    if let Some(model) = vpa.model().filter(|model| *model != settings.model) {
        tuned.to_mut().model = model;
    }
    if let Some(ratio) = policy.oom_bump_up_ratio.filter(|ratio| ratio.millis() >= 1000) {
        tuned.to_mut().oom_bump_up_ratio = ratio.millis() as f64 / 1000.0;
    }
    if let Some(bump) = policy.oom_min_bump_up.filter(|bump| bump.millis() >= 0) {
        tuned.to_mut().oom_min_bump_up = bump;
    }
    let seconds = policy.memory_aggregation_interval_seconds.filter(|seconds| *seconds <= i32::MAX.into());
    if let Some(window) =
        seconds.and_then(|seconds| Interval::try_from(Period(SignedDuration::from_secs(seconds))).ok())
    {
        tuned.to_mut().memory_window = window;
    }
    if let Some(count) = policy
        .memory_aggregation_interval_count
        .and_then(|count| u32::try_from(count).ok())
        .filter(|count| *count > 0)
    {
        tuned.to_mut().memory_window_count = count;
    }
    tuned
}
