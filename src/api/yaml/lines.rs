//! Finds the line of a value by parsing the text again, so that normal decoding need not track positions.
//!
//! The parsers report a position only in an error, so this module walks to the value and fails there on purpose.

use std::fmt;

use serde::{
    Deserialize,
    de::{self, DeserializeSeed, IgnoredAny},
};
use serde_json::Value;

/// The line of a path such as `items[2].spec.replicas`, or of its nearest parent that exists. `document` is an
/// index into the result of [`super::documents`].
pub fn line_of(text: &str, document: usize, path: &str) -> Option<usize> {
    let steps: Vec<_> = path.split(['.', '[', ']']).filter(|step| !step.is_empty()).collect();
    if serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>().all(|parsed| parsed.is_ok()) {
        let mut json = serde_json::Deserializer::from_str(text);
        (0..document).try_for_each(|_| IgnoredAny::deserialize(&mut json).map(drop)).ok()?;
        return Some(Seek(&steps).deserialize(&mut json).err()?.line());
    }
    let documents = || serde_yaml::Deserializer::from_str(text);
    let has_content =
        documents().map_while(|yaml| Some(Option::<IgnoredAny>::deserialize(yaml).ok()?.is_some()));
    let (yaml, _) = documents().zip(has_content).filter(|(_, has_content)| *has_content).nth(document)?;
    Some(Seek(&steps).deserialize(yaml).err()?.location()?.line())
}

struct Seek<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Scalars need no methods here: the default ones return an error, which gives the position.
impl<'de> de::Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("more of the path")
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some((step, rest)) = self.0.split_first()
            && let Some(key) = map.next_key::<Value>()?
        {
            if key == *step {
                return map.next_value_seed(Seek(rest));
            }
            map.next_value::<IgnoredAny>()?;
        }
        Err(de::Error::custom("here"))
    }

    fn visit_seq<S: de::SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        if let Some((step, rest)) = self.0.split_first()
            && let Ok(index) = step.parse::<usize>()
        {
            (0..index).try_for_each(|_| items.next_element::<IgnoredAny>().map(drop))?;
            items.next_element_seed(Seek(rest))?;
        }
        Err(de::Error::custom("here"))
    }
}

#[cfg(test)]
mod tests {
    use super::line_of;

    #[test]
    fn finds_a_value_or_its_nearest_parent_past_empty_documents() {
        let yaml = "a: 1\n---\n# nothing\n---\nitems:\n- b: 1\n- b: 2\n  c: 3\n";
        assert_eq!(
            ["items[1].c", "items[1].absent", "."].map(|path| line_of(yaml, 1, path)),
            [8, 7, 5].map(Some)
        );
        assert_eq!(line_of("{}\n{\"items\": [1,\n{\"b\":\n2}]}", 1, "items[1].b"), Some(4));
    }
}
