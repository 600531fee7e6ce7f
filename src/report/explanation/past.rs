//! What has happened to a subject: OOM kills, and plimsoll's own changes.

use std::{cmp::Reverse, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

use super::Subject;
use crate::{
    api::Vpa,
    cluster::Cluster,
    model::{Name, Pod, Resource},
    report::{Document, Tone},
    state::{ChangeOutcome, PastChange},
};

/// Both lists have the newest entry first.
#[derive(Serialize)]
pub struct Past {
    kills: Vec<PastKill>,
    changes: Vec<PastChange>,
}

#[derive(Serialize)]
struct PastKill {
    at: Timestamp,
    /// `None` if the pod has gone, or its status does not show the kill.
    pod: Option<Name>,
    container: Name,
    /// The memory limit at the time, in bytes.
    limit: Option<i64>,
}

impl Past {
    pub(super) fn new(cluster: &Cluster, subject: &Subject, vpa: Option<&Vpa>, pods: &[&Arc<Pod>]) -> Self {
        let in_statuses = pods.iter().flat_map(|pod| {
            pod.kills.iter().map(|kill| PastKill {
                at: kill.at,
                pod: Some(pod.key.name.clone()),
                container: kill.container.clone(),
                limit: cluster.size_at_kill(pod, kill).and_then(|size| size.limit),
            })
        });
        let mut kills: Vec<_> = in_statuses.collect();
        for evidence in
            vpa.iter().filter(|_| !matches!(subject, Subject::Pod(_))).flat_map(|vpa| &vpa.limit_evidence.0)
        {
            let Some(kill) = evidence.oom_kill.filter(|kill| kills.iter().all(|known| known.at != kill.at))
            else {
                continue;
            };
            let limit = Some(kill.limit).filter(|limit| *limit > 0);
            let put_back = vpa.and_then(|vpa| cluster.updates().put_back(&vpa.key));
            let pod = put_back.filter(|it| it.harm.at == kill.at).map(|it| it.harm.pod.clone());
            kills.push(PastKill { at: kill.at, pod, container: evidence.container.clone(), limit });
        }
        kills.sort_by_key(|kill| Reverse(kill.at));

        let is_relevant = |change: &PastChange| match subject {
            Subject::Node(name) => change.is_about_node(name),
            Subject::Workload(owner) if change.is_about(owner) => true,
            _ => vpa.is_some_and(|vpa| change.is_about(&vpa.target)),
        };
        let mut changes: Vec<_> = cluster.history().0.into_iter().rev().filter(is_relevant).collect();
        // An admission is recorded a moment after its time.
        changes.sort_by_key(|change| Reverse(change.at));
        Self { kills, changes }
    }

    /// When each change was made, and what it was.
    pub fn changes(&self) -> impl Iterator<Item = (Timestamp, String)> {
        self.changes.iter().map(|it| (it.at, format!("{} {} ({})", it.action, it.change, it.how_it_ended())))
    }

    pub fn describe(&self, page: &mut Document) {
        let kills = self.kills.iter().take(MOST_ROWS).map(|PastKill { at, pod, container, limit }| {
            let limit = limit.map_or("none".into(), |bytes| Resource::Memory.roughly(bytes));
            vec![
                format!("{at:.0}"),
                pod.as_deref().unwrap_or("an earlier pod").into(),
                container.to_string(),
                limit,
            ]
        });
        page.add("OOM kills", &["Time", "Pod", "Container", "Memory limit"], kills);
        let changes = self.changes.iter().take(MOST_ROWS).map(|change| {
            let values =
                if change.change.is_empty() { String::new() } else { format!("{}, because ", change.change) };
            let tone = if matches!(change.outcome, ChangeOutcome::Failed | ChangeOutcome::Undone) {
                Tone::Blocked
            } else {
                Tone::Plain
            };
            let action = format!("{} {}", change.action, change.pods_in_brief());
            (
                tone,
                vec![
                    format!("{:.0}", change.at),
                    action.trim_end().into(),
                    format!("{values}{} ({})", change.message, change.how_it_ended()),
                ],
            )
        });
        let title = match self.changes.len() {
            ..=MOST_ROWS => "Changes by plimsoll".into(),
            count => format!("The last {MOST_ROWS} of {count} changes by plimsoll"),
        };
        page.add_toned(&title, &["Time", "Action", "What and why (outcome)"], changes);
    }
}

const MOST_ROWS: usize = 15;
