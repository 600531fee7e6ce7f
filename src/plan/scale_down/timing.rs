//! When a node that is not needed may begin to go.

use jiff::{SignedDuration, Timestamp};

use super::{candidates::Candidate, decision::Delay, progress};
use crate::{
    plan::{resize::Scene, scale_up},
    state::{Removals, Stage},
};

/// It has been unneeded `since`, and `turn` is what one of its pods is waiting for.
pub fn delay(
    Scene { settings, now, .. }: &Scene,
    (growth, removals): (&scale_up::Plan, &Removals),
    Candidate { node, member: member @ (group, _), pods, .. }: &Candidate,
    (since, turn): (Timestamp, Option<Delay>),
) -> Option<Delay> {
    let rules = &settings.nodes.scale_down;
    let end = |start: Timestamp, time: SignedDuration| {
        Some(start.checked_add(time).unwrap_or(Timestamp::MAX)).filter(|end| end > now)
    };
    let (own, setting, time) = match node.ready {
        true => (group.options.unneeded_time, "nodes.scaleDown.unneededTime", rules.unneeded_time),
        false => (group.options.unready_time, "nodes.scaleDown.unreadyTime", rules.unready_time),
    };
    let (setting, time) = own.map_or((setting, time.0), |time| ("its group's option", time));
    let cool_downs = [
        ("delayAfterAdd", removals.last_added, rules.delay_after_add),
        ("delayAfterDelete", removals.last_removed, rules.delay_after_delete),
        ("delayAfterFailure", removals.last_failed, rules.delay_after_failure),
    ];
    let cool_down =
        cool_downs.into_iter().filter_map(|(setting, last, time)| Some((end(last?, time.0)?, setting))).max();
    let active = || removals.under_way.values().filter(|removal| removal.stage < Stage::Accepted);
    let limits = [
        ("maxParallel", rules.max_parallel, active().count()),
        (
            "maxDrains",
            rules.max_drains,
            if pods.is_empty() { 0 } else { active().filter(|it| it.pods > 0).count() },
        ),
    ];
    let limit = limits.into_iter().find(|(_, most, count)| *count >= most.get() as usize);
    let delays = [
        end(since, time).map(|until| Delay::Timer(setting, until)),
        (!growth.health.is_healthy).then_some(Delay::ClusterUnhealthy),
        cool_down.map(|(until, setting)| Delay::CoolDown(setting, until)),
        progress::unsettled(growth, *member).map(|state| Delay::Unsettled(group.id.clone(), state)),
        settings
            .updater
            .closed_until(*now)
            .filter(|_| !pods.is_empty())
            .map(|opens| Delay::Window(opens.into())),
        turn,
        growth.stand_by.clone().map(Delay::StandingBy),
        limit.map(|(setting, most, _)| Delay::Parallelism(setting, most.get() as usize)),
    ];
    delays.into_iter().flatten().next()
}
