//! Grows the node groups that `nodes` chooses, and tells each pending pod what was decided.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use tokio::{
    task::block_in_place,
    time::{Instant, sleep, timeout},
};

use super::{Census, Context, record_pass, state};
use crate::{
    cluster::{Cluster, Kind},
    config::Settings,
    feed::{Failure, FeedState},
    model::{BrokenGroup, Name, NodeGroup, NodeGroups},
    nodes::{self, Answer, ScaleUp},
    providers::cluster_api,
};

struct Scaler {
    context: Context,
    /// Resizes by group, until the watch shows them.
    written: BTreeMap<Name, Written>,
    /// The cache's count of unschedulable pods at the last pass.
    pods_seen: u64,
    census: Census,
}

struct Written {
    superseded_version: Name,
    target: u32,
}

/// Whether a pass left work that should not wait a whole interval.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Done,
    RetrySoon,
}

pub async fn run(context: Context) {
    let census = Census::new("plimsoll_pending_pods");
    let mut scaler = Scaler { context: context.clone(), written: BTreeMap::new(), pods_seen: 0, census };
    let (mut last, mut outcome) = (None, Pass::Done);
    while context.next_pass(last, |settings| settings.nodes.interval, scaler.wake(outcome)).await.is_some() {
        let _ = timeout(LONGEST_BATCH, scaler.rest_of_the_burst()).await;
        let Some(settings) = context.settings() else { continue };
        let began = *last.insert(Instant::now());
        outcome = scaler.pass(&settings).await;
        record_pass("scaler", began.elapsed());
    }
}

impl Scaler {
    async fn wake(&self, outcome: Pass) {
        match outcome {
            Pass::RetrySoon => sleep(QUIET_SPELL).await,
            Pass::Done => self.new_pod_since(self.pods_seen).await,
        }
    }

    /// Pods turn unschedulable one by one, and pack better together.
    async fn rest_of_the_burst(&self) {
        let mut seen = self.pods_seen;
        while let latest = self.context.store.snapshot().pods_turned_unschedulable()
            && latest > seen
        {
            seen = latest;
            let _ = timeout(QUIET_SPELL, self.new_pod_since(seen)).await;
        }
    }

    async fn new_pod_since(&self, seen: u64) {
        self.context.store.when(|cluster| cluster.pods_turned_unschedulable() > seen).await;
    }

    async fn pass(&mut self, settings: &Settings) -> Pass {
        let store = &self.context.store;
        let (core, provider) = (store.live(Kind::CORE), store.live(Kind::CLUSTER_API));
        let cluster = store.snapshot();
        self.pods_seen = cluster.pods_turned_unschedulable();
        // Without a provider the pending pods are another autoscaler's business.
        if !settings.nodes.cluster_api.enabled {
            self.census.publish(std::iter::empty());
            return Pass::Done;
        }
        let groups = match (core, provider) {
            (Ok(()), Ok(())) => {
                let groups = self.with_own_writes(cluster_api::groups(&cluster));
                let state = block_in_place(|| nodes::state(&cluster, settings, &groups, Timestamp::now()));
                state::publish(&self.context, &cluster, &state).await;
                groups
            }
            (Ok(()), Err(FeedState::Failing(kind, failure))) if !failure.is(410) => {
                let problem = FeedState::Failing(kind, failure).to_string();
                NodeGroups {
                    usable: Vec::new(),
                    broken: vec![BrokenGroup { id: "clusterApi".into(), problem }],
                }
            }
            _ => return Pass::RetrySoon,
        };
        let plan = block_in_place(|| nodes::plan(&cluster, settings, &groups, Timestamp::now()));
        self.census.publish(plan.answers.iter().map(|(_, answer)| answer.label()));

        let mut setbacks = BTreeMap::new();
        for scale_up in &plan.scale_ups {
            let Some(group) = groups.usable.iter().find(|group| group.id == scale_up.group) else { continue };
            let outcome = if settings.dry_run {
                Err(Setback::DryRun)
            } else {
                self.grow(&cluster, group, scale_up).await
            };
            setbacks.extend(outcome.err().map(|setback| (&group.id, setback)));
        }

        let events = &self.context.events;
        for (pod, answer) in &plan.answers {
            match answer {
                Answer::Triggers(ScaleUp { group, from, to, .. }) => match setbacks.get(group) {
                    None => events.normal(&**pod, "TriggeredScaleUp", answer),
                    Some(Setback::Superseded) => {}
                    Some(setback) => events.normal(
                        &**pod,
                        "NotTriggerScaleUp",
                        format!("pod didn't trigger scale-up: group {group} should grow from {from} to {to}, but {setback}"),
                    ),
                },
                Answer::Refused(_) => events.normal(&**pod, "NotTriggerScaleUp", answer),
                Answer::AwaitsNode(_) | Answer::Fits(_) | Answer::Nominated(_) => {}
            }
        }
        if setbacks.values().any(|setback| matches!(setback, Setback::Superseded)) {
            Pass::RetrySoon
        } else {
            Pass::Done
        }
    }

    fn with_own_writes(&mut self, mut groups: NodeGroups) -> NodeGroups {
        self.written.retain(|id, written| {
            let stale = groups
                .usable
                .iter_mut()
                .find(|group| group.id == *id && group.version == written.superseded_version);
            stale.map(|group| group.target = written.target).is_some()
        });
        groups
    }

    async fn grow(
        &mut self,
        cluster: &Cluster,
        group: &NodeGroup,
        scale_up: &ScaleUp,
    ) -> Result<(), Setback> {
        let ScaleUp { from, to, .. } = *scale_up;
        match cluster_api::resize(&self.context.client, cluster, group, to).await.map_err(Failure::from) {
            Ok(()) => {
                self.written.insert(
                    group.id.clone(),
                    Written { superseded_version: group.version.clone(), target: to },
                );
                tracing::info!(group = %group.id, from, to, "scaled up");
                metrics::counter!("plimsoll_nodes_added_total", "group" => group.id.to_string())
                    .increment((to - from).into());
                Ok(())
            }
            Err(failure) if failure.is(409) => Err(Setback::Superseded),
            Err(error) => {
                tracing::warn!(group = %group.id, %error, "cannot scale up");
                metrics::counter!("plimsoll_scale_up_failures_total", "group" => group.id.to_string())
                    .increment(1);
                Err(Setback::Failed(error))
            }
        }
    }
}

/// Why a planned scale-up was not made.
#[derive(Debug, thiserror::Error)]
enum Setback {
    #[error("dryRun is on")]
    DryRun,
    #[error("it changed meanwhile")]
    Superseded,
    #[error("the resize failed: {0}")]
    Failed(Failure),
}

const QUIET_SPELL: Duration = Duration::from_millis(500);
const LONGEST_BATCH: Duration = Duration::from_secs(2);
