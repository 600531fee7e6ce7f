//! Compression of a ConfigMap's text, for its `binaryData`.

use std::io::Read;
use std::io::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};

use super::LONGEST_TEXT;

pub fn compress(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).expect("a Vec takes every write")
}

/// On an error, `text` still holds the data that came before the damaged part.
pub fn decompress(base64: &str, text: &mut Vec<u8>) -> Result<(), Box<dyn std::error::Error>> {
    GzDecoder::new(&BASE64_STANDARD.decode(base64)?[..]).take(LONGEST_TEXT as u64 + 1).read_to_end(text)?;
    if text.len() > LONGEST_TEXT {
        Err(format!("only the first {} MiB are read", LONGEST_TEXT >> 20).into())
    } else {
        Ok(())
    }
}

/// Up to this size, a ConfigMap's text stays readable with kubectl.
pub const LONGEST_PLAIN_TEXT: usize = 128 << 10;
