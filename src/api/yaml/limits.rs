//! Refuses YAML that would take minutes or gigabytes to read: too many values, deep nesting, or aliases that expand
//! to a huge size.

use std::cell::Cell;

use serde_json::Value;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TooLarge {
    #[error(
        "decoding it would take about {:.1} GiB of memory, and the limit is 1 GiB. Split it, or dump it with \
         `-o json`, whose lists `plan` and `explain` read one item at a time",
        *.0 as f64 / f64::from(1 << 30)
    )]
    Memory(u64),
    #[error("it holds more than the limit of {0} objects")]
    Objects(usize),
    #[error("it nests more than 128 deep")]
    Depth,
    #[error("its aliases would make it more than four times as large, and over 16 MiB")]
    AliasedText,
    #[error("with its aliases, decoding it would take over 1 GiB of memory")]
    AliasedMemory,
}

/// Estimates from the punctuation how much memory decoding would take. A decoded value can take a hundred times the
/// size of its text, and a map several hundred times.
pub fn check_size(text: &str) -> Result<(), TooLarge> {
    let pairs = text.as_bytes().windows(2);
    let cost = pairs.map(|pair| match pair {
        [b'{' | b'[', _] | [b':', b'\n' | b'\r'] | [b'-' | b'?', b' '] => BYTES_PER_COLLECTION,
        [b',' | b'\n' | b'\r', _] | [b':', b' '] => BYTES_PER_VALUE,
        _ => BYTES_PER_BYTE,
    });
    match cost.sum::<u64>() {
        ..=MOST_MEMORY => Ok(()),
        bytes => Err(TooLarge::Memory(bytes)),
    }
}

/// serde_yaml stops at a depth of 128 too, but first spends quadratic time on open brackets. Brackets in strings
/// are counted here as well, so this limit is far higher, and the count restarts with each list item or document.
pub fn check_depth(text: &str) -> Result<(), TooLarge> {
    let mut open = 0_usize;
    for line in text.lines() {
        if line.trim_start().starts_with("- ") || line.starts_with("---") {
            open = 0;
        }
        for byte in line.bytes() {
            match byte {
                b'[' | b'{' if open == MOST_OPEN_BRACKETS => return Err(TooLarge::Depth),
                b'[' | b'{' => open += 1,
                b']' | b'}' => open = open.saturating_sub(1),
                _ => {}
            }
        }
    }
    Ok(())
}

/// How many more bytes of expanded text and of memory the values of one file may take.
pub struct Budget {
    text: Cell<u64>,
    memory: Cell<u64>,
}

impl Budget {
    pub fn for_text(text: &str) -> Self {
        Self { text: (text.len() as u64 * 4).max(LEAST_EXPANSION).into(), memory: MOST_MEMORY.into() }
    }

    /// Charges the budget for the value itself. Its children were charged when they were read.
    pub fn spend(&self, value: &Value) -> Result<(), TooLarge> {
        let length = value.as_str().map_or(0, str::len) as u64;
        let overhead =
            if value.is_array() || value.is_object() { BYTES_PER_COLLECTION } else { BYTES_PER_VALUE };
        self.text.set(self.text.get().checked_sub(length + 2).ok_or(TooLarge::AliasedText)?);
        let memory = self.memory.get().checked_sub(overhead + length * BYTES_PER_BYTE);
        self.memory.set(memory.ok_or(TooLarge::AliasedMemory)?);
        Ok(())
    }
}

const MOST_MEMORY: u64 = 1 << 30;
const BYTES_PER_COLLECTION: u64 = 700;
const BYTES_PER_VALUE: u64 = 200;
const BYTES_PER_BYTE: u64 = 3;
const MOST_OPEN_BRACKETS: usize = 4096;
const LEAST_EXPANSION: u64 = 16 << 20;

#[cfg(test)]
mod tests {
    use crate::api::yaml::documents;

    #[test]
    fn refuses_depth_and_expansion_but_not_brackets_in_strings() {
        let error = |text: &str| documents(text).unwrap_err().to_string();
        assert!(error(&"{a: ".repeat(100_000)).contains("128 deep"));
        assert!(
            error(&format!("a: &a !t [{}]\nb: [{}]", "x".repeat(50_000), "*a,".repeat(500)))
                .contains("aliases")
        );
        let many = format!("a: &a [{}]\nb: [{}]", "{},".repeat(2000), "*a,".repeat(1000));
        assert!(error(&many).contains("over 1 GiB of memory"));
        assert!(documents(&format!("a: &a 1\nb: *a\nc:\n{}", "- 'x['\n".repeat(5000))).is_ok());
    }
}
