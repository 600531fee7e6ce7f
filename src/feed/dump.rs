//! Splits the text of a file into parts that are decoded one at a time: documents, and the items of JSON lists.
//! That way, loading a JSON dump of a large cluster takes little more memory than the text itself.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess},
};
use serde_json::{Value, value::RawValue};

use crate::api::yaml::{self, TooLarge, YamlError};

pub struct Part<'a> {
    /// The index of the part's document in the file.
    pub document: usize,
    /// The part's path within that document, such as `.items[3]`. Empty if the part is the whole document.
    pub path: &'a str,
    pub value: Value,
    /// The apiVersion and kind that a typed list, such as a PodList, implies for its items.
    pub implied: Option<(&'a str, &'a str)>,
}

pub fn for_each_part(text: &str, mut take: impl FnMut(Part)) -> Result<(), YamlError> {
    let stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let Ok(documents) = stream.take(MAX_ITEMS + 1).collect::<Result<Vec<_>, _>>() else {
        let documents = yaml::documents(text)?.into_iter().enumerate();
        documents.for_each(|(document, value)| take(Part { document, path: "", value, implied: None }));
        return Ok(());
    };
    let mut remaining = MAX_ITEMS.checked_sub(documents.len()).ok_or_else(too_many)?;
    for (document, json) in documents.into_iter().map(RawValue::get).enumerate() {
        let list = serde_json::from_str::<List>(json).ok().filter(|_| json.starts_with('{'));
        let list =
            list.and_then(|list| Some((list.api_version, list.kind.strip_suffix("List")?, list.items)));
        let (items, prefix, implied) = match list {
            Some((version, kind, items)) => {
                (Some(items), ".items", Some((version, kind)).filter(|_| !kind.is_empty()))
            }
            None => (serde_json::from_str::<Items>(json).ok(), "", None),
        };
        let mut decode = |json, path: &str, implied| {
            yaml::documents(json).map(|values| {
                values.into_iter().for_each(|value| take(Part { document, path, value, implied }))
            })
        };
        match items {
            Some(Items(items)) if !items.is_empty() => {
                remaining = remaining.checked_sub(items.len()).ok_or_else(too_many)?;
                for (index, item) in items.into_iter().enumerate() {
                    decode(item.get(), &format!("{prefix}[{index}]"), implied)?;
                }
            }
            _ => decode(json, "", None)?,
        }
    }
    Ok(())
}

fn too_many() -> YamlError {
    TooLarge::Objects(MAX_ITEMS).into()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    api_version: &'a str,
    kind: &'a str,
    items: Items<'a>,
}

/// The undecoded items of a JSON array. Holds at most `MAX_ITEMS + 1`, which is enough to detect too many.
struct Items<'a>(Vec<&'a RawValue>);

impl<'de: 'a, 'a> Deserialize<'de> for Items<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ItemsVisitor)
    }
}

struct ItemsVisitor;

impl<'de> de::Visitor<'de> for ItemsVisitor {
    type Value = Items<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<Items<'de>, S::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.extend((items.len() <= MAX_ITEMS).then_some::<&RawValue>(item));
        }
        Ok(Items(items))
    }
}

/// This leaves ample room: Kubernetes supports 150,000 pods in a cluster.
const MAX_ITEMS: usize = 1_000_000;
