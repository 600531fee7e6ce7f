//! The changes that plimsoll has made, as the ConfigMap `plimsoll-history` keeps them: JSON lines, oldest first.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::gzip::{LONGEST_PLAIN_TEXT, compress, decompress};
use crate::model::{ConfigMap, Key, Name, Owner, joined, truncated};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History(pub Vec<PastChange>);

/// One change to a node, or the same change to several pods of a workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastChange {
    pub at: Timestamp,
    pub action: ChangeKind,
    /// The kind of the workload, or `Node`, or `NodeGroup`.
    pub kind: Name,
    #[serde(rename = "name")]
    pub key: Key,
    /// The latest pods that got this change.
    #[serde(default)]
    pub pods: Vec<Name>,
    /// How many more pods got it.
    #[serde(default)]
    pub more_pods: u32,
    /// The values before and after.
    pub change: Name,
    #[serde(default)]
    pub is_shrink: bool,
    pub reason: Name,
    pub message: Name,
    pub outcome: ChangeOutcome,
    /// More about the outcome.
    #[serde(default)]
    pub detail: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ChangeKind {
    Resize,
    Eviction,
    /// The webhook began to give new pods this size.
    Admission,
    ScaleUp,
    ScaleDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ChangeOutcome {
    UnderWay,
    Done,
    Failed,
    Undone,
}

impl History {
    pub const CONFIG_MAP: &str = "plimsoll-history";

    pub fn what_is_kept() -> String {
        format!(
            "The last {MAX_CHANGES} changes are kept, and at most {MAX_CHANGES_PER_SUBJECT} of one workload. The same change to several pods is one row."
        )
    }

    /// A line that cannot be read is skipped.
    pub fn read(config_map: &ConfigMap) -> Self {
        let mut text = config_map.data.get(KEY).unwrap_or_default().as_bytes().to_vec();
        config_map
            .binary_data
            .get(COMPRESSED_KEY)
            .into_iter()
            .for_each(|gzip| _ = decompress(gzip, &mut text));
        let lines = text.split(|byte| *byte == b'\n');
        Self(lines.filter_map(|line| serde_json::from_slice(line).ok()).take(MAX_CHANGES).collect())
    }

    /// A merge patch of the ConfigMap. The oldest changes are left out if the rest would not fit.
    pub fn patch(&self) -> Value {
        let mut changes = &self.0[..];
        loop {
            let text: String = changes.iter().map(|change| json!(change).to_string() + "\n").collect();
            let gzip = (text.len() > LONGEST_PLAIN_TEXT).then(|| compress(&text));
            if gzip.as_ref().is_none_or(|gzip| gzip.len() <= MAX_BYTES) {
                let (plain, gzip) =
                    (gzip.is_none().then_some(text), gzip.map(|gzip| BASE64_STANDARD.encode(gzip)));
                return json!({"data": {KEY: plain}, "binaryData": {COMPRESSED_KEY: gzip}});
            }
            changes = &changes[changes.len().div_ceil(4)..];
        }
    }

    /// Returns false if the change was merged into a recent one that differs only in its pods.
    pub fn add(&mut self, mut change: PastChange) -> bool {
        for text in [&mut change.change, &mut change.message, &mut change.detail] {
            *text = truncated(text, LONGEST_MESSAGE).into();
        }
        let latest = self.0.iter_mut().rfind(|earlier| earlier.has_the_subject_of(&change));
        if let Some(latest) = latest.filter(|latest| latest.is_repeated_by(&change)) {
            latest.pods.retain(|pod| !change.pods.contains(pod));
            latest.pods.append(&mut change.pods);
            let excess = latest.pods.drain(..latest.pods.len().saturating_sub(MAX_POD_NAMES)).count();
            latest.more_pods = latest.more_pods.saturating_add(excess as u32);
            (latest.outcome, latest.detail) = (change.outcome, change.detail);
            return false;
        }
        // A workload that changes often loses its own oldest change, and not another workload's.
        let of_subject =
            || self.0.iter().enumerate().filter(|(_, earlier)| earlier.has_the_subject_of(&change));
        let oldest = of_subject().rev().nth(MAX_CHANGES_PER_SUBJECT - 1).map(|(at, _)| at);
        oldest
            .or((self.0.len() >= MAX_CHANGES).then_some(0))
            .into_iter()
            .for_each(|at| drop(self.0.remove(at)));
        self.0.push(change);
        true
    }
}

impl PastChange {
    /// A change that is under way, and has no details yet.
    pub fn new(action: ChangeKind, kind: &str, key: Key, at: Timestamp) -> Self {
        Self {
            at,
            action,
            kind: kind.into(),
            key,
            pods: Vec::new(),
            more_pods: 0,
            change: Name::default(),
            is_shrink: false,
            reason: Name::default(),
            message: Name::default(),
            outcome: ChangeOutcome::UnderWay,
            detail: Name::default(),
        }
    }

    pub fn is_about(&self, workload: &Owner) -> bool {
        *self.kind == *workload.kind.name() && self.key == workload.key
    }

    pub fn is_about_node(&self, name: &Name) -> bool {
        &*self.kind == "Node" && self.key.name == *name
    }

    pub fn has_the_subject_of(&self, other: &Self) -> bool {
        (&self.key, &self.kind) == (&other.key, &other.kind)
    }

    /// Such as `Deployment/shop/web` or `Node/node-1`.
    pub fn subject(&self) -> String {
        joined(
            [&self.kind, &self.key.namespace, &self.key.name].into_iter().filter(|part| !part.is_empty()),
            "/",
        )
    }

    /// Such as `web-0 +2 more`.
    pub fn pods_in_brief(&self) -> String {
        match (self.pods.first(), self.pods.len().saturating_add(self.more_pods as usize)) {
            (None, _) => String::new(),
            (Some(first), 1) => first.to_string(),
            (Some(first), count) => format!("{first} +{} more", count - 1),
        }
    }

    pub fn how_it_ended(&self) -> String {
        let outcome = match self.outcome {
            ChangeOutcome::UnderWay => "under way",
            ChangeOutcome::Done => "done",
            ChangeOutcome::Failed => "failed",
            ChangeOutcome::Undone => "undone",
        };
        if self.detail.is_empty() { outcome.into() } else { format!("{outcome}: {}", self.detail) }
    }

    fn is_repeated_by(&self, later: &Self) -> bool {
        let has_gone_well =
            |change: &Self| matches!(change.outcome, ChangeOutcome::UnderWay | ChangeOutcome::Done);
        (self.action, &self.change, &self.message) == (later.action, &later.change, &later.message)
            && (self.outcome == later.outcome || (has_gone_well(self) && has_gone_well(later)))
            && later.at.duration_since(self.at) < MERGED_WITHIN
    }
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Resize => "resize",
            Self::Eviction => "eviction",
            Self::Admission => "new pods",
            Self::ScaleUp => "scale-up",
            Self::ScaleDown => "scale-down",
        })
    }
}

const KEY: &str = "changes.jsonl";
const COMPRESSED_KEY: &str = "changes.jsonl.gz";
const MAX_CHANGES: usize = 2000;
const MAX_CHANGES_PER_SUBJECT: usize = 100;
const MAX_POD_NAMES: usize = 5;
const LONGEST_MESSAGE: usize = 600;
const MAX_BYTES: usize = 512 << 10;
const MERGED_WITHIN: SignedDuration = SignedDuration::from_mins(10);
