//! Helpers that format and check text for messages.

use std::{error::Error, fmt::Display, iter};

use jiff::SignedDuration;

pub fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// A count with its noun, such as `1 pod` or `2 pods`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A duration in at most two units, such as `45s`, `12m`, `1h30m` or `8d`.
pub fn rough_duration(duration: SignedDuration) -> String {
    let (hours, minutes) = (duration.as_hours(), duration.as_mins() % 60);
    match (hours, minutes) {
        (0, 0) => format!("{}s", duration.as_secs()),
        (0, _) => format!("{minutes}m"),
        (48.., _) if hours % 24 == 0 => format!("{}d", hours / 24),
        (48.., _) => format!("{}d{}h", hours / 24, hours % 24),
        (_, 0) => format!("{hours}h"),
        _ => format!("{hours}h{minutes}m"),
    }
}

/// Escapes control characters other than line feeds, so that a user's text cannot drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, character| {
        if character.is_control() && character != '\n' {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
        safe
    })
}

/// Trims another program's message, and truncates it to fit in an event.
pub fn shortened(message: &str) -> String {
    truncated(message.trim(), 400).into()
}

/// The first `max_bytes` of the text, or fewer so that no character is split.
pub fn truncated(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Whether the text is an RFC 1123 label, as the name of a namespace must be.
pub fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && text.trim_matches('-') == text
}

/// The message of the innermost cause. The outer errors usually say only that something failed.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).take(16).last().unwrap_or(error).to_string()
}
