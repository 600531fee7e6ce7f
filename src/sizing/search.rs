//! Exact searches over whole amounts. They ask a predicate, so they share its rounding.

/// The largest value up to `most` that passes, given that smaller values do; `least` if none does.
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

/// How amounts travel together from one list of values to another.
#[derive(Clone, Copy)]
pub enum Distribution {
    /// Like water finding its level: small wishes are met in full, and large ones share equally.
    Equal,
    /// Each covers the same fraction of its way.
    Proportional,
}

/// Goes from the first waypoint through the others for as long as `allowed` holds. What is left
/// after an even split goes out in `order`, so that a bound is met to the last unit.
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
