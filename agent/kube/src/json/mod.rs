//! JSON: writing typed values, reading stored ones, and the bounded filter for a server's replies.

mod filter;
mod from_value;
pub mod lenient;
mod skip;

use keylet_core::limits;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::filter::{Filter, JsonError, Shape, decode, is_number};
pub use self::from_value::from_value;
use crate::text;

/// `value` as compact JSON.
pub fn to_string(value: &impl Serialize) -> String {
    escape_for_terminal(serde_json::to_string(value))
}

/// `value` as indented JSON, with a line break at its end.
pub fn to_pretty(value: &impl Serialize) -> String {
    escape_for_terminal(serde_json::to_string_pretty(value)) + "\n"
}

/// Reads JSON that is already in memory, such as a stored file. A server's reply goes through [`Filter`].
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    from_value(&parse(bytes)?)
}

fn parse(bytes: &[u8]) -> Option<serde_json::Value> {
    // Each value that is kept takes 32 bytes or more, however short its text.
    let values = bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b':')).count();
    serde_json::from_str(&text::decode(bytes).ok().filter(|_| values <= limits::JSON_VALUES)?).ok()
}

/// Escapes the characters that JSON allows in a string, but that a terminal or a YAML parser would act on.
fn escape_for_terminal(json: serde_json::Result<String>) -> String {
    // Serializing fails only for a map whose keys are not strings, and keylet has none.
    let json = zeroize::Zeroizing::new(json.unwrap_or_default());
    let mut escaped = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if c != '\n' && text::is_active(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_unchanged_and_cannot_drive_a_terminal() {
        for text in ["", "null", "a: b # c", "\"\\\n\t\0\x1b\x7f\u{85}\u{2028}\u{202e}\u{feff}é😀", " x "]
        {
            let json = to_string(&[text]);
            assert!(!json.contains(text::is_active), "{json}");
            assert_eq!(from_bytes(json.as_bytes()), Some([text.to_owned()]));
        }
    }
}
