//! The annotation in which `trust add` and `trust remove` record what they last did.

use std::collections::BTreeMap;

use keylet_core::limits::rollout::CAS;
use keylet_kube::json;
use keylet_kube::problem::Problem;
use serde::{Deserialize, Deserializer, Serialize};

use crate::rollout::stored::{check_format, damaged};

/// Which CAs the cluster is moving to, and which it has removed, each by its short pin.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RolloutRecord {
    pub new: Vec<String>,
    /// When the new CAs were published, in Unix seconds.
    pub published_at: i64,
    /// The latest removal is last. A CA that is both removed and new is published for a second time, so an older
    /// check-in that names it proves nothing.
    pub removed: Vec<String>,
    unknown: UnknownMembers,
}

/// What a newer keylet has stored, to be written back unchanged.
type UnknownMembers = BTreeMap<String, serde_json::Value>;

/// The annotation as it is written. Pins are joined by commas.
#[derive(Serialize)]
struct Written<'a> {
    v: u8,
    new: String,
    at: i64,
    removed: String,
    #[serde(flatten)]
    unknown: &'a UnknownMembers,
}

/// The annotation as it is read, perhaps after an edit by hand.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Read {
    #[serde(deserialize_with = "scalar_text")]
    v: Option<String>,
    #[serde(deserialize_with = "scalar_text")]
    new: Option<String>,
    #[serde(deserialize_with = "scalar_text")]
    at: Option<String>,
    #[serde(deserialize_with = "scalar_text")]
    removed: Option<String>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl RolloutRecord {
    /// Reads the annotation of `object`. A member of the wrong type, or text that is no object, counts as absent.
    pub fn parse(object: &str, text: &str) -> Result<Self, Problem> {
        if !text.trim_start().starts_with('{') {
            return Ok(Self::default());
        }
        let read: Read = serde_json::from_str(text).map_err(|error| damaged(object, &error))?;
        check_format(object, read.v.as_deref())?;
        let pins = |list: Option<String>| {
            list.unwrap_or_default().split_terminator(',').map(str::to_owned).collect()
        };
        Ok(Self {
            new: pins(read.new),
            published_at: read.at.and_then(|at| at.trim().parse().ok()).unwrap_or(0),
            removed: pins(read.removed),
            unknown: read.unknown,
        })
    }

    /// The annotation's value. It keeps only the latest removals, so that it cannot grow for ever.
    pub fn to_json(&self) -> String {
        json::to_string(&Written {
            v: 1,
            new: self.new.join(","),
            at: self.published_at,
            removed: self.removed[self.removed.len().saturating_sub(CAS)..].join(","),
            unknown: &self.unknown,
        })
    }
}

/// Reads a string, a number or a boolean as text, and any other value as `None`.
fn scalar_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    use serde_json::Value;
    Ok(match Value::deserialize(input)? {
        Value::String(text) => Some(text),
        scalar @ (Value::Number(_) | Value::Bool(_)) => Some(scalar.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_stays_readable() {
        let sample =
            r#"{"v": 1,"new": "0123456789ab","at": 1798191903,"removed": "ba9876543210,00000000000e"}"#;
        let record = RolloutRecord::parse("it", sample).unwrap();
        assert_eq!((record.new.len(), record.published_at, record.removed.len()), (1, 1798191903, 2));
        assert_eq!(record.to_json(), sample.replace(' ', ""));
        assert!(RolloutRecord::parse("it", r#"{"v": 2}"#).is_err());
    }

    #[test]
    fn unknown_members_are_kept_and_odd_values_count_as_absent() {
        let record =
            RolloutRecord::parse("it", r#"{"v":"1","new":[],"at":"soon","later":{"a":[1]}}"#).unwrap();
        assert_eq!(record.to_json(), r#"{"v":1,"new":"","at":0,"removed":"","later":{"a":[1]}}"#);
        assert_eq!(RolloutRecord::parse("it", ""), Ok(RolloutRecord::default()));
        assert!(RolloutRecord::parse("it", r#"{"v": 1,"#).is_err());
    }
}
