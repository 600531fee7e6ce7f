//! Exact searches over whole amounts. They ask a predicate, so they share its rounding.

/// The largest value up to `most` that passes, given that smaller values do; `least` if none does.
pub fn largest(least: i64, most: i64, mut passes: impl FnMut(i64) -> bool) -> i64 {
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
pub enum Pace {
    /// Like water finding its level: small wishes are met in full, and large ones share equally.
    Level,
    /// Each covers the same fraction of its way.
    Proportional,
}

/// Goes from the first waypoint through the others for as long as `allowed` holds. What is left
/// after an even split goes out in `order`, so that a bound is met to the last unit.
pub fn furthest(
    waypoints: &[Vec<i64>],
    pace: Pace,
    order: &[usize],
    allowed: impl Fn(&[i64]) -> bool,
) -> Vec<i64> {
    let Some(reached) = waypoints.iter().rposition(|values| allowed(values)) else {
        return waypoints[0].clone();
    };
    let from = &waypoints[reached];
    let Some(to) = waypoints.get(reached + 1) else { return from.clone() };

    let at = |progress: i64| -> Vec<i64> {
        let one = |(&from, &to): (&i64, &i64)| match pace {
            Pace::Level if from <= to => progress.clamp(from, to),
            Pace::Level => (i64::MAX - progress).clamp(to, from),
            Pace::Proportional => {
                from + (i128::from(to - from) * i128::from(progress) / i128::from(i64::MAX)) as i64
            }
        };
        from.iter().zip(to).map(one).collect()
    };
    let progress = largest(0, i64::MAX - 1, |progress| allowed(&at(progress)));
    let (mut values, next) = (at(progress), at(progress + 1));
    for &index in order {
        let before = std::mem::replace(&mut values[index], next[index]);
        if !allowed(&values) {
            values[index] = before;
        }
    }
    values
}
