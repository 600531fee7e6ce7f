//! Decides when the removal of an unneeded node may begin.

use jiff::{SignedDuration, Timestamp};

use super::{candidates::Candidate, decision::RemovalDelay, review::Unneeded, settling};
use crate::{
    model::Name,
    plan::{PlanContext, Planner},
    state::{CoolDowns, Removals},
};

/// Returns everything that the removal must wait for. `since` is when the node was first found unneeded.
pub fn delays(
    PlanContext { cluster, settings, now, .. }: &PlanContext,
    Planner { last_scale_up, save_failure, .. }: &Planner,
    removals: &Removals,
    Candidate { node, member, pods, .. }: &Candidate,
    reviewed: &Unneeded,
    since: Timestamp,
) -> Vec<RemovalDelay> {
    let (rules, group) = (&settings.nodes.scale_down, member.group);
    let end = |start: Timestamp, time: SignedDuration| {
        Some(start.checked_add(time).unwrap_or(Timestamp::MAX)).filter(|end| end > now)
    };
    let (group_option, setting, time) = match node.ready {
        true => (group.options.unneeded_time, "nodes.scaleDown.unneededTime", rules.unneeded_time),
        false => (group.options.unready_time, "nodes.scaleDown.unreadyTime", rules.unready_time),
    };
    let (setting, time) = group_option.map_or((setting, time.0), |time| ("its group's option", time));
    let CoolDowns { last_added, last_removed, last_failed, failed_group, .. } = &removals.cool_downs;
    // An open order, or a failure, holds up only its own group.
    let last_added = if last_scale_up.growing_groups.contains(&group.id) { Some(*now) } else { *last_added };
    let last_failed = last_failed.filter(|_| failed_group.as_ref().is_none_or(|failed| *failed == group.id));
    let cool_downs = [
        ("delayAfterAdd", last_added, rules.delay_after_add),
        ("delayAfterDelete", *last_removed, rules.delay_after_delete),
        ("delayAfterFailure", last_failed, rules.delay_after_failure),
    ];

    let earlier = &cluster.state().removals;
    let will_go_too =
        |other: &Name| earlier.unneeded.contains_key(other) || earlier.under_way.contains_key(other);
    let cool_down =
        cool_downs.into_iter().filter_map(|(setting, last, time)| Some((end(last?, time.0)?, setting))).max();
    let active = || removals.under_way.values().filter(|removal| !removal.awaits_deletion());
    let limits = [
        ("maxParallel", rules.max_parallel, active().count()),
        (
            "maxDrains",
            rules.max_drains,
            if pods.is_empty() { 0 } else { active().filter(|removal| removal.target.pods > 0).count() },
        ),
    ];
    let limit = limits.into_iter().find(|(_, max, count)| *count >= max.get() as usize);
    let delays = [
        end(since, time).map(|until| RemovalDelay::UnneededTime(setting, until)),
        (!last_scale_up.is_healthy_for(group)).then_some(RemovalDelay::ClusterUnhealthy),
        cool_down.map(|(until, setting)| RemovalDelay::CoolDown(setting, until)),
        settling::unsettled_reason(last_scale_up, *member, will_go_too)
            .map(|state| RemovalDelay::Unsettled(group.id.clone(), state)),
        settings
            .updater
            .closed_until(*now)
            .filter(|_| !pods.is_empty())
            .map(|opens| RemovalDelay::Window(opens.into())),
        reviewed.delay.clone(),
        end(since, time.saturating_add(MAX_WAIT_FOR_GROWTH))
            .and(reviewed.growth_at_risk.clone())
            .map(RemovalDelay::GrowthFirst),
        end(since, time.saturating_add(MAX_WAIT_FOR_GROWTH))
            .filter(|_| node.ready && !pods.is_empty() && reviewed.awaits_right_sizing)
            .map(|_| RemovalDelay::RightSizingFirst),
        end(since, time.saturating_add(MAX_WAIT_FOR_GROWTH))
            .filter(|_| !pods.is_empty() && reviewed.is_second_choice)
            .map(|_| RemovalDelay::BetterNodesFirst),
        pods.iter()
            .find(|pod| !reviewed.pods.contains(&pod.uid))
            .map(|pod| RemovalDelay::NewPod(pod.key.clone())),
        cluster.reason_not_to_change_nodes(settings, *now).map(RemovalDelay::StandingBy),
        save_failure.clone().map(RemovalDelay::StateNotSaved),
        limit.map(|(setting, max, _)| RemovalDelay::Parallelism(setting, max.get() as usize)),
    ];
    delays.into_iter().flatten().collect()
}

/// A budget may hold a pod's growth up for ever, and that must not keep a node.
const MAX_WAIT_FOR_GROWTH: SignedDuration = SignedDuration::from_mins(30);
