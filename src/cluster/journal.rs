//! A bounded record of happenings, which each reader follows from its own place.

use imbl::OrdMap;

#[derive(Clone)]
pub struct Journal<T>(OrdMap<u64, T>);

impl<T: Clone> Journal<T> {
    /// How many have ever been noted.
    pub fn count(&self) -> u64 {
        self.0.get_max().map_or(0, |(number, _)| *number)
    }

    /// Those noted since [`Self::count`] was `seen`.
    pub fn since(&self, seen: u64) -> impl Iterator<Item = &T> {
        self.0.range(seen + 1..).map(|(_, entry)| entry)
    }

    /// Whether some of those have already been dropped.
    pub fn has_dropped_since(&self, seen: u64) -> bool {
        self.count().saturating_sub(seen) > LENGTH
    }

    pub(super) fn note(&mut self, entry: T) {
        let number = self.count() + 1;
        self.0.insert(number, entry);
        self.0.remove(&number.saturating_sub(LENGTH));
    }
}

impl<T> Default for Journal<T> {
    fn default() -> Self {
        Self(OrdMap::new())
    }
}

/// Readers follow within seconds; the length is for the first list of a large cluster.
const LENGTH: u64 = 20_000;
