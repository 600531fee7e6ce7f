//! Delays publishing a change of a recommendation that nothing would act on yet.
//!
//! With a short history, the target flips between neighbouring buckets and the bounds move at every sample. Writing
//! each such change would account for most of the daemon's API calls, and half of its CPU.

use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;

use super::Histories;
use crate::{
    api::{Condition, ContainerRecommendation, LimitEvidence, UpdateMode, Vpa, VpaStatus},
    cluster::Cluster,
    config::Settings,
    model::{PerResource, Resource},
};

/// How long a VPA's published recommendation, and each of its latest targets, have stayed unchanged.
#[derive(Default)]
pub(super) struct Ages {
    published: Age,
    /// Tracks the VPA's spec and annotations, to detect an edit.
    spec: Age,
    /// By container.
    targets: Box<[PerResource<Age>]>,
}

/// A value's hash and the time when it last changed. This is kept small because every target has one.
#[derive(Clone, Copy, Default)]
struct Age {
    fingerprint: u32,
    /// The lowest bits of a Unix time.
    since: u32,
}

impl Age {
    /// Records the current value, and returns the seconds for which it has been unchanged.
    fn update(&mut self, value: impl IntoIterator<Item = impl Hash>, now: Timestamp) -> i64 {
        let mut hasher = DefaultHasher::new();
        value.into_iter().for_each(|part| part.hash(&mut hasher));
        let (fingerprint, now) = (hasher.finish() as u32, now.as_second() as u32);
        if self.fingerprint != fingerprint {
            *self = Self { fingerprint, since: now };
        }
        now.wrapping_sub(self.since).into()
    }
}

impl Histories {
    /// Returns `latest`, but with the published recommendation if the new recommendation can wait.
    pub fn worth_publishing(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        latest: VpaStatus,
        now: Timestamp,
    ) -> VpaStatus {
        let (published, interval) = (&vpa.status, settings.recommender.interval.seconds());
        let ages = &mut self.entry(&vpa.key, now).ages;
        let amounts = published
            .containers()
            .iter()
            .flat_map(|entry| [&entry.lower_bound, &entry.target, &entry.upper_bound]);
        let amounts = amounts.map(|list| Resource::ALL.map(|resource| list.amount(resource)));
        let is_old = ages.published.update(amounts, now) >= REFRESH_PASSES * interval;
        let annotations = vpa.annotations.iter().filter(|(key, _)| &***key != LimitEvidence::ANNOTATION);
        let (is_known, earlier) = (!ages.targets.is_empty(), ages.spec.fingerprint);
        ages.spec.update([(vpa.spec_hash, annotations.collect::<Vec<_>>())], now);
        let is_edited = is_known && earlier != ages.spec.fingerprint;
        if ages.targets.len() != latest.containers().len() {
            ages.targets = latest.containers().iter().map(|_| PerResource::default()).collect();
        }

        let mut can_wait = !is_old && !is_edited && !is_written_anyway(published, &latest);
        for ((published, latest), ages) in
            published.containers().iter().zip(latest.containers()).zip(&mut ages.targets)
        {
            for resource in Resource::ALL {
                let targets = [&latest.target, &latest.uncapped_target].map(|list| list.amount(resource));
                let has_settled = ages[resource].update(targets, now) >= SETTLING_PASSES * interval;
                can_wait = can_wait
                    && TargetChange { published, latest, resource }.can_wait(cluster, vpa, has_settled);
            }
        }
        if can_wait {
            VpaStatus { recommendation: published.recommendation.clone(), ..latest }
        } else {
            latest
        }
    }
}

/// Whether the status must be written for another reason than its amounts. `Capped` is ignored, because sizing adds
/// that condition later.
fn is_written_anyway(published: &VpaStatus, latest: &VpaStatus) -> bool {
    let [before, after] =
        [published, latest].map(|status| status.containers().iter().map(|entry| &entry.container_name));
    published.observed_generation.is_some_and(|seen| Some(seen) != latest.observed_generation)
        || published
            .conditions
            .iter()
            .filter(|condition| condition.kind != Condition::CAPPED)
            .ne(&latest.conditions)
        || before.ne(after)
}

/// The change in one resource of one container.
struct TargetChange<'a> {
    published: &'a ContainerRecommendation,
    latest: &'a ContainerRecommendation,
    resource: Resource,
}

impl TargetChange<'_> {
    fn can_wait(&self, cluster: &Cluster, vpa: &Vpa, has_settled: bool) -> bool {
        let Self { published, latest, resource } = *self;
        let targets =
            [(&published.target, &latest.target), (&published.uncapped_target, &latest.uncapped_target)]
                .map(|(published, latest)| (published.amount(resource), latest.amount(resource)));
        let has_moved = targets.iter().any(|(published, latest)| published != latest);
        let is_near = targets.iter().all(|targets| match *targets {
            (Some(published), Some(latest)) => published.abs_diff(latest) <= published.unsigned_abs() / 4,
            (published, latest) => published == latest,
        });
        let may_follow_a_kill = resource == Resource::Memory && vpa.limit_evidence.has_kill();
        if has_moved && (has_settled || !is_near || may_follow_a_kill) {
            return false;
        }
        // The updater acts at once on a pod that is outside its bounds.
        let is_updated = !matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial);
        let mut specs: Vec<_> = cluster.pods_of(&vpa.target).into_iter().map(|pod| pod.applied()).collect();
        specs.dedup();
        specs.iter().filter_map(|spec| spec.container(&latest.container_name)).all(|container| {
            let request = container.resources.requests.amount(resource);
            let [was_outside, is_outside] = [published, latest].map(|entry| {
                request < entry.lower_bound.amount(resource) || request > entry.upper_bound.amount(resource)
            });
            was_outside == is_outside && !(is_outside && has_moved && is_updated)
        })
    }
}

/// A small change of the target is published once it has lasted for this many passes.
const SETTLING_PASSES: i64 = 5;
/// A delayed change of any kind is published once the published recommendation is this many passes old.
const REFRESH_PASSES: i64 = 30;
