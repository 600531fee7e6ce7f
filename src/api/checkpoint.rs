//! A VerticalPodAutoscalerCheckpoint, in upstream's format v3.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::{Key, Name, Object};

/// The saved history of one container of one VPA.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, CheckpointStatus>")]
pub struct Checkpoint {
    pub history_id: HistoryId,
    pub status: CheckpointStatus,
    /// JSON that describes the memory windows that have not ended, whose peaks may still rise. Upstream ignores it.
    pub open_windows: Option<String>,
    /// JSON that only the `adaptive` model reads.
    pub profile: Option<String>,
    /// JSON with the total usage of a workload that an HPA scales.
    pub demand: Option<String>,
}

/// The VPA and container that a checkpoint belongs to. The checkpoint's name is ambiguous: VPA `a-b` with container
/// `c` gives the same name as VPA `a` with container `b-c`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HistoryId {
    pub vpa: Key,
    pub container: Name,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CheckpointStatus {
    pub version: String,
    pub last_update_time: Option<Timestamp>,
    pub first_sample_start: Option<Timestamp>,
    pub last_sample_start: Option<Timestamp>,
    pub total_samples_count: u64,
    pub cpu_histogram: SavedHistogram,
    pub memory_histogram: SavedHistogram,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SavedHistogram {
    pub reference_timestamp: Option<Timestamp>,
    /// The weight of each bucket, scaled so that the largest is 10,000.
    pub bucket_weights: BTreeMap<u8, u32>,
    pub total_weight: f64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    vpa_object_name: Name,
    container_name: Name,
}

impl Checkpoint {
    pub const VERSION: &str = "v3";
    const OPEN_WINDOWS: &str = "plimsoll.dev/open-windows";
    const PROFILE: &str = "plimsoll.dev/adaptive-profile";
    const DEMAND: &str = "plimsoll.dev/hpa-demand";

    /// The checkpoint as a Kubernetes object in JSON. If `version` is given, a write succeeds only while the stored object
    /// has that `resourceVersion`.
    pub fn to_json(&self, name: &str, version: Option<&str>) -> String {
        /// The status is most of the object, and is not worth building as a `Value` first.
        #[derive(Serialize)]
        struct Written<'a> {
            #[serde(flatten)]
            rest: Value,
            status: &'a CheckpointStatus,
        }
        let annotations = [
            (Self::OPEN_WINDOWS, &self.open_windows),
            (Self::PROFILE, &self.profile),
            (Self::DEMAND, &self.demand),
        ];
        let annotations: BTreeMap<_, _> =
            annotations.into_iter().filter(|(_, json)| json.is_some()).collect();
        let rest = json!({
        "apiVersion": "autoscaling.k8s.io/v1",
        "kind": "VerticalPodAutoscalerCheckpoint",
        "metadata": {"name": name, "resourceVersion": version, "annotations": annotations},
        "spec": {"vpaObjectName": self.history_id.vpa.name, "containerName": self.history_id.container},
        });
        serde_json::to_string(&Written { rest, status: &self.status }).unwrap_or_default()
    }
}

impl From<Object<Spec, CheckpointStatus>> for Checkpoint {
    fn from(Object { metadata, spec, status, .. }: Object<Spec, CheckpointStatus>) -> Self {
        Self {
            open_windows: metadata.annotations.get(Self::OPEN_WINDOWS).map(Into::into),
            profile: metadata.annotations.get(Self::PROFILE).map(Into::into),
            demand: metadata.annotations.get(Self::DEMAND).map(Into::into),
            history_id: HistoryId {
                vpa: Key::new(metadata.namespace, spec.vpa_object_name),
                container: spec.container_name,
            },
            status,
        }
    }
}
