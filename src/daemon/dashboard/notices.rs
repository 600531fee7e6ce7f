//! The banners on every page: whatever stops or limits the whole daemon.

use jiff::Timestamp;

use crate::{
    cluster::{Kind, StandBy},
    daemon::{endpoints::Endpoints, leadership::Role},
    report::note_on_switches,
};

impl Endpoints {
    pub(super) fn notices(&self, role: &Role) -> Vec<String> {
        let (cluster, settings, now) =
            (self.context.store.snapshot(), self.context.settings(), Timestamp::now());
        let is_down =
            |gauge: &str| matches!(role, Role::Leader { gauges, .. } if gauges.value(gauge) == Some(0.0));
        let stand_by =
            settings.as_ref().and_then(|settings| cluster.reason_not_to_change_nodes(settings, now));
        let registration = self.registration.borrow().as_ref().err().map(ToString::to_string);
        let webhook = registration.or(cluster.probe_failure().map(ToString::to_string));
        let decided =
            if let Role::Leader { decisions, .. } = role { decisions.latest() } else { Default::default() };
        let unusable =
            decided.growth.iter().flat_map(|plan| &*plan.unusable).filter(|it| !it.is_of_another_cluster);
        let outage = unusable
            .clone()
            .next()
            .filter(|_| decided.growth.iter().all(|plan| plan.groups.len() <= unusable.clone().count()));
        let stalled = decided.growth_at.filter(|at| {
            settings
                .as_ref()
                .is_some_and(|it| now.duration_since(*at).as_secs() > 3 * it.nodes.interval.seconds() + 60)
        });
        let faults = [
            outage.map(|it| format!("Node groups cannot be scaled. {}: {}.", it.id, it.problem)),
            stalled.map(|at| {
                format!(
                    "The scaler has made no pass since {at:.0}, so no node is added. The log has the cause."
                )
            }),
            self.context
                .store
                .live(Kind::CORE)
                .err()
                .map(|cause| format!("What is shown may be out of date: {cause}.")),
            self.context
                .settings_fault
                .borrow()
                .as_ref()
                .map(|fault| format!("The latest settings are not in force: {fault}")),
            webhook.map(|cause| format!("New pods are not sized, and no pod is evicted: {cause}.")),
            settings
                .as_ref()
                .and_then(|settings| cluster.upstream(settings, now))
                .map(|cause| format!("{cause}.")),
            stand_by.map(|cause| match cause {
                StandBy::DryRun => format!("{cause}, so nothing shown here is carried out."),
                StandBy::ClusterAutoscaler(_) => format!("{cause}, so plimsoll adds and removes no node."),
            }),
        ];
        let switches = [
            (
                is_down("plimsoll_metrics_api_up"),
                "The metrics API cannot be read, so recommendations stand still and nothing shrinks. Check that kubectl top pod works.",
            ),
            (
                is_down("plimsoll_state_saved"),
                "The ConfigMap plimsoll-state is full or cannot be written, so plimsoll does less. The log has the cause.",
            ),
        ];
        faults
            .into_iter()
            .flatten()
            .chain(switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, text)| text.into()))
            .chain(settings.as_deref().and_then(note_on_switches).map(Into::into))
            .collect()
    }
}
