//! A journal of OOM kills. It holds each victim, so a kill counts even if its pod is gone by the
//! time that the recommender looks.

use std::sync::Arc;

use imbl::OrdMap;

use crate::model::{Kill, Pod};

#[derive(Clone, Default)]
pub struct Kills(OrdMap<u64, (Arc<Pod>, Kill)>);

impl Kills {
    /// How many have ever been noted.
    pub fn count(&self) -> u64 {
        self.0.get_max().map_or(0, |(number, _)| *number)
    }

    /// Those noted since [`Self::count`] was `seen`.
    pub fn since(&self, seen: u64) -> impl Iterator<Item = &(Arc<Pod>, Kill)> {
        self.0.range(seen + 1..).map(|(_, entry)| entry)
    }

    pub(super) fn note(&mut self, pod: &Arc<Pod>, kill: &Kill) {
        let number = self.count() + 1;
        self.0.insert(number, (pod.clone(), kill.clone()));
        self.0.remove(&number.saturating_sub(LENGTH));
    }
}

/// The recommender reads it within seconds; the length is for the first list of a large cluster.
const LENGTH: u64 = 20_000;
