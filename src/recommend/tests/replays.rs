use super::*;
use crate::model::{PerResource, TracePoint};

/// Scores runs of hourly points. Each run is `(hours, usage, recommendation)`, and memory has the same numbers as
/// CPU.
fn score(hours: &[(usize, i64, [i64; 3])]) -> replay::ReplayTotals {
    let rows = hours
        .iter()
        .flat_map(|&(count, used, recommendation)| std::iter::repeat_n((used, recommendation), count));
    let (points, recommendation): (Vec<_>, Vec<_>) = rows
        .zip(0..)
        .map(|((used, [lower, target, upper]), hour)| {
            let point = TracePoint {
                time: Timestamp::from_second(hour * 3600).unwrap(),
                usage: PerResource::from_fn(|_| used),
            };
            (point, PerResource::from_fn(|_| Estimate { lower, target, upper }))
        })
        .unzip();
    replay::score(&points, &recommendation, &Settings::default())
}

#[test]
fn a_sample_is_scored_against_the_previous_recommendation_except_on_the_first_day() {
    assert_eq!(score(&[(24, 900, [0, 100, 999])]), replay::ReplayTotals::default());
    let totals = score(&[
        (24, 900, [0, 100, 999]),
        (2, 50, [0, 100, 999]),
        (1, 150, [150, 200, 999]),
        (1, 150, [0, 0, 0]),
    ]);
    assert_eq!((totals.samples, totals.samples_over_cpu, totals.resizes), (4, 1, 1));
    assert_eq!((totals.days, totals.days_over_memory, totals.slack.cpu), (1, 1, 150.0 / 500.0));
}

#[test]
fn within_bounds_a_pod_moves_only_when_it_is_old_enough_and_far_enough_off() {
    let resizes = |hours, target| score(&[(24, 0, [0, 100, 999]), (hours, 0, [0, target, 999])]).resizes;
    assert_eq!([resizes(12, 105), resizes(13, 105), resizes(99, 104)], [0, 1, 0]);
}
