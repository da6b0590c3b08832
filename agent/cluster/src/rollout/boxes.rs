//! The boxes that a rollout waits for, and the rule by which their check-ins are judged.

use keylet_core::key_rollout::VerifierState::{self, Unseen};
use keylet_kube::api::ApiError;
use keylet_kube::api::lease::{self, CheckIn, Lease, Namespace};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{IdentityKind, NodeName};

use super::readiness::Readiness;
use crate::fleet::Records;
use crate::{AdminClient, abbreviate};

/// A box, with its last check-in if it has ever made one.
pub struct ObservedBox {
    pub name: String,
    /// Whether it has a node's identity. If not, a Node of its name is another machine.
    pub is_node: bool,
    pub check_in: Option<CheckIn>,
}

/// The fleet, as a rollout divides it.
pub struct Boxes {
    pub waited_for: Vec<ObservedBox>,
    /// The names of those that are retired or ignored.
    pub skipped: Vec<String>,
    /// Names the listed boxes that have not enrolled, if there are any.
    pub warning: Option<String>,
}

/// Lists the boxes. Those in `ignore` are not waited for.
pub async fn list(client: &mut AdminClient, ignore: &[NodeName]) -> Result<Boxes, ApiError> {
    Ok(split(lease::list(client).await?, Records::list(client).await?, ignore))
}

/// Applies `check` to each box's check-in. It gives the box's state, and the reason to show if that is not `Ready`.
///
/// A box that reports nothing blocks the step.
pub fn check(boxes: &[ObservedBox], check: &dyn Fn(&CheckIn) -> (VerifierState, &'static str)) -> Readiness {
    let mut readiness = Readiness::expecting(Some(0));
    for ObservedBox { name, check_in, .. } in boxes {
        match check_in {
            None => readiness.record("box", name, Unseen, "it has never checked in"),
            Some(check_in) if check_in.is_unreadable() => {
                readiness.record("box", name, Unseen, "its check-in is unreadable")
            }
            Some(check_in) => {
                let (state, reason) = check(check_in);
                readiness.record("box", name, state, &format!("{reason}, as of {}", timestamp(check_in.at)));
            }
        }
    }
    readiness
}

/// Divides all that have a check-in or a record.
///
/// A node and a device of one name are two boxes, and each must check in for itself.
fn split(leases: Vec<Lease>, records: Records, ignore: &[NodeName]) -> Boxes {
    let mut checked_in: Vec<_> = leases.iter().filter_map(|lease| records.index_of(lease)).collect();
    checked_in.sort_unstable();
    let mut skipped: Vec<_> = ignore.iter().map(NodeName::to_string).collect();
    let mut boxes: Vec<_> = leases
        .into_iter()
        .map(|lease| ObservedBox {
            check_in: lease.check_in(),
            name: lease.name,
            is_node: lease.namespace == Namespace::Nodes,
        })
        .collect();
    let mut unenrolled = Vec::new();
    for (index, record) in records.all.into_iter().enumerate() {
        if record.is_retired {
            skipped.push(record.name);
        } else if checked_in.binary_search(&index).is_ok() {
            continue;
        } else if record.awaits_enrolment {
            unenrolled.push(record.name);
        } else {
            let is_node = record.kind == Some(IdentityKind::Node);
            boxes.push(ObservedBox { name: record.name, is_node, check_in: None });
        }
    }
    skipped.sort_unstable();
    boxes.retain(|observed| skipped.binary_search(&observed.name).is_err());
    unenrolled.retain(|name| skipped.binary_search(name).is_err());
    let warning = (!unenrolled.is_empty()).then(|| {
        format!(
            "listed names that have not enrolled are not waited for: {}; their boxes, on a shelf or not yet back after a \
             restore, know nothing of this change",
            abbreviate(&unenrolled)
        )
    });
    Boxes { waited_for: boxes, skipped, warning }
}
