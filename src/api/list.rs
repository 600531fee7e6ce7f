//! Reads a JSON list as it arrives, one item at a time, so that the whole list is never in memory.

use serde::{Deserialize, de::Error as _};
use serde_json::{Deserializer, Error, value::RawValue};

#[derive(Default)]
pub struct ListReader {
    unread: Vec<u8>,
    /// An incomplete value is parsed again only when `unread` has doubled to this length, which keeps the total
    /// work linear.
    retry_at_length: usize,
    last_read: LastRead,
    metadata: ListMetadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: Option<String>,
    #[serde(rename = "continue")]
    pub next_page: Option<String>,
}

/// The part of the list that was read last.
#[derive(Default)]
enum LastRead {
    #[default]
    Nothing,
    FieldSeparator,
    Name(String),
    Colon(String),
    Field,
    Bracket,
    Item,
    ItemSeparator,
    Everything,
}

impl ListReader {
    /// Adds `bytes` to the input, and calls `on_item` with the JSON of each item that is found complete.
    pub fn feed(&mut self, bytes: &[u8], on_item: &mut impl FnMut(&str)) -> Result<(), Error> {
        self.unread.extend_from_slice(bytes);
        if self.unread.len() >= self.retry_at_length {
            self.read(on_item)?;
        }
        match self.unread.len() {
            ..LARGEST_VALUE => Ok(()),
            _ => Err(Error::custom("an item is larger than 32 MiB")),
        }
    }

    pub fn finish(mut self, on_item: &mut impl FnMut(&str)) -> Result<ListMetadata, Error> {
        self.read(on_item)?;
        match self.last_read {
            LastRead::Everything => Ok(self.metadata),
            _ => Err(Error::custom("the list is incomplete")),
        }
    }

    fn read(&mut self, on_item: &mut impl FnMut(&str)) -> Result<(), Error> {
        let mut rest = self.unread.trim_ascii_start();
        while let Some(next) = rest.first() {
            let (last_read, length) = match (&mut self.last_read, next) {
                (LastRead::Nothing, b'{') | (LastRead::Field, b',') => (LastRead::FieldSeparator, 1),
                (LastRead::Name(name), b':') => (LastRead::Colon(std::mem::take(name)), 1),
                (LastRead::Colon(name), b'[') if name == "items" => (LastRead::Bracket, 1),
                (LastRead::Item, b',') => (LastRead::ItemSeparator, 1),
                (LastRead::Bracket | LastRead::Item, b']') => (LastRead::Field, 1),
                (LastRead::Field, b'}') => (LastRead::Everything, 1),
                (
                    LastRead::Nothing
                    | LastRead::Name(_)
                    | LastRead::Field
                    | LastRead::Item
                    | LastRead::Everything,
                    _,
                ) => {
                    return Err(Error::custom("it is not a JSON list"));
                }
                (last_read, _) => {
                    let Some(json) = whole_value(rest)? else { break };
                    match last_read {
                        LastRead::FieldSeparator => (LastRead::Name(serde_json::from_str(json)?), json.len()),
                        LastRead::Colon(name) if name == "metadata" => {
                            self.metadata = serde_json::from_str(json)?;
                            (LastRead::Field, json.len())
                        }
                        LastRead::Colon(name) if name == "items" && json != "null" => {
                            return Err(Error::custom("its items are not a list"));
                        }
                        LastRead::Colon(_) => (LastRead::Field, json.len()),
                        _ => {
                            on_item(json);
                            (LastRead::Item, json.len())
                        }
                    }
                }
            };
            (self.last_read, rest) = (last_read, rest[length..].trim_ascii_start());
        }
        self.retry_at_length = 2 * rest.len();
        self.unread.drain(..self.unread.len() - rest.len());
        Ok(())
    }
}

/// The JSON value at the start of `bytes`, or `None` if it may be incomplete. A value counts as complete only when
/// another byte follows it, because a number at the end of the input may have more digits.
fn whole_value(bytes: &[u8]) -> Result<Option<&str>, Error> {
    match <&RawValue>::deserialize(&mut Deserializer::from_slice(bytes)) {
        Ok(value) => Ok(Some(value.get()).filter(|json| json.len() < bytes.len())),
        // serde_json reports a truncated number, such as `1e`, as invalid rather than as the end of the input.
        Err(error) if error.is_eof() || bytes.last().is_some_and(|last| b".eE+-".contains(last)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// etcd stores objects of at most 1.5 MiB, but JSON escapes can make an object several times larger.
const LARGEST_VALUE: usize = 32 << 20;
