//! Builds JSON values straight from the YAML parser, and counts their size as they are built.

use std::fmt;

use serde::de::{self, DeserializeSeed, VariantAccess};
use serde_json::{Map, Number, Value};

use super::limits::Budget;

/// The parser repeats an anchor's value for each alias, so the budget sees the whole expansion.
#[derive(Clone, Copy)]
pub struct ValueReader<'a>(pub &'a Budget);

impl<'de> DeserializeSeed<'de> for ValueReader<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        let value = deserializer.deserialize_any(self)?;
        self.0.spend(&value).map_err(de::Error::custom)?;
        Ok(value)
    }
}

macro_rules! scalars {
    ($($visit:ident($kind:ty)),*) => {
        $(fn $visit<E>(self, scalar: $kind) -> Result<Value, E> { Ok(scalar.into()) })*
    };
}

impl<'de> de::Visitor<'de> for ValueReader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML value")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_str(&str));

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        Number::from_f64(number).map(Value::Number).ok_or_else(|| E::custom("a number must be finite"))
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<S: de::SeqAccess<'de>>(self, mut items: S) -> Result<Value, S::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut entries: M) -> Result<Value, M::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key_seed(self)? {
            let key = match key {
                Value::String(key) => key,
                Value::Number(_) | Value::Bool(_) => key.to_string(),
                _ => return Err(de::Error::custom("a key must be a string")),
            };
            if map.contains_key(&key) {
                return Err(de::Error::custom(format_args!("duplicate entry with key {key:?}")));
            }
            map.insert(key, entries.next_value_seed(self)?);
        }
        let merged = match map.remove("<<") {
            Some(Value::Array(maps)) => maps,
            other => other.into_iter().collect(),
        };
        for defaults in merged {
            let Value::Object(defaults) = defaults else {
                return Err(de::Error::custom("<< takes a mapping, or a list of mappings"));
            };
            defaults.into_iter().for_each(|(key, value)| _ = map.entry(key).or_insert(value));
        }
        Ok(map.into())
    }

    /// A tag becomes the one key of a map, so a field that expects a plain value refuses it by name.
    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<Value, A::Error> {
        let (tag, value) = tagged.variant::<String>()?;
        Ok(Value::from_iter([(format!("!{tag}"), value.newtype_variant_seed(self)?)]))
    }
}
