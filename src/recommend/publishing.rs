//! Holds back a change of a recommendation that nobody would act on yet.
//!
//! With a young history the target flips between neighbouring buckets and the bounds move at every
//! sample. Writing each of those would be most of the daemon's API calls, and half of its CPU.

use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;

use super::Histories;
use crate::{
    api::{Condition, ContainerRecommendation, UpdateMode, Vpa, VpaStatus},
    cluster::Cluster,
    config::Settings,
    model::{Resource, ResourceList},
};

/// How long a VPA's published recommendation, and its latest targets, have been what they are.
#[derive(Default)]
pub(super) struct Ages {
    published: Age,
    targets: Age,
}

#[derive(Default)]
struct Age {
    fingerprint: u64,
    since: Timestamp,
}

impl Age {
    fn seconds<'a>(&mut self, lists: impl Iterator<Item = &'a ResourceList>, now: Timestamp) -> i64 {
        let mut hasher = DefaultHasher::new();
        lists.for_each(|list| Resource::ALL.map(|resource| list.amount(resource)).hash(&mut hasher));
        if std::mem::replace(&mut self.fingerprint, hasher.finish()) != self.fingerprint {
            self.since = now;
        }
        now.duration_since(self.since).as_secs()
    }
}

impl Histories {
    /// The status `latest`, but with the published recommendation for as long as that one will do.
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
        let figures =
            published.containers().iter().flat_map(|it| [&it.lower_bound, &it.target, &it.upper_bound]);
        let is_old = ages.published.seconds(figures, now) >= REFRESH_PASSES * interval;
        let targets = latest.containers().iter().flat_map(|it| [&it.target, &it.uncapped_target]);
        let has_settled = ages.targets.seconds(targets, now) >= SETTLING_PASSES * interval;

        let pairs = || published.containers().iter().zip(latest.containers());
        let can_wait = !is_old
            && !is_written_anyway(published, &latest)
            && pairs().all(|(published, latest)| {
                Resource::ALL
                    .into_iter()
                    .all(|resource| Step { published, latest, resource }.can_wait(cluster, vpa, has_settled))
            });
        if can_wait {
            VpaStatus { recommendation: published.recommendation.clone(), ..latest }
        } else {
            latest
        }
    }
}

/// Sizing adds the condition `Capped` afterwards.
fn is_written_anyway(published: &VpaStatus, latest: &VpaStatus) -> bool {
    let [before, after] = [published, latest].map(|it| it.containers().iter().map(|it| &it.container_name));
    published.observed_generation.is_some_and(|seen| Some(seen) != latest.observed_generation)
        || published.conditions.iter().filter(|it| it.kind != Condition::CAPPED).ne(&latest.conditions)
        || before.ne(after)
}

/// The change in one resource of one container.
struct Step<'a> {
    published: &'a ContainerRecommendation,
    latest: &'a ContainerRecommendation,
    resource: Resource,
}

impl Step<'_> {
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
            let [was_outside, is_outside] = [published, latest].map(|it| {
                request < it.lower_bound.amount(resource) || request > it.upper_bound.amount(resource)
            });
            was_outside == is_outside && !(is_outside && has_moved && is_updated)
        })
    }
}

/// A small change of the target is published once it has lasted for this many passes.
const SETTLING_PASSES: i64 = 5;
/// Any other change is published after this many.
const REFRESH_PASSES: i64 = 30;
