//! Encodes the state as the ConfigMap's data, and omits parts of it if the whole does not fit.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::model::truncated;

use base64::{Engine, prelude::BASE64_STANDARD};

use serde_json::{Value, json};

use super::{
    COMPRESSED_RECORDS_KEY, LONGEST_TEXT, Omission, RECORDS_KEY, SET_ASIDE_KEY, State, Unreadable, VERSION,
    VERSION_KEY,
    gzip::{LONGEST_PLAIN_TEXT, compress},
    read::checksum,
    record::Record,
    version_1,
};

pub struct Encoded {
    /// The records as JSON lines, or the gzip of those lines in base64.
    records: String,
    is_compressed: bool,
    /// How much of the ConfigMap's 1 MiB the records take.
    pub bytes: usize,
    pub omissions: BTreeSet<Omission>,
}

impl State {
    pub fn encode(&self) -> Encoded {
        self.encode_within(ROOM_FOR_RECORDS)
    }

    /// If the state does not fit, first omits the data that is only used in reports. Then omits the largest
    /// namespaces and templates, so that no tenant can crowd out the others. Operations are never omitted.
    pub(super) fn encode_within(&self, max_bytes: usize) -> Encoded {
        let (mut state, mut omissions) = (self.clone(), BTreeSet::new());
        loop {
            let omitted = omissions.iter().cloned().map(Record::Omitted);
            let text = lines(omitted.chain(state.records()));
            let compressed = (text.len() > LONGEST_PLAIN_TEXT.min(max_bytes)).then(|| compress(&text));
            let bytes = compressed.as_ref().map_or(text.len(), Vec::len);
            let excess =
                bytes.saturating_sub(max_bytes).max(text.len().saturating_sub(LONGEST_TEXT).div_ceil(100));
            let more_omissions =
                if excess > 0 { state.next_omissions(&omissions, excess) } else { Vec::new() };
            if more_omissions.is_empty() {
                let is_compressed = compressed.is_some();
                let records = compressed.map_or(text, |gzip| BASE64_STANDARD.encode(gzip));
                return Encoded { records, is_compressed, bytes, omissions };
            }
            omissions.extend(more_omissions);
            state.omit(&omissions);
        }
    }

    /// The parts to omit next, to free about `excess` more bytes.
    fn next_omissions(&self, earlier: &BTreeSet<Omission>, mut excess: usize) -> Vec<Omission> {
        if self.polled_groups.is_some() {
            return vec![Omission::PolledGroups];
        } else if !self.updates.vpas.is_empty() && !earlier.contains(&Omission::Messages) {
            return vec![Omission::Messages];
        }
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for record in self.records() {
            let part = match &record {
                Record::Vpa { vpa, .. } => Omission::Namespace(vpa.namespace.clone()),
                Record::Group { group, record } if record.learnt.is_some() => {
                    Omission::Template(group.clone())
                }
                Record::AddableNode(node) => Omission::Template(node.group.clone()),
                _ => continue,
            };
            parts.entry(part).or_default().push(record);
        }
        let size = |records: Vec<Record>| compress(&lines(records.into_iter())).len();
        let mut parts: Vec<_> = parts.into_iter().map(|(part, records)| (part, size(records))).collect();
        parts.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let needed = parts.into_iter().take_while(|(_, bytes)| {
            let is_needed = excess > 0;
            excess = excess.saturating_sub(*bytes);
            is_needed
        });
        needed.map(|(part, _)| part).collect()
    }
}

impl Encoded {
    /// The checksum that [`super::StoredState`] will have once these records are read back.
    pub fn checksum(&self) -> u64 {
        checksum(&self.records)
    }

    /// A merge patch of the ConfigMap. It keeps a copy of the `unreadable` records, for a person to look at.
    pub fn patch(&self, unreadable: &[Unreadable]) -> Value {
        let mut patch = json!({
            "data": {VERSION_KEY: VERSION, RECORDS_KEY: (!self.is_compressed).then_some(&self.records)},
            "binaryData": {COMPRESSED_RECORDS_KEY: self.is_compressed.then_some(&self.records)},
        });
        version_1::KEYS.iter().for_each(|key| patch["data"][key] = Value::Null);
        if !unreadable.is_empty() {
            let copy: String = unreadable.iter().map(|record| format!("{}\n", record.text)).collect();
            patch["data"][SET_ASIDE_KEY] = truncated(&copy, ROOM_FOR_UNREADABLE).into();
        }
        patch
    }
}

fn lines(records: impl Iterator<Item = Record>) -> String {
    records.map(|record| serde_json::to_string(&record).expect("every map has string keys") + "\n").collect()
}

const ROOM_FOR_UNREADABLE: usize = 16 << 10;
/// A ConfigMap holds 1 MiB, and the last good settings take up to 64 KiB.
const ROOM_FOR_RECORDS: usize = (1 << 20) - (65 << 10) - ROOM_FOR_UNREADABLE;
