//! Binary searches over integer amounts. They call a predicate instead of inverting a formula, so their results
//! round exactly as the predicate does.

/// The largest value from `least` to `most` that passes, or `least` if none does. If a value passes, every smaller
/// value must pass too.
pub fn largest_passing(least: i64, most: i64, mut passes: impl FnMut(i64) -> bool) -> i64 {
    if most <= least || passes(most) {
        return most.max(least);
    }
    let (mut good, mut bad) = (least, most);
    while bad - good > 1 {
        let middle = good + (bad - good) / 2;
        *(if passes(middle) { &mut good } else { &mut bad }) = middle;
    }
    good
}

/// How a change from one list of amounts to another is divided among the amounts.
#[derive(Clone, Copy)]
pub enum Distribution {
    /// All amounts move toward a common level, each within its own range. So small amounts are met in full, and
    /// large amounts end up equal.
    Equal,
    /// Each amount moves by the same fraction of its own range.
    Proportional,
}

/// Finds the furthest point that is `allowed` on the path from the first waypoint through the others, or returns
/// the first waypoint if none is allowed. The remainder of an even split is handed out in `order`, so that a bound
/// is met to the last unit.
pub fn furthest_allowed(
    waypoints: &[Vec<i64>],
    distribution: Distribution,
    order: &[usize],
    allowed: impl Fn(&[i64]) -> bool,
) -> Vec<i64> {
    let Some(reached) = waypoints.iter().rposition(|values| allowed(values)) else {
        return waypoints[0].clone();
    };
    let from = &waypoints[reached];
    let Some(to) = waypoints.get(reached + 1) else { return from.clone() };

    let values_at = |progress: i64| -> Vec<i64> {
        let interpolate = |(&from, &to): (&i64, &i64)| match distribution {
            Distribution::Equal if from <= to => progress.clamp(from, to),
            Distribution::Equal => (i64::MAX - progress).clamp(to, from),
            Distribution::Proportional => {
                from + (i128::from(to - from) * i128::from(progress) / i128::from(i64::MAX)) as i64
            }
        };
        from.iter().zip(to).map(interpolate).collect()
    };
    let progress = largest_passing(0, i64::MAX - 1, |progress| allowed(&values_at(progress)));
    let (mut values, next) = (values_at(progress), values_at(progress + 1));
    for &index in order {
        let before = std::mem::replace(&mut values[index], next[index]);
        if !allowed(&values) {
            values[index] = before;
        }
    }
    values
}
