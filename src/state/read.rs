//! Reads the state ConfigMap's data.

use std::{
    collections::BTreeSet,
    fmt,
    hash::{BuildHasher, BuildHasherDefault},
    sync::Arc,
};

use fnv::FnvHasher;

use super::{
    COMPRESSED_RECORDS_KEY, Omission, RECORDS_KEY, State, VERSION, VERSION_KEY, gzip::decompress, version_1,
};
use crate::model::{Labels, shortened, truncated};

/// The decoded contents of the state ConfigMap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredState {
    pub state: Arc<State>,
    pub omissions: BTreeSet<Omission>,
    pub unreadable: Vec<Unreadable>,
    /// The checksum of the records as they are stored. `None` if there are no records, or they are in the earlier
    /// format.
    pub checksum: Option<u64>,
}

/// A record that is damaged, or that a later release wrote.
#[derive(Clone, Debug, PartialEq)]
pub struct Unreadable {
    pub text: String,
    pub error: String,
}

impl StoredState {
    pub fn read(data: &Labels, binary_data: &Labels) -> Self {
        let mut stored = Self::default();
        // Each write removes the keys of version 1. If they are present, an older release wrote last, as after a
        // rollback, so they are more recent than any records.
        if version_1::KEYS.iter().any(|key| data.get(key).is_some()) {
            version_1::read(data, &mut stored);
        } else if let Some(compressed) = binary_data.get(COMPRESSED_RECORDS_KEY) {
            stored.checksum = Some(checksum(compressed));
            let mut text = Vec::new();
            let outcome = decompress(compressed, &mut text);
            stored.read_lines(&String::from_utf8_lossy(&text));
            outcome.unwrap_or_else(|error| stored.set_aside(COMPRESSED_RECORDS_KEY, error));
        } else if let Some(text) = data.get(RECORDS_KEY) {
            stored.checksum = Some(checksum(text));
            stored.read_lines(text);
        }
        if let Some(version) = data.get(VERSION_KEY).filter(|version| *version != VERSION) {
            let error = format!("this release knows version {VERSION}, and may miss records");
            stored.set_aside(&format!("{VERSION_KEY}: {version}"), error);
        }
        Arc::make_mut(&mut stored.state).addable_nodes.sort_by(|a, b| a.group.cmp(&b.group));
        stored
    }

    fn read_lines(&mut self, text: &str) {
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            match serde_json::from_str(line) {
                Ok(record) => self.add(record),
                Err(error) => self.set_aside(line, error),
            }
        }
    }

    pub(super) fn set_aside(&mut self, text: &str, error: impl fmt::Display) {
        if self.unreadable.len() < MOST_UNREADABLE {
            let text = truncated(text, LONGEST_UNREADABLE).into();
            self.unreadable.push(Unreadable { text, error: shortened(&error.to_string()) });
        }
    }
}

pub(super) fn checksum(records: &str) -> u64 {
    BuildHasherDefault::<FnvHasher>::default().hash_one(records)
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.error, truncated(&self.text, 120))
    }
}

const MOST_UNREADABLE: usize = 1000;
const LONGEST_UNREADABLE: usize = 8 << 10;
