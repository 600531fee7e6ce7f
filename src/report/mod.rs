//! Decisions gathered for people and scripts to read. The field names are a stable interface.

mod table;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    api::{Condition, Vpa},
    cluster::Cluster,
    config::Settings,
    disruption::{self, Facts, Means, Memory, Verdict},
    model::{Key, Name, Pod},
    nodes::{self, Notice, ScaleUp, Withdrawal},
    providers::cluster_api,
    sizing::{self, Change, Sizer},
};

/// What the daemon would do now, and why.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    dry_run: bool,
    workloads: Vec<Workload>,
    scale_ups: Vec<ScaleUp>,
    withdrawals: Vec<Withdrawal>,
    node_notes: Vec<String>,
    pending_pods: Vec<PendingPod>,
    unusable_groups: Vec<UnusableGroup>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Workload {
    namespace: Name,
    vpa: Name,
    target: String,
    update_mode: String,
    /// From the size that is written to the size that a new pod gets.
    changes: Vec<Change>,
    notes: Vec<Reason>,
    pods: Vec<RunningPod>,
}

#[derive(Serialize)]
struct RunningPod {
    name: Name,
    action: Action,
    #[serde(flatten)]
    why: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Evict,
    Resize,
    Keep,
}

#[derive(Serialize)]
struct PendingPod {
    namespace: Name,
    name: Name,
    #[serde(flatten)]
    why: Reason,
}

#[derive(Serialize)]
struct UnusableGroup {
    group: Name,
    message: String,
}

#[derive(Serialize)]
struct Reason {
    reason: String,
    message: String,
}

impl Plan {
    pub fn new(cluster: &Cluster, settings: &Settings, facts: &Facts, now: Timestamp) -> Self {
        let provider = &settings.nodes.cluster_api;
        let grow = |cluster: &Cluster| {
            let growth = provider
                .enabled
                .then(|| nodes::plan(cluster, settings, &cluster_api::groups(cluster, provider), now));
            (cluster.with_state(growth.as_ref().map(|it| it.state.clone()).unwrap_or_default()), growth)
        };
        let mut memory = Memory::recall(cluster);
        let (mut cluster, mut growth) = grow(&memory.review(cluster, settings, now));
        let mut verdicts = disruption::plan(&cluster, settings, facts, now);
        // The updater's demands go to the scaler, and its answers back.
        memory.note_demands(&verdicts, now);
        if memory.updates.demands().ne(cluster.updates().demands()) {
            (cluster, growth) = grow(&cluster.with_updates(memory.updates));
            verdicts = disruption::plan(&cluster, settings, facts, now);
        }
        let cluster = &cluster;
        let sizer = Sizer::new(cluster, settings);
        let mut pods = BTreeMap::<Key, Vec<RunningPod>>::new();
        for verdict in verdicts {
            pods.entry(verdict.vpa.key.clone()).or_default().push(verdict.into());
        }
        let workloads = cluster
            .vpas()
            .map(|vpa| Workload::new(cluster, &sizer, vpa, pods.remove(&vpa.key).unwrap_or_default()));
        let mut plan = Self {
            dry_run: settings.dry_run,
            workloads: workloads.collect(),
            scale_ups: Vec::new(),
            withdrawals: Vec::new(),
            node_notes: Vec::new(),
            pending_pods: Vec::new(),
            unusable_groups: Vec::new(),
        };
        if let Some(nodes::Plan { scale_ups, withdrawals, answers, notices, unusable, .. }) = growth {
            (plan.scale_ups, plan.withdrawals) = (scale_ups, withdrawals);
            plan.node_notes.extend(notices.iter().map(|notice| match notice {
                Notice::InvalidDelay(pod, _) => format!("pod {}: {notice}", pod.key),
                Notice::PodsRefused(workload) => {
                    format!("{} {}: {notice}", workload.id.kind.name(), workload.id.key)
                }
                _ => notice.to_string(),
            }));
            plan.pending_pods.extend(
                answers.iter().map(|(pod, answer)| PendingPod::new(pod, Reason::new(answer.label(), answer))),
            );
            plan.unusable_groups.extend(
                unusable.iter().cloned().map(|it| UnusableGroup { group: it.id, message: it.problem }),
            );
        } else {
            let why =
                || Reason::new("NoProvider", "no node provider is enabled; see nodes.clusterApi.enabled");
            plan.pending_pods.extend(cluster.pods_needing_nodes().map(|pod| PendingPod::new(pod, why())));
        }
        plan.pending_pods.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        plan
    }
}

impl Workload {
    fn new(cluster: &Cluster, sizer: &Sizer, vpa: &Vpa, mut pods: Vec<RunningPod>) -> Self {
        pods.sort_by(|a, b| a.name.cmp(&b.name));
        let is_notable =
            |it: &&Condition| (it.status == "True") != (it.kind == Condition::RECOMMENDATION_PROVIDED);
        let conditions = vpa.status.conditions.iter().filter(is_notable).filter(|it| {
            !it.message.is_empty()
                && ![Condition::CAPPED, Condition::OVERLAP, Condition::UPDATE_BLOCKED].contains(&&*it.kind)
        });
        let mut notes: Vec<_> = conditions.map(|it| Reason::new(&it.kind, &it.message)).collect();
        notes.sort_by(|a, b| a.message.cmp(&b.message));
        notes.dedup_by(|a, b| a.message == b.message);

        let example = cluster.example_pod(&vpa.target);
        let mut changes = Vec::new();
        match (example.and_then(|pod| cluster.vpa_for(pod)), example.map(|pod| sizer.size(pod))) {
            (Some(winner), _) if winner.key != vpa.key => {
                notes.push(Reason::new(
                    "Overlap",
                    format!("the VPA {} governs these pods instead", winner.key.name),
                ));
            }
            (_, Some(Ok(sized))) => {
                changes = sizing::changes(&sized.written, &sized.spec);
                notes.extend(sized.caps.iter().map(|cap| Reason::new(cap.source.label(), cap)));
            }
            (_, Some(Err(untouched))) => notes.push(Reason::new(untouched.label(), untouched)),
            (_, None) if notes.is_empty() => {
                notes.push(Reason::new("NoPods", format!("{} was not found", vpa.target)))
            }
            (_, None) => {}
        }
        Self {
            namespace: vpa.key.namespace.clone(),
            vpa: vpa.key.name.clone(),
            target: format!("{}/{}", vpa.target.kind.name(), vpa.target.key.name),
            update_mode: vpa.mode().to_string(),
            changes,
            notes,
            pods,
        }
    }
}

impl From<Verdict> for RunningPod {
    fn from(Verdict { pod, decision, .. }: Verdict) -> Self {
        let (action, why) = match decision.map(|action| *action) {
            Ok(disruption::Action { motive, means, .. }) => match means {
                Means::Evict(None) => (Action::Evict, Reason::new(motive.label(), motive)),
                Means::Evict(Some(cause)) => {
                    (Action::Evict, Reason::new(motive.label(), format!("{motive}; {cause}")))
                }
                Means::Resize(_) => (Action::Resize, Reason::new(motive.label(), motive)),
            },
            Err(hold) => (Action::Keep, Reason::new(hold.label(), &hold)),
        };
        Self { name: pod.key.name.clone(), action, why }
    }
}

impl PendingPod {
    fn new(pod: &Pod, why: Reason) -> Self {
        Self { namespace: pod.key.namespace.clone(), name: pod.key.name.clone(), why }
    }
}

impl Reason {
    fn new(reason: &str, message: impl ToString) -> Self {
        Self { reason: reason.into(), message: message.to_string() }
    }
}
