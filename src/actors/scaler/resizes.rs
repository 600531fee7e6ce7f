//! Writes the groups' sizes, and remembers each write until a listing shows it.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::fleet::Inventory;
use crate::{
    actors::Term,
    cluster::Cluster,
    config::Settings,
    model::{Name, NodeGroup},
    plan::scale_up::{self, Notice, Plan},
    providers::{Resize, ResizeError},
    state::Setback,
};

#[derive(Default)]
pub struct Resizes {
    written: BTreeMap<Name, Written>,
    /// Failures in a row that may have been passing ones.
    strikes: BTreeMap<Name, u32>,
    /// The groups whose growth got no answer and never showed, with the cause.
    lapsed: BTreeMap<Name, String>,
}

struct Written {
    at: Instant,
    superseded: Name,
    target: u32,
    doomed: Vec<Name>,
    /// Why it is not known to have landed.
    doubt: Option<String>,
}

pub enum Outcome {
    Done,
    /// The group changed meanwhile, or the failure may pass.
    Unsettled,
    /// The next listing tells what is left to do.
    Postponed,
    Refused,
    WithdrawalFailed(ResizeError),
}

impl Outcome {
    pub fn calls_for_a_new_plan(&self) -> bool {
        matches!(self, Self::Unsettled | Self::Refused)
    }
}

impl Resizes {
    pub fn apply_own_writes(&mut self, Inventory { groups, origins, .. }: &mut Inventory) {
        self.written.retain(|id, Written { at, superseded, target, doomed, doubt }| {
            let Some(group) = groups.usable.iter_mut().find(|group| group.id == *id) else {
                return at.elapsed() < LONGEST_LAG;
            };
            let is_older = origins.get(id).is_some_and(|(_, listed)| listed < at);
            let is_unchanged = group.version == *superseded;
            if !(is_older || is_unchanged && at.elapsed() < LONGEST_LAG) {
                let cause = doubt.take().filter(|_| is_unchanged && *target > group.target);
                self.lapsed.extend(cause.map(|cause| (id.clone(), cause)));
                return false;
            }
            group.target = *target;
            group
                .instances
                .iter_mut()
                .filter(|it| doomed.contains(&it.id))
                .for_each(|it| it.terminating = true);
            true
        });
    }

    /// Returns the outcome for each group, and enters it in the plan's state and notices.
    pub async fn carry_out(
        &mut self,
        (context, cluster, inventory): (&Term, &Cluster, &Inventory),
        settings: &Settings,
        plan: &mut Plan,
    ) -> BTreeMap<Name, Outcome> {
        let mut outcomes = BTreeMap::new();
        if plan.stand_by.is_some() {
            return outcomes;
        }
        for (group, cause) in std::mem::take(&mut self.lapsed) {
            outcomes.insert(group.clone(), back_off(&group, cause, settings, plan));
        }
        let growth = plan.scale_ups.iter().map(|up| (&up.group, up.to, &[][..]));
        let changes = growth.chain(plan.withdrawals.iter().map(|it| (&it.group, it.to, &it.instances[..])));
        let changes: Vec<_> = changes.filter(|(group, ..)| !outcomes.contains_key(*group)).collect();
        let began = Timestamp::now();
        let results = self.write((context, cluster, inventory), changes).await;
        self.strikes
            .retain(|id, _| results.iter().any(|(group, _, result)| group.id == *id && result.is_err()));
        for (group, size, result) in results {
            let added = size.checked_sub(group.target);
            if let Some(added) = added.filter(|_| matches!(result, Ok(()) | Err(ResizeError::InDoubt(_)))) {
                scale_up::note_resize(&mut plan.state, group, size, began);
                metrics::counter!("plimsoll_nodes_added_total", "group" => group.id.to_string())
                    .increment(added.into());
                metrics::counter!("cluster_autoscaler_scaled_up_nodes_total").increment(added.into());
            }
            let outcome = match result {
                Ok(()) => Outcome::Done,
                Err(ResizeError::Changed) if added.is_some() => Outcome::Unsettled,
                Err(ResizeError::Changed | ResizeError::InDoubt(_)) => Outcome::Postponed,
                Err(error) if added.is_none() => Outcome::WithdrawalFailed(error),
                // It may have landed, so trying the same group again is safe, and turning to another is not.
                Err(ResizeError::Passing(_)) if self.strike(&group.id) < MOST_STRIKES => Outcome::Unsettled,
                Err(error) => back_off(&group.id, failed(size, &error), settings, plan),
            };
            outcomes.insert(group.id.clone(), outcome);
        }
        outcomes
    }

    /// Each change is of a group, to a size, with the instances that go.
    pub async fn write<'a>(
        &mut self,
        (context, cluster, inventory): (&Term, &Cluster, &'a Inventory),
        changes: Vec<(&Name, u32, &[Name])>,
    ) -> Vec<(&'a NodeGroup, u32, Result<(), ResizeError>)> {
        let (may_write, mut writes) = (|| context.mandate.is_valid(), Vec::new());
        for (id, to, doomed) in changes {
            let found = inventory.groups.get(id).zip(inventory.origins.get(id));
            writes.extend(found.map(|(group, (provider, _))| {
                let write = timeout(
                    LONGEST_WRITE,
                    provider.resize(cluster, Resize { group, to, doomed, may_write: &may_write }),
                );
                let late =
                    |_| Err(ResizeError::InDoubt(format!("no answer within {}s", LONGEST_WRITE.as_secs())));
                async move { (group, to, doomed, write.await.unwrap_or_else(late)) }
            }));
        }
        let results: Vec<_> = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES).collect().await;
        let results = results.into_iter().map(|(group, target, doomed, result)| {
            match &result {
                Ok(()) => tracing::info!(group = %group.id, from = group.target, to = target, "resized"),
                Err(ResizeError::Changed) => {}
                Err(error) => tracing::warn!(group = %group.id, %error, "cannot resize"),
            }
            if let Ok(()) | Err(ResizeError::InDoubt(_)) = result {
                let earlier = self.written.remove(&group.id).into_iter().flat_map(|it| it.doomed);
                let written = Written {
                    at: Instant::now(),
                    superseded: group.version.clone(),
                    target,
                    doomed: earlier.chain(doomed.iter().cloned()).collect(),
                    doubt: result.as_ref().err().map(|error| failed(target, error)),
                };
                self.written.insert(group.id.clone(), written);
            }
            (group, target, result)
        });
        results.collect()
    }

    fn strike(&mut self, group: &Name) -> u32 {
        *self.strikes.entry(group.clone()).and_modify(|strikes| *strikes += 1).or_insert(1)
    }
}

fn failed(size: u32, error: &ResizeError) -> String {
    format!("the resize to {size} failed: {error}")
}

fn back_off(group: &Name, cause: String, settings: &Settings, plan: &mut Plan) -> Outcome {
    let record = plan.state.groups.entry(group.clone()).or_default();
    let backoff =
        scale_up::back_off(record, &settings.nodes, (Setback::ResizeRefused, cause), Timestamp::now());
    plan.notices.push(Notice::BackedOff(group.clone(), backoff));
    Outcome::Refused
}

const CONCURRENT_WRITES: usize = 8;
const MOST_STRIKES: u32 = 3;
const LONGEST_WRITE: Duration = Duration::from_secs(40);
/// A write that no listing has shown by then did not land.
const LONGEST_LAG: Duration = Duration::from_mins(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn growth_that_got_no_answer_counts_until_it_shows_or_lapses() {
        let mut resizes = Resizes::default();
        for id in ["lost", "landed"] {
            let (at, doubt) = (Instant::now(), Some("no answer".into()));
            let written = Written { at, superseded: "1".into(), target: 3, doomed: Vec::new(), doubt };
            resizes.written.insert(id.into(), written);
        }
        let mut targets = |listed: [u32; 2]| {
            let mut inventory = Inventory::default();
            inventory.groups.usable.extend(["lost", "landed"].into_iter().zip(listed).map(|(id, target)| {
                NodeGroup { id: id.into(), target, version: target.to_string().into(), ..Default::default() }
            }));
            resizes.apply_own_writes(&mut inventory);
            inventory.groups.usable.iter().map(|group| group.target).collect::<Vec<_>>()
        };
        assert_eq!(targets([1, 1]), [3, 3]);
        tokio::time::advance(LONGEST_LAG).await;
        assert_eq!(targets([1, 3]), [1, 3]);
        assert_eq!(resizes.lapsed, [("lost".into(), "no answer".into())].into());
    }
}
