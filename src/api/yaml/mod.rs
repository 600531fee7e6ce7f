//! Reads users' YAML files into JSON values, and writes YAML. No other module uses a YAML crate.

mod causes;
mod limits;
mod lines;
mod value;

use serde::{Serialize, de::DeserializeSeed};
use serde_json::Value;

pub use self::{causes::lacks_a_space, limits::TooLarge, lines::line_of};
use self::{limits::Budget, value::ValueReader};

#[derive(Debug, thiserror::Error)]
pub enum YamlError {
    #[error("not UTF-8 text, nor UTF-16 with a byte order mark")]
    Encoding,
    #[error("{0}")]
    Syntax(String),
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
}

/// Decodes UTF-8, or whatever a byte order mark declares, such as the UTF-16 that PowerShell writes.
pub fn decode_text(bytes: Vec<u8>) -> Result<String, YamlError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed { Err(YamlError::Encoding) } else { Ok(text.into_owned()) }
}

/// Every document of a YAML or JSON stream, with merge keys applied. Empty documents are left out,
/// and so are keys without a value, as they are by the API server.
pub fn documents(text: &str) -> Result<Vec<Value>, YamlError> {
    let mut documents = documents_with_blank_keys(text)?;
    documents.iter_mut().for_each(drop_null_members);
    Ok(documents)
}

/// As [`documents`], but a key without a value is kept, as null.
pub fn documents_with_blank_keys(text: &str) -> Result<Vec<Value>, YamlError> {
    limits::check_size(text)?;
    // JSON is YAML too, but its own parser is many times faster on a cluster dump.
    let as_json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let mut documents = match as_json {
        Ok(documents) => documents,
        Err(_) => {
            limits::check_depth(text)?;
            let budget = Budget::for_text(text);
            let read = serde_yaml::Deserializer::from_str(text)
                .map(|document| ValueReader(&budget).deserialize(document));
            read.collect::<Result<_, _>>()
                .map_err(|error| YamlError::Syntax(causes::describe(text, &error)))?
        }
    };
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

pub fn drop_null_members(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_null_members);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_null_members),
        _ => {}
    }
}

/// Writes YAML that kubectl reads as the same values. For example, `Off` is quoted so that it is not read as a
/// boolean.
pub fn to_string(value: &impl Serialize) -> Result<String, YamlError> {
    serde_saphyr::to_string(value).map_err(|error| YamlError::Syntax(error.to_string()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_text_as_windows_saves_it() {
        let utf16: Vec<u8> = "\u{feff}a: é\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [&utf16[..], "\u{feff}a: é\r\n".as_bytes()] {
            assert_eq!(documents(&decode_text(bytes.into()).unwrap()).unwrap(), [json!({"a": "é"})]);
        }
    }

    #[test]
    fn applies_merge_keys_and_drops_what_is_empty() {
        let text = "---\n# nothing\n---\na: &base {x: 1}\nb: {<<: *base, mode: Off}\nc:\n";
        assert_eq!(documents(text).unwrap(), [json!({"a": {"x": 1}, "b": {"x": 1, "mode": "Off"}})]);
    }

    #[test]
    fn a_key_may_override_a_merged_one_and_may_not_be_repeated() {
        let merged = documents("{<<: [{x: 1, y: 1}, {y: 2, 10: 2}], x: 0}").unwrap();
        assert_eq!(merged, [json!({"x": 0, "y": 1, "10": 2})]);
        assert!(documents("a: 1\na: 2").unwrap_err().to_string().contains("appears twice"));
    }

    #[test]
    fn a_number_that_json_cannot_hold_is_refused_by_its_key() {
        assert!(documents("cpu: .inf").unwrap_err().to_string().contains("cpu: a number must be finite"));
    }

    #[test]
    fn a_syntax_error_names_its_line() {
        let error = documents("a: 1\n---\nb: 1\n  c: 2\n").unwrap_err().to_string();
        assert!(error.contains("line 4"), "{error}");
    }
}
