//! A non-decreasing, piecewise linear function that is cheap to update one piece at a time and cheap to invert.

use std::collections::BTreeMap;

/// The function's value is stored at one point, `cursor`. Each search walks from there, and is short because the
/// answer is usually close to the previous answer.
#[derive(Default)]
pub struct Curve {
    /// The points at which the slope changes, and by how much. No point is negative.
    slope_changes: BTreeMap<i128, i128>,
    cursor: i128,
    value: i128,
    /// The slope to the right of `cursor`.
    slope: i128,
}

impl Curve {
    pub fn add_constant(&mut self, amount: i128) {
        self.value += amount;
    }

    /// Adds a function that is zero up to `from`, rises with this slope up to `to`, and is then flat.
    pub fn add_ramp(&mut self, from: i128, to: i128, slope: i128) {
        for (point, change) in [(from, slope), (to, -slope)] {
            let slope_change = self.slope_changes.entry(point).or_default();
            *slope_change += change;
            if *slope_change == 0 {
                self.slope_changes.remove(&point);
            }
            if point <= self.cursor {
                self.value += change * (self.cursor - point);
                self.slope += change;
            }
        }
    }

    /// The largest point at which the value is at most `limit`, or zero if there is no such point. `None` if the
    /// value never exceeds `limit`.
    pub fn last_within(&mut self, limit: i128) -> Option<i128> {
        while self.value > limit && self.cursor > 0 {
            let previous = self.slope_changes.range(..self.cursor).next_back().map_or(0, |(point, _)| *point);
            self.slope -= self.slope_changes.get(&self.cursor).unwrap_or(&0);
            self.value -= self.slope * (self.cursor - previous);
            self.cursor = previous;
        }
        if self.value > limit {
            return Some(0);
        }
        for (&next, &change) in self.slope_changes.range(self.cursor + 1..) {
            let value = self.value + self.slope * (next - self.cursor);
            if value > limit {
                return Some(self.cursor + (limit - self.value) / self.slope);
            }
            (self.cursor, self.value, self.slope) = (next, value, self.slope + change);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_curve_agrees_with_a_plain_sum_through_additions_and_removals() {
        let (mut random, mut curve) = (fastrand::Rng::with_seed(0), Curve::default());
        let mut ramps: Vec<(i128, i128, i128)> = Vec::new();
        for _ in 0..2000 {
            if ramps.len() > random.usize(..12) {
                let (from, to, slope) = ramps.swap_remove(random.usize(..ramps.len()));
                curve.add_ramp(from, to, -slope);
            } else {
                let (from, slope) = (random.i128(0..40), random.i128(0..5));
                let to = from + random.i128(0..20);
                ramps.push((from, to, slope));
                curve.add_ramp(from, to, slope);
            }
            let sum = |x: i128| {
                ramps.iter().map(|&(from, to, slope)| slope * (x.clamp(from, to) - from)).sum::<i128>()
            };
            let limit = random.i128(-5..150);
            let expected = (0..100).find(|x| sum(*x) > limit).map(|x| (x - 1).max(0));
            assert_eq!(curve.last_within(limit), expected);
        }
    }
}
