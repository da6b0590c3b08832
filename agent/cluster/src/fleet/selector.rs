//! Choosing boxes: by name, or with a label selector in kubectl's syntax.
//!
//! A selector is matched here and not by the API server, since a box without a record has no object to match.

use std::str::FromStr;

use keylet_kube::identity::NodeName;
use keylet_kube::labels;

use crate::api::record::Labels;

/// The boxes that a command is for.
pub enum Selection {
    Named(Vec<NodeName>),
    Matching(Selector),
    All,
}

/// A label selector with at least one requirement.
#[derive(Clone, Debug)]
pub struct Selector(Vec<Requirement>);

/// Why a selector is refused.
#[derive(Debug, thiserror::Error)]
#[error(
    "`{0}` is no requirement of a selector: write KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), KEY or \
     !KEY, with commas between several"
)]
pub struct SelectorError(String);

#[derive(Clone, Debug)]
struct Requirement {
    key: String,
    operator: Operator,
}

#[derive(Clone, Debug)]
enum Operator {
    Exists,
    DoesNotExist,
    In(Vec<String>),
    NotIn(Vec<String>),
    GreaterThan(i64),
    LessThan(i64),
}

impl Selector {
    /// Whether `labels` meet every requirement.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, operator }| {
            let value = labels.get(key);
            let number = || value?.parse::<i64>().ok();
            match operator {
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
                Operator::In(values) => value.is_some_and(|value| values.contains(value)),
                Operator::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Operator::GreaterThan(bound) => number().is_some_and(|number| number > *bound),
                Operator::LessThan(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }
}

/// Unlike kubectl, this refuses an empty selector: `-l "$UNSET"` must not retire the fleet.
impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let mut is_in_set = false;
        let parts = text.split(|c| {
            is_in_set = c == '(' || (is_in_set && c != ')');
            c == ',' && !is_in_set
        });
        let parse =
            |part: &str| Requirement::parse(part.trim()).ok_or_else(|| SelectorError(part.to_owned()));
        parts.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        if let Some(key) = text.strip_prefix('!') {
            return Some(Self { key: labels::checked(key, "").ok()?.0, operator: Operator::DoesNotExist });
        }
        let end = text.find(|c: char| c.is_whitespace() || "=!<>".contains(c)).unwrap_or(text.len());
        let (key, rest) = (&text[..end], text[end..].trim_start());
        let value = |text: &str| Some(labels::checked(key, text).ok()?.1);
        let set = |text: &str| -> Option<Vec<String>> {
            text.trim_start().strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect()
        };
        let symbol = ["==", "=", "!=", "in", "notin", ">", "<"].into_iter().find(|it| rest.starts_with(it));
        let operand = &rest[symbol.map_or(0, str::len)..];
        let operator = match symbol {
            Some("==" | "=") => Operator::In(vec![value(operand)?]),
            Some("!=") => Operator::NotIn(vec![value(operand)?]),
            Some("in") => Operator::In(set(operand)?),
            Some("notin") => Operator::NotIn(set(operand)?),
            Some(">") => Operator::GreaterThan(value(operand)?.parse().ok()?),
            Some("<") => Operator::LessThan(value(operand)?.parse().ok()?),
            _ => rest.is_empty().then_some(Operator::Exists)?,
        };
        Some(Self { key: labels::checked(key, "").ok()?.0, operator })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_matches_as_in_kubernetes() {
        let labels = [("site", "oslo"), ("rack", "7"), ("example.com/spare", "")];
        let labels = Labels::from(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in [
            "site=oslo",
            " site == oslo , rack ",
            "site!=Oslo",
            "other!=x",
            "site in (rome, oslo),rack notin(1,2)",
            "other notin (x)",
            "!other",
            "example.com/spare=",
            "rack>6,rack<8",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in
            ["site=rome", "site=oslo,!rack", "other", "other=", "site notin (oslo)", "site>1", "rack>7"]
        {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_malformed_or_empty_selector_is_refused() {
        for text in
            ["", " ", "a,", "=b", "a=b=c", "a in b", "a in (b", "a b", "!a=b", "a>x", "a=b c", "é", "a=(b,c)"]
        {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
