//! `keylet fleet label`: changes the administrator's labels of boxes, as `kubectl label` does an object's.

use std::str::FromStr;

use keylet_core::limits::fleet::LABELS;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::labels::{self, LabelError};
use keylet_kube::problem::{Problem, Reason};

use super::list::select;
use super::selector::Selection;
use super::status::BoxStatus;
use super::writes::{RecordWrite, write_all};
use crate::api::record::{Entry, LabelChanges, RecordUpdate};
use crate::{AdminClient, AdminError};

/// A label that an administrator may give a box.
#[derive(Clone, Debug, PartialEq)]
pub struct BoxLabel {
    pub key: String,
    pub value: String,
}

/// One argument of `fleet label`.
#[derive(Clone, Debug, PartialEq)]
pub enum LabelArgument {
    Name(NodeName),
    /// `KEY=VALUE`.
    Set(BoxLabel),
    /// `KEY-`.
    Remove(String),
}

/// Why a label or an argument is refused.
#[derive(Debug, thiserror::Error)]
pub enum BoxLabelError {
    #[error(transparent)]
    Invalid(#[from] LabelError),
    #[error("the prefix of `{0}` is keylet's own; use another")]
    Reserved(String),
    #[error("`{0}` is not KEY=VALUE")]
    NoValue(String),
    #[error("`{0}` is not a box's name, KEY=VALUE or KEY-")]
    Unknown(String),
}

impl BoxLabel {
    pub fn new(key: &str, value: &str) -> Result<Self, BoxLabelError> {
        let (key, value) = labels::checked(key, value)?;
        if key.starts_with("keylet/") { Err(BoxLabelError::Reserved(key)) } else { Ok(Self { key, value }) }
    }
}

impl FromStr for BoxLabel {
    type Err = BoxLabelError;

    fn from_str(text: &str) -> Result<Self, BoxLabelError> {
        let (key, value) = text.split_once('=').ok_or_else(|| BoxLabelError::NoValue(text.to_owned()))?;
        Self::new(key, value)
    }
}

impl FromStr for LabelArgument {
    type Err = BoxLabelError;

    fn from_str(text: &str) -> Result<Self, BoxLabelError> {
        match text.strip_suffix('-') {
            _ if text.contains('=') => text.parse().map(Self::Set),
            Some(key) => Ok(Self::Remove(BoxLabel::new(key, "")?.key)),
            None => text.parse().map(Self::Name).map_err(|_| BoxLabelError::Unknown(text.to_owned())),
        }
    }
}

/// Applies `changes` to every box of `selection`, or to none if any is refused.
///
/// Returns each box's name, and whether it changed.
pub async fn label(
    client: &mut AdminClient,
    selection: &Selection,
    changes: &LabelChanges,
    overwrite: bool,
) -> Result<Vec<(NodeName, bool)>, AdminError> {
    let (mut writes, mut outcomes) = (Vec::new(), Vec::new());
    let boxes = select(client, selection, &|_| true, "is on the inventory or has checked in").await?;
    let has_record = |name: &NodeName| boxes.iter().any(|(other, it)| it.record.is_some() && other == name);
    // A node that shares its name with another box can have no record of its own.
    for (name, status) in boxes.iter().filter(|(name, status)| status.record.is_some() || !has_record(name)) {
        let mut update =
            RecordUpdate { labels: needed(status, changes, overwrite)?, ..RecordUpdate::default() };
        outcomes.push((name.clone(), !update.labels.is_empty()));
        if !update.labels.is_empty() {
            if status.record.is_none() {
                if !status.is_node() {
                    let cause = format_args!("{name} has checked in, but has no record to hold labels");
                    return Err(
                        Problem::new(Reason::UnknownBox, cause, "run `keylet fleet add` first").into()
                    );
                }
                update = update.and(Entry::Identity, IdentityKind::Node);
            }
            writes.push(RecordWrite {
                name: name.clone(),
                version: status.record.as_ref().map(|_| String::new()),
                update,
            });
        }
    }
    write_all(client, &writes, &|_| {}).await?;
    Ok(outcomes)
}

/// Those of `changes` that the box does not have yet.
fn needed(status: &BoxStatus, changes: &LabelChanges, overwrite: bool) -> Result<LabelChanges, Problem> {
    let (name, labels) = (&status.name, status.labels());
    let (mut needed, mut count) = (LabelChanges::new(), labels.len());
    for (key, new) in changes.iter().filter(|(key, new)| labels.get(*key) != new.as_ref()) {
        match (labels.get(key), new) {
            (Some(old), Some(_)) if !overwrite => {
                let cause = format_args!("{name} already has {key}={old}, so no box was changed");
                return Err(Problem::new(Reason::Conflict, cause, "add --overwrite to replace it"));
            }
            (old, new) => count = count + usize::from(new.is_some()) - usize::from(old.is_some()),
        }
        needed.insert(key.clone(), new.clone());
    }
    if count > LABELS.max(labels.len()) {
        let cause = format_args!("{name} would have {count} labels, and the most is {LABELS}");
        return Err(Problem::new(Reason::BadConfiguration, cause, "remove some with KEY-"));
    }
    Ok(needed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_is_a_name_a_label_or_a_removal() {
        let parse = |text: &str| text.parse::<LabelArgument>().ok();
        assert_eq!(parse("GW-1"), Some(LabelArgument::Name("gw-1".parse().unwrap())));
        assert_eq!(parse("site="), Some(LabelArgument::Set(BoxLabel::new("site", "").unwrap())));
        assert_eq!(parse("example.com/site-"), Some(LabelArgument::Remove("example.com/site".to_owned())));
        for wrong in ["keylet/record-", "KEYLET/record=x", "site=a-", "a b", "-", "=x"] {
            assert_eq!(parse(wrong), None, "{wrong}");
        }
    }
}
