//! Writes the groups' sizes, and remembers each write until the watch shows it.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;

use crate::{
    cluster::Cluster,
    config::Settings,
    feed::Failure,
    model::{Name, NodeGroup, NodeGroups, Setback},
    nodes::{self, Notice, Plan},
    providers::cluster_api,
};

#[derive(Default)]
pub struct Resizes {
    /// The version that a write superseded, and the target that it set.
    written: BTreeMap<Name, (Name, u32)>,
    /// Failures in a row that may have been passing ones.
    strikes: BTreeMap<Name, u32>,
}

pub enum Outcome {
    Done,
    DryRun,
    /// The group changed meanwhile, or the failure may pass.
    Unsettled,
    Refused,
    WithdrawalFailed(Failure),
}

impl Outcome {
    pub fn calls_for_a_new_plan(&self) -> bool {
        matches!(self, Self::Unsettled | Self::Refused)
    }
}

impl Resizes {
    pub fn with_own_writes(&mut self, mut groups: NodeGroups) -> NodeGroups {
        self.written.retain(|id, (superseded, target)| {
            let stale =
                groups.usable.iter_mut().find(|group| group.id == *id && group.version == *superseded);
            stale.map(|group| group.target = *target).is_some()
        });
        groups
    }

    /// Returns the outcome for each group, and enters it in the plan's state and notices.
    pub async fn carry_out(
        &mut self,
        client: Option<&Client>,
        cluster: &Cluster,
        settings: &Settings,
        groups: &NodeGroups,
        plan: &mut Plan,
    ) -> BTreeMap<Name, Outcome> {
        let growth = plan.scale_ups.iter().map(|up| (&up.group, up.to, &[][..]));
        let changes = growth.chain(plan.withdrawals.iter().map(|it| (&it.group, it.to, &it.instances[..])));
        let Some(client) = client.filter(|_| !settings.dry_run) else {
            let outcome = || if settings.dry_run { Outcome::DryRun } else { Outcome::Unsettled };
            return changes.map(|(group, ..)| (group.clone(), outcome())).collect();
        };
        let (began, mut writes) = (Timestamp::now(), Vec::new());
        for (id, size, doomed) in changes {
            writes.extend(groups.usable.iter().find(|group| group.id == *id).map(|group| async move {
                (
                    group,
                    size,
                    cluster_api::resize(client, cluster, group, size, doomed).await.map_err(Failure::from),
                )
            }));
        }
        let results: Vec<_> = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES).collect().await;
        self.strikes
            .retain(|id, _| results.iter().any(|(group, _, result)| group.id == *id && result.is_err()));
        let outcomes = results.into_iter().map(|(group, size, result)| {
            let outcome = match result {
                Ok(()) => self.note_success(group, size, plan, began),
                Err(failure) => self.note_failure(group, size, failure, settings, plan),
            };
            (group.id.clone(), outcome)
        });
        outcomes.collect()
    }

    fn note_success(&mut self, group: &NodeGroup, size: u32, plan: &mut Plan, began: Timestamp) -> Outcome {
        self.written.insert(group.id.clone(), (group.version.clone(), size));
        tracing::info!(group = %group.id, from = group.target, to = size, "resized");
        if let Some(added) = size.checked_sub(group.target) {
            nodes::note_resize(&mut plan.state, &group.id, (group.target, size), began);
            metrics::counter!("plimsoll_nodes_added_total", "group" => group.id.to_string())
                .increment(added.into());
            metrics::counter!("cluster_autoscaler_scaled_up_nodes_total").increment(added.into());
        }
        Outcome::Done
    }

    fn note_failure(
        &mut self,
        group: &NodeGroup,
        size: u32,
        failure: Failure,
        settings: &Settings,
        plan: &mut Plan,
    ) -> Outcome {
        if failure.is(409) || failure.is(404) {
            return Outcome::Unsettled;
        }
        tracing::warn!(group = %group.id, error = %failure, "cannot resize");
        if size < group.target {
            return Outcome::WithdrawalFailed(failure);
        }
        // A write without an answer may have landed. It is conditional, so trying the same group
        // again is safe, and turning to another is not.
        let strikes = self.strikes.entry(group.id.clone()).or_default();
        *strikes += 1;
        if *strikes < MOST_STRIKES && !matches!(failure, Failure::Refused { code: 400..429, .. }) {
            return Outcome::Unsettled;
        }
        let record = plan.state.groups.entry(group.id.clone()).or_default();
        let cause = (Setback::ResizeRefused, format!("the resize to {size} failed: {failure}"));
        plan.notices.push(Notice::BackedOff(
            group.id.clone(),
            nodes::back_off(record, &settings.nodes, cause, Timestamp::now()),
        ));
        Outcome::Refused
    }
}

const CONCURRENT_WRITES: usize = 8;
const MOST_STRIKES: u32 = 3;
