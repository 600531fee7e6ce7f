//! A bounded log of changes. Each reader remembers how far it has read.

use imbl::OrdMap;

#[derive(Clone)]
pub struct Journal<T>(OrdMap<u64, T>);

impl<T: Clone> Journal<T> {
    /// How many entries have ever been added.
    pub fn count(&self) -> u64 {
        self.0.get_max().map_or(0, |(number, _)| *number)
    }

    /// The entries that were added since [`Self::count`] returned `seen`.
    pub fn since(&self, seen: u64) -> impl Iterator<Item = &T> {
        self.0.range(seen + 1..).map(|(_, entry)| entry)
    }

    /// Whether the reader has fallen so far behind that [`Self::since`] misses some entries.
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

/// Readers catch up within seconds. The journal is this long to hold the first list of a large cluster.
const LENGTH: u64 = 20_000;
