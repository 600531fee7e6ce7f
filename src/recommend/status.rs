//! Derives a VPA's whole status from its history and the current cluster.

use jiff::Timestamp;

use super::{
    Histories,
    backfill::BackfillState,
    containers::Containers,
    finding::{self, Finding},
    hpa::HpaSizes,
    misconfiguration, signals,
};
use crate::{
    api::{Condition, ContainerRecommendation, Recommendation, UpdateMode, Vpa, VpaStatus},
    cluster::Cluster,
    config::{RecommenderSettings, Settings},
    model::{Owner, OwnerKind, Pod, Resource, Scale},
};

impl Histories {
    /// The status that `vpa` should have. `metrics_failure` is why the last round of samples failed.
    pub fn status(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        metrics_failure: Option<&str>,
        now: Timestamp,
    ) -> VpaStatus {
        let backfill_finding = self.backfill_finding(cluster, settings, vpa, now);
        let containers = Containers::new(cluster, settings, vpa, self, backfill_finding.is_some());
        let Containers { live, template, .. } = &containers;
        let pods = || live.iter().copied().chain(*template);
        let recommendations = containers.recommend(&settings.recommender, now);

        let mut findings = Vec::from_iter(target_problem(cluster, &vpa.target, !live.is_empty()));
        findings.extend(init_container_kill(cluster, vpa, now));
        if live.is_empty() {
            findings.push(Finding::NoPods(vpa.target.clone()));
        }
        if !containers
            .names()
            .any(|name| Resource::ALL.iter().any(|resource| vpa.policy(name).controls(*resource)))
        {
            findings.push(Finding::NothingControlled);
        }
        let failure = metrics_failure.map(|cause| Finding::MetricsUnavailable(cause.into()));
        findings.extend(failure.or_else(|| self.unsampled_pods(cluster, settings, vpa, now)));
        if recommendations.is_empty() {
            let mut kills = live
                .iter()
                .flat_map(|pod| pod.kills.iter().filter(|kill| pod.is_down_because_of(&kill.container)));
            let unsized_kill = kills.find(|kill| !vpa.policy(&kill.container).controls(Resource::Memory));
            findings.push(Finding::NoSamples(unsized_kill.map(|kill| kill.container.clone())));
        }
        findings.extend(self.short_history(&settings.recommender, vpa, &recommendations));
        findings.extend(backfill_finding);
        findings.extend(misconfiguration::unmatched_policies(cluster, vpa));
        let of_each_owner = live.chunk_by(|a, b| a.is_owned_like(b)).map(|pods| pods[0]).chain(*template);
        match of_each_owner.filter_map(|pod| cluster.vpa_for(pod)).find(|winner| winner.key != vpa.key) {
            Some(winner) => findings.push(Finding::Overlap(winner.key.name.clone())),
            None => findings.extend(pods().take(1).flat_map(|pod| {
                hpa_findings(cluster, vpa, pod, &containers.hpa_sizes, self.has_short_demand(&vpa.key))
            })),
        }

        findings.extend(
            cluster.blocked_updates().and_then(|all| all.get(&vpa.key)).cloned().map(Finding::UpdateBlocked),
        );

        let sized_pod =
            pods().next().filter(|_| vpa.changes_new_pods() && vpa.key.namespace != *cluster.own_namespace());
        findings.extend(sized_pod.and_then(|pod| cluster.webhook_fault(pod)).map(Finding::Webhook));

        findings.extend(cluster.updates().put_back(&vpa.key).cloned().map(Finding::PutBack));
        let signals = signals::finding(cluster, settings, vpa, live);
        let are_signals_unknown = signals.is_err();
        findings.extend(signals.ok().flatten());

        let provided = !recommendations.is_empty();
        let mut status = VpaStatus {
            recommendation: provided.then_some(Recommendation { container_recommendations: recommendations }),
            conditions: finding::conditions(provided, &findings, &vpa.status.conditions, now),
            observed_generation: Some(vpa.generation),
        };
        // Until this leader has found out for itself, keep what the previous leader wrote.
        let unknown = [
            (Condition::UPDATE_BLOCKED, cluster.blocked_updates().is_none()),
            (Condition::SIGNALS_UNAVAILABLE, are_signals_unknown),
        ];
        let inherited = unknown
            .into_iter()
            .filter_map(|(kind, is_unknown)| vpa.status.condition(kind).filter(|_| is_unknown));
        inherited.for_each(|condition| status.add(condition.clone()));
        status
    }

    fn short_history(
        &self,
        settings: &RecommenderSettings,
        vpa: &Vpa,
        recommendations: &[ContainerRecommendation],
    ) -> Option<Finding> {
        // For each recommended resource, find the container whose samples cover the least time.
        let shortest = Resource::ALL.into_iter().filter_map(|resource| {
            let entries = recommendations.iter().filter(|entry| entry.target.get(resource).is_some());
            let histories = entries.filter_map(|entry| self.container(&vpa.key, &entry.container_name));
            let covered = histories.map(|history| (history.covered(resource, settings), resource, history));
            covered.min_by_key(|(have, ..)| *have)
        });
        let (short, long): (Vec<_>, Vec<_>) = shortest.partition(|(have, ..)| *have < settings.min_history.0);
        let (have, resource, history) = short.into_iter().min_by_key(|(have, ..)| *have)?;
        Some(Finding::ShortHistory {
            only: (!long.is_empty()).then_some(resource),
            have,
            since: history.sampled.map(|(first, _)| first),
            need: settings.min_history,
            none_in_prometheus: history.backfill_state == BackfillState::FoundNothing,
        })
    }

    /// Adds the condition about stale samples to a status that was published without it.
    pub fn note_stale_samples(&self, cluster: &Cluster, settings: &Settings, vpa: &mut Vpa, now: Timestamp) {
        let finding = self.unsampled_pods(cluster, settings, vpa, now);
        if let Some(finding) =
            finding.filter(|_| vpa.status.condition(Condition::METRICS_UNAVAILABLE).is_none())
        {
            finding.to_condition(&[], now).into_iter().for_each(|condition| vpa.status.add(condition));
        }
    }

    fn backfill_finding(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> Option<Finding> {
        let backfills = self.backfills(cluster, settings, vpa, now);
        let failure = backfills.iter().find_map(|backfill| {
            match &self.container(&vpa.key, &backfill.container)?.backfill_state {
                BackfillState::Failed(cause) => Some(Finding::HistoryUnavailable(cause.clone())),
                _ => None,
            }
        });
        failure.or((!backfills.is_empty()).then_some(Finding::FetchingHistory))
    }
}

/// A Job's pod fails permanently at the first kill, so a pod that was killed in the last hour counts even if it is
/// no longer live.
fn init_container_kill(cluster: &Cluster, vpa: &Vpa, now: Timestamp) -> Option<Finding> {
    let has_just_failed = |pod: &Pod| pod.kills.iter().any(|kill| now.duration_since(kill.at).as_hours() < 1);
    let pods = cluster.pods_of(&vpa.target).into_iter().filter(|pod| pod.is_live() || has_just_failed(pod));
    pods.filter_map(|pod| pod.init_container_kill()).next().map(Finding::InitContainerKilled)
}

/// Why the VPA's target cannot be used, if it cannot. A custom resource that has pods is usable, whatever its
/// `/scale` last returned.
fn target_problem(cluster: &Cluster, target: &Owner, has_pods: bool) -> Option<Finding> {
    let finding = match (&target.kind, cluster.scale(target)) {
        (OwnerKind::Custom { .. }, _) if has_pods => return None,
        (OwnerKind::Custom { group, .. }, _) if !group.contains('.') => Finding::UnknownKind,
        (_, Some(Scale::KindNotServed)) => Finding::KindNotServed,
        (_, Some(Scale::NotScalable)) => Finding::NotScalable,
        (_, Some(Scale::Unreadable(cause))) => {
            return Some(Finding::ScaleUnreadable(target.clone(), cause.clone()));
        }
        (_, scale) if scale == Some(&Scale::Missing) || !cluster.has(target) => Finding::TargetMissing,
        _ => return None,
    };
    Some(finding(target.clone()))
}

fn hpa_findings(
    cluster: &Cluster,
    vpa: &Vpa,
    pod: &Pod,
    sizes: &HpaSizes,
    has_short_demand: bool,
) -> Vec<Finding> {
    let hpa_for = |resource| {
        let mut sized = pod.spec.running().filter(|container| vpa.policy(&container.name).controls(resource));
        sized.find_map(|container| cluster.hpa_depending_on(pod, &container.name, resource))
    };
    let scaled_on = |is_sized: bool| {
        let resources = Resource::ALL
            .into_iter()
            .filter(|it| sizes.obstacle(*it).is_none() == is_sized && hpa_for(*it).is_some());
        let resources: Vec<_> = resources.collect();
        Some((hpa_for(*resources.first()?)?.key.name.clone(), resources))
    };
    let left = scaled_on(false).filter(|_| vpa.mode() != UpdateMode::Off);
    let left = left.and_then(|(hpa, resources)| {
        Some(Finding::HpaConflict { obstacle: sizes.obstacle(*resources.first()?)?.clone(), hpa, resources })
    });
    let sized =
        scaled_on(true).map(|(hpa, resources)| Finding::SizedForHpa { hpa, resources, has_short_demand });
    left.into_iter().chain(sized).collect()
}
