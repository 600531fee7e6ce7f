//! Reads the ConfigMap `plimsoll-state`.

use std::io::read_to_string;

use base64::prelude::*;
use flate2::read::GzDecoder;
use serde_json::Value;

use super::{Testbed, text};

pub const STATE: &str = "/api/v1/namespaces/plimsoll/configmaps/plimsoll-state";

impl Testbed {
    /// The stored records of one kind, such as `removal`.
    pub fn stored(&self, kind: &str) -> Vec<Value> {
        let config_map = self.api.try_get(STATE).unwrap_or_default();
        let lines = match config_map["binaryData"]["records.jsonl.gz"].as_str() {
            Some(gzip) => read_to_string(GzDecoder::new(&BASE64_STANDARD.decode(gzip).unwrap()[..])).unwrap(),
            None => text(&config_map["data"]["records.jsonl"]).to_owned(),
        };
        let records = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[kind].take());
        records.filter(|record| !record.is_null()).collect()
    }

    /// The step of each stored operation of one kind.
    pub fn stored_steps(&self, kind: &str) -> Vec<String> {
        self.stored(kind).iter().map(|record| text(&record["operation"]["step"]).to_owned()).collect()
    }
}
