//! Writing the inventory as CSV.

use std::collections::BTreeSet;

use keylet_kube::calendar::timestamp;

use super::{EMPTY_VALUE, LABEL_PREFIX, REPORT_COLUMNS};
use crate::fleet::{BoxStatus, State};

/// One row for each name, in order of name. Waiting boxes are left out, so that reading it back admits no stranger.
///
/// No cell holds text that a box chose, other than its name. None can hold a comma, a quote or a line break, so none
/// is quoted.
pub fn write(boxes: &[BoxStatus]) -> String {
    let mut boxes: Vec<_> = boxes.iter().filter(|status| status.state != State::Waiting).collect();
    // Where a node and another box share a name, the row is for the one that the record is for.
    boxes.sort_unstable_by(|a, b| (&a.name, a.record.is_none()).cmp(&(&b.name, b.record.is_none())));
    boxes.dedup_by(|a, b| a.name == b.name);
    let mut keys = BTreeSet::new();
    for key in
        boxes.iter().flat_map(|status| status.labels().keys()).filter(|key| !key.starts_with("keylet/"))
    {
        keys.insert(key.clone());
    }
    let mut text = format!("name,identity,retired,{}", REPORT_COLUMNS.join(","));
    let has_tpms = boxes.iter().any(|status| status.ek().is_some());
    text.extend(has_tpms.then_some(",ek"));
    keys.iter().for_each(|key| text.extend([",", LABEL_PREFIX, key]));
    for status in boxes {
        let (identity, report) = (status.identity().unwrap_or_default(), status.readable_report());
        text += &format!(
            "\n{},{}{identity},{},{},{},{},{}",
            status.name,
            // Only a component's user name can begin like a formula.
            if identity.starts_with('-') { "'" } else { "" },
            status.state == State::Retired,
            status.state.name(),
            report.map(|report| timestamp(report.check_in.not_after)).unwrap_or_default(),
            report.map(|report| timestamp(report.last_contact)).unwrap_or_default(),
            status.way_back_name(),
        );
        if has_tpms {
            text.extend([",", &status.ek().unwrap_or_default()]);
        }
        for value in keys.iter().map(|key| status.labels().get(key)) {
            text.extend([",", value.map_or("", |value| if value.is_empty() { EMPTY_VALUE } else { value })]);
        }
    }
    text + "\n"
}
