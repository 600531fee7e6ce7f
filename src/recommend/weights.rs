//! The weight of each bucket of a histogram.
//!
//! A container's usage falls in a few neighbouring buckets, so the weights from the lowest to the highest of those are
//! kept in one array. That takes a third of the memory of a map.

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    first_bucket: u8,
    /// Neither end is zero.
    weights: Box<[f64]>,
}

impl Weights {
    /// The buckets that have any weight, lowest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u8, f64)> + Clone {
        let buckets =
            self.weights.iter().enumerate().map(|(at, weight)| (self.first_bucket + at as u8, *weight));
        buckets.filter(|(_, weight)| *weight > 0.0)
    }

    pub fn get(&self, bucket: u8) -> f64 {
        self.index_of(bucket).map_or(0.0, |at| self.weights[at])
    }

    pub fn set(&mut self, bucket: u8, weight: f64) {
        match self.index_of(bucket).filter(|_| weight > 0.0) {
            Some(at) => self.weights[at] = weight,
            None => {
                *self = self.iter().filter(|(other, _)| *other != bucket).chain([(bucket, weight)]).collect()
            }
        }
    }

    pub fn add(&mut self, bucket: u8, weight: f64) {
        self.set(bucket, self.get(bucket) + weight);
    }

    fn index_of(&self, bucket: u8) -> Option<usize> {
        bucket.checked_sub(self.first_bucket).map(usize::from).filter(|at| *at < self.weights.len())
    }
}

impl FromIterator<(u8, f64)> for Weights {
    fn from_iter<I: IntoIterator<Item = (u8, f64)>>(buckets: I) -> Self {
        let (mut all, mut lowest, mut highest) = ([0.0; 256], u8::MAX, 0);
        for (bucket, weight) in buckets.into_iter().filter(|(_, weight)| *weight > 0.0) {
            (all[usize::from(bucket)], lowest, highest) = (weight, lowest.min(bucket), highest.max(bucket));
        }
        match lowest <= highest {
            true => Self { first_bucket: lowest, weights: all[lowest.into()..=highest.into()].into() },
            false => Self::default(),
        }
    }
}
