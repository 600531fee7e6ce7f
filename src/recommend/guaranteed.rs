//! Decides how far a Guaranteed container may shrink. Its limit falls with its request, so that takes proof: a long
//! history, and the kubelets' signals.

use jiff::{SignedDuration, Timestamp};

use super::{ContainerHistory, classic::scale, limit_evidence::Entry};
use crate::{
    api::Lowest,
    config::{RecommenderSettings, Settings},
    model::{Container, PerResource, Resource},
};

/// `history` is `None` if another recommender keeps the history. `published` stands in for the signals that an earlier
/// leader has read. `peak` is the lowest memory limit that the known peaks allow.
pub(super) struct Proof<'a> {
    pub entry: &'a Entry,
    pub history: Option<&'a ContainerHistory>,
    pub published: Option<&'a Lowest>,
    pub peak: Option<i64>,
}

impl Proof<'_> {
    /// `tuned` are the container's own settings.
    pub fn lowest(
        &self,
        written: &Container,
        settings: &Settings,
        tuned: &RecommenderSettings,
        now: Timestamp,
    ) -> Option<Lowest> {
        let last_signals = PerResource::from_fn(|resource| self.last_signals(resource, settings, tuned, now));
        let limits = PerResource::from_fn(|resource| {
            let written = last_signals[resource].and(written.limit(resource))?;
            let lowest = match resource {
                Resource::Memory => self.peak?,
                // No sample shows what a start needs, so a part of the written limit always stays.
                Resource::Cpu => {
                    let highest = self.history.and_then(|history| history.histograms.cpu.percentile(1.0));
                    scale(highest.unwrap_or(0), 1.0 + tuned.limit_margin()).max(written / MOST_CPU_SHRINK)
                }
            };
            Some(lowest.min(written))
        });
        let at = last_signals.cpu.max(last_signals.memory)?;
        (limits != PerResource::default()).then_some(Lowest { at, limits })
    }

    /// When the resource's signals were last read. `None` if that is too long ago, or the history is too short.
    fn last_signals(
        &self,
        resource: Resource,
        settings: &Settings,
        tuned: &RecommenderSettings,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let seen = self.entry.signals_seen.as_ref().and_then(|seen| seen.times[resource]);
        let published = self.published.filter(|lowest| lowest.limits[resource].is_some());
        let last = seen.map(|(_, last)| last).max(published.map(|lowest| lowest.at))?;
        let length = match (self.history, published) {
            (Some(history), None) => history.covered(resource, tuned),
            // A gap in the samples does not take back what has been proven.
            (Some(history), Some(_)) => history.span(),
            (None, None) => last.duration_since(seen?.0),
            (None, Some(_)) => SignedDuration::MAX,
        };
        (length >= settings.sizing.lower_limits_after.0
            && now.duration_since(last) < MAX_TIME_WITHOUT_SIGNALS)
            .then_some(last)
    }
}

const MOST_CPU_SHRINK: i64 = 4;
const MAX_TIME_WITHOUT_SIGNALS: SignedDuration = SignedDuration::from_hours(24);
