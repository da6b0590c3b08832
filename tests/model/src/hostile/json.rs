//! The JSON filter agrees with serde_json on what is valid and on what it means, in any split.

use keylet_core::limits;
use keylet_kube::json::{Filter, JsonError, Shape};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Target, owned, random_for};

pub const TARGET: Target = Target { name: "json", check, samples };

const PICKED: Shape = Shape::Members(&[
    ("a", Shape::All),
    ("b", Shape::Members(&[("a", Shape::All), ("m", Shape::ShortText)])),
    ("m", Shape::ShortText),
]);

fn samples() -> Vec<Vec<u8>> {
    let long = format!(r#"{{"m": "{}", "b": {{"m": ["x", {{"a": 1}}]}}}}"#, "é\\n".repeat(180));
    owned([
        r#"{"a": [1, -2.5e+3, true, false, null], "b": [{"a": {}, "x": [[]]}, 0], "\u006d": "é\t"} {"#,
        r#"["a\u003cé\ud83d\ude00\"\\\/\b\f\n\r\t\u0000", "😀", ""]"#,
        r#"{"x": "\ud83d", "a": "\udc00\ud83dx", "a": 1e999}"#,
        &long,
    ])
}

/// Filters `input` in pieces of `piece` bytes. Returns the output, and how many input bytes were consumed.
pub fn filter(shape: Shape, input: &[u8], piece: usize) -> Result<(Vec<u8>, usize), JsonError> {
    // `\b` grows the most, to `\u0008`.
    let mut output = vec![0; input.len() * 3];
    let mut filter = Filter::new(shape, &mut output);
    let taken = input.chunks(piece).map(|piece| filter.feed(piece)).sum::<Result<usize, _>>()?;
    Ok((filter.finish()?.to_vec(), taken))
}

fn check(input: &[u8]) -> bool {
    let valid = valid_start(input);
    let piece = random_for(input).usize(1..12);
    for shape in [Shape::All, PICKED] {
        let whole = filter(shape, input, usize::MAX);
        assert_eq!(filter(shape, input, piece), whole);
        match whole {
            Ok((kept, taken)) => {
                assert_eq!(Some(&input[..taken]), valid);
                assert_eq!(valid_start(&kept), Some(&kept[..]));
                // serde_json gives no value for half a surrogate pair or a huge number.
                if let Ok(value) = serde_json::from_slice(&input[..taken]) {
                    assert_eq!(serde_json::from_slice::<Value>(&kept).unwrap(), project(value, shape));
                }
            }
            Err(JsonError::TooDeep) => {
                assert!(input.iter().filter(|byte| b"[{".contains(byte)).count() > limits::JSON_DEPTH);
            }
            // Only a key or a number can be too large, since the buffer is ample.
            Err(JsonError::TooLarge) => assert!(input.len() * 3 > limits::JSON_KEY_BYTES),
            Err(error) => assert!(valid.is_none(), "{error}"),
        }
    }
    valid.inspect(|json| check_decoding(json)).is_some()
}

/// serde-json-core reads the filter's strings as serde_json reads the original's.
fn check_decoding(json: &[u8]) {
    type Strings = heapless::Vec<heapless::String<128>, 8>;
    let Ok(expected) = serde_json::from_slice::<Strings>(json) else { return };
    let mut output = vec![0; json.len() * 3];
    let mut filter = Filter::new(Shape::All, &mut output);
    filter.feed(json).unwrap();
    assert_eq!(filter.decode::<Strings>(), Ok(expected));
}

/// The object or list that `input` starts with.
fn valid_start(input: &[u8]) -> Option<&[u8]> {
    let mut values = serde_json::Deserializer::from_slice(input).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let json = &input[..values.byte_offset()];
    str::from_utf8(json).ok()?.trim_start().starts_with(['{', '[']).then_some(json)
}

fn project(value: Value, shape: Shape) -> Value {
    match (value, shape) {
        (value, Shape::All) => value,
        (Value::Array(items), _) => items.into_iter().map(|item| project(item, shape)).collect(),
        (Value::Object(mut members), Shape::Members(wanted)) => {
            let pick = |(name, shape): &(&str, Shape)| {
                Some((name.to_string(), project(members.remove(*name)?, *shape)))
            };
            wanted.iter().filter_map(pick).collect()
        }
        (Value::Object(_), Shape::ShortText) => serde_json::json!({}),
        (Value::String(mut text), Shape::ShortText) => {
            while text.len() > limits::MESSAGE_BYTES {
                text.pop();
            }
            text.into()
        }
        (value, _) => value,
    }
}
