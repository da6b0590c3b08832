//! Comparisons of a release's output with the present build's, which allow additions and report removals.

use std::collections::BTreeSet;

use serde_json::Value;

/// What a build offers or prints, as one line for each thing that a user could depend on.
pub type Interface = BTreeSet<String>;

/// The lines of `released` that `present` lacks.
pub fn removed<'a>(released: &'a Interface, present: &'a Interface) -> Vec<&'a str> {
    released.difference(present).map(String::as_str).collect()
}

#[track_caller]
pub fn assert_nothing_removed(what: &str, released: &Interface, present: &Interface) {
    assert!(!released.is_empty(), "{what}: found nothing to compare in the release");
    let removed = removed(released, present);
    assert!(removed.is_empty(), "{what}: the present build lacks {removed:#?}");
}

/// The path and JSON type of every member, such as `.warnings[].reason: string`.
pub fn json_members(value: &Value) -> Interface {
    let mut members = Interface::new();
    let mut unvisited = vec![(String::new(), value)];
    while let Some((path, value)) = unvisited.pop() {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "float",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(items) => {
                unvisited.extend(items.iter().map(|item| (format!("{path}[]"), item)));
                "array"
            }
            Value::Object(object) => {
                unvisited.extend(object.iter().map(|(name, member)| (format!("{path}.{name}"), member)));
                "object"
            }
        };
        members.insert(format!("{path}: {kind}"));
    }
    members
}

/// Each value of `released` that `present` lacks or has changed, with its path.
///
/// An object may gain members, and an array may gain items and change their order.
pub fn changed_values(released: &Value, present: &Value) -> Vec<String> {
    match (released, present) {
        (Value::Object(released), Value::Object(present)) => {
            let of_member = |(name, old): (&String, &Value)| match present.get(name) {
                Some(new) => changed_values(old, new).iter().map(|rest| format!(".{name}{rest}")).collect(),
                None => vec![format!(".{name} is missing")],
            };
            released.iter().flat_map(of_member).collect()
        }
        (Value::Array(released), Value::Array(present)) => {
            let is_lost = |old: &&Value| !present.iter().any(|new| changed_values(old, new).is_empty());
            released.iter().filter(is_lost).map(|old| format!(" lacks {old}")).collect()
        }
        _ if released == present => Vec::new(),
        _ => vec![format!(" was {released}, and is {present}")],
    }
}

/// The name, type and label names of every metric in Prometheus' text format.
pub fn metrics(text: &str) -> Interface {
    let mut found = Interface::new();
    for line in text.lines().filter(|line| !line.is_empty()) {
        if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            found.insert(format!("{name}: type {kind}"));
        } else if !line.starts_with('#') {
            let (name, rest) = line.split_once(['{', ' ']).expect("a sample has a value");
            found.insert(format!("{name}: has a sample"));
            // Without the escapes, every second piece between quotes is a label's value.
            let unescaped = rest.replace("\\\\", "").replace("\\\"", "");
            let labels = unescaped.split('"').step_by(2).filter_map(|piece| piece.strip_suffix('='));
            found.extend(labels.map(|label| format!("{name}: label {}", label.trim_start_matches(','))));
        }
    }
    found
}

mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_json_member_may_be_added_but_not_removed_or_given_another_type() {
        let released = json_members(&json!({"a": 1, "list": [{"b": "x"}], "none": null}));
        for (present, expected) in [
            (json!({"a": 2, "list": [{"b": "y", "c": 1}], "none": null, "d": 1}), &[][..]),
            (json!({"a": 1, "list": [{}], "none": null}), &[".list[].b: string"]),
            (json!({"a": "1", "list": [{"b": "x"}], "none": null}), &[".a: integer"]),
            (json!({"a": 1.0, "list": [{"b": "x"}], "none": null}), &[".a: integer"]),
            (json!({"a": 1, "list": [{"b": "x"}]}), &[".none: null"]),
        ] {
            assert_eq!(removed(&released, &json_members(&present)), expected, "{present}");
        }
    }

    #[test]
    fn a_json_value_may_be_added_but_not_removed_or_changed() {
        let released = json!({"role": {"name": "a", "verbs": ["get", "list"]}});
        for (role, expected) in [
            (json!({"name": "a", "verbs": ["watch", "list", "get"], "more": 1}), &[][..]),
            (json!({"name": "a", "verbs": ["get"]}), &[r#".role.verbs lacks "list""#]),
            (json!({"name": "b", "verbs": ["get", "list"]}), &[r#".role.name was "a", and is "b""#]),
            (json!({"name": "a"}), &[".role.verbs is missing"]),
        ] {
            assert_eq!(changed_values(&released, &json!({"role": role})), expected, "{role}");
        }
    }

    #[test]
    fn a_metric_may_gain_labels_but_keeps_its_name_type_and_labels() {
        let text = "# HELP a Text.\n# TYPE a gauge\na{x=\"q\\\",z=\",y=\"2\"} 1\n# TYPE b gauge\nb 1\n";
        let released = metrics(text);
        for (from, to, expected) in [
            ("b 1", "b{new=\"1\"} 2\nc 1", &[][..]),
            ("q\\\",z=", "other", &[]),
            (",y=\"2\"", "", &["a: label y"]),
            ("b gauge", "b counter", &["b: type gauge"]),
            ("b 1", "", &["b: has a sample"]),
        ] {
            assert_eq!(removed(&released, &metrics(&text.replace(from, to))), expected, "{from}");
        }
    }
}
