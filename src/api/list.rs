//! Reads a JSON list as it arrives, so that only one of its items is ever held.

use serde::{Deserialize, de::Error as _};
use serde_json::{Deserializer, Error, value::RawValue};

#[derive(Default)]
pub struct ListReader {
    unread: Vec<u8>,
    /// A value that proved incomplete is tried again at twice the length, which keeps the work linear.
    enough: usize,
    place: Place,
    metadata: ListMetadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: Option<String>,
    #[serde(rename = "continue")]
    pub next_page: Option<String>,
}

/// What has just been read.
#[derive(Default)]
enum Place {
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
    /// Gives `take` the JSON of the items that are now complete.
    pub fn feed(&mut self, bytes: &[u8], take: &mut impl FnMut(&str)) -> Result<(), Error> {
        self.unread.extend_from_slice(bytes);
        if self.unread.len() >= self.enough {
            self.read(take)?;
        }
        match self.unread.len() {
            ..LARGEST_VALUE => Ok(()),
            _ => Err(Error::custom("an endless item")),
        }
    }

    pub fn finish(mut self, take: &mut impl FnMut(&str)) -> Result<ListMetadata, Error> {
        self.read(take)?;
        match self.place {
            Place::Everything => Ok(self.metadata),
            _ => Err(Error::custom("the list breaks off")),
        }
    }

    fn read(&mut self, take: &mut impl FnMut(&str)) -> Result<(), Error> {
        let mut rest = self.unread.trim_ascii_start();
        while let Some(next) = rest.first() {
            let (place, length) = match (&mut self.place, next) {
                (Place::Nothing, b'{') | (Place::Field, b',') => (Place::FieldSeparator, 1),
                (Place::Name(name), b':') => (Place::Colon(std::mem::take(name)), 1),
                (Place::Colon(name), b'[') if name == "items" => (Place::Bracket, 1),
                (Place::Item, b',') => (Place::ItemSeparator, 1),
                (Place::Bracket | Place::Item, b']') => (Place::Field, 1),
                (Place::Field, b'}') => (Place::Everything, 1),
                (Place::Nothing | Place::Name(_) | Place::Field | Place::Item | Place::Everything, _) => {
                    return Err(Error::custom("it is not a JSON list"));
                }
                (place, _) => {
                    let Some(json) = whole_value(rest)? else { break };
                    match place {
                        Place::FieldSeparator => (Place::Name(serde_json::from_str(json)?), json.len()),
                        Place::Colon(name) if name == "metadata" => {
                            self.metadata = serde_json::from_str(json)?;
                            (Place::Field, json.len())
                        }
                        Place::Colon(name) if name == "items" && json != "null" => {
                            return Err(Error::custom("its items are not a list"));
                        }
                        Place::Colon(_) => (Place::Field, json.len()),
                        _ => {
                            take(json);
                            (Place::Item, json.len())
                        }
                    }
                }
            };
            (self.place, rest) = (place, rest[length..].trim_ascii_start());
        }
        self.enough = 2 * rest.len();
        self.unread.drain(..self.unread.len() - rest.len());
        Ok(())
    }
}

/// Something follows every value of a list, and until it does a number may go on.
fn whole_value(bytes: &[u8]) -> Result<Option<&str>, Error> {
    match <&RawValue>::deserialize(&mut Deserializer::from_slice(bytes)) {
        Ok(value) => Ok(Some(value.get()).filter(|json| json.len() < bytes.len())),
        // serde_json takes a number that is cut short for a wrong one.
        Err(error) if error.is_eof() || bytes.last().is_some_and(|last| b".eE+-".contains(last)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// etcd stores at most 1.5 MiB, which JSON's escapes can multiply.
const LARGEST_VALUE: usize = 32 << 20;
