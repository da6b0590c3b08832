//! `keylet fleet rotate`: asks boxes to renew their certificates at their next contact.

use std::time::Duration;

use keylet_kube::api::lease::{self, Namespace, Rotation, RotationTarget};
use keylet_kube::identity::NodeName;
use keylet_kube::problem::{Problem, Reason};

use super::list::select;
use super::selector::Selection;
use super::status::{BoxStatus, State};
use crate::reconciler::concerns_one_object;
use crate::{AdminClient, AdminError};

/// Asks the boxes of `selection` to renew `target`. `on_asked` is called after each.
///
/// Each box delays its renewal by a part of `spread`, so that they do not all reach the signer at once.
/// Returns how many were asked.
pub async fn rotate(
    client: &mut AdminClient,
    selection: &Selection,
    target: &RotationTarget,
    spread: Option<Duration>,
    on_asked: &mut dyn FnMut(&NodeName) -> Result<(), Problem>,
) -> Result<usize, AdminError> {
    let is_in_service = |status: &BoxStatus| status.report.is_some() && status.state != State::Retired;
    let boxes = select(client, selection, &is_in_service, "has checked in and is still in service").await?;
    // Two renewals a second is a fifth of what kube-controller-manager's signer can do.
    let spread = spread.unwrap_or(Duration::from_secs(boxes.len() as u64 / 2));
    let mut failures = 0;
    for (name, status) in &boxes {
        let namespace = if status.is_node() { Namespace::Nodes } else { Namespace::Fleet };
        // A Lease holds one request, which must not cancel another that is still to be met.
        let has_other =
            status.report.as_ref().and_then(|it| it.rotation.as_ref()).is_some_and(|asked| asked != target);
        let target = if has_other { RotationTarget::All } else { target.clone() };
        let rotation = Rotation { asked_at: client.clock().now().cluster, spread, target };
        match lease::ask_rotation(client, namespace, name, &rotation).await {
            Ok(()) => on_asked(name)?,
            // A box can delete its Lease, or fill it so that the request does not fit.
            Err(error) if concerns_one_object(&error) && !error.is_status(403) => {
                log::warn!("{name} was not asked to renew: {error}");
                failures += 1;
            }
            Err(error) => return Err(error.into()),
        }
    }
    if failures > 0 {
        return Err(Problem::new(
            Reason::CheckInFailed,
            format_args!(
                "the Leases of {failures} of {} boxes did not take the request; any others were asked",
                boxes.len()
            ),
            "run this again for those that are named above; retire one that keeps its Lease full",
        )
        .into());
    }
    Ok(boxes.len())
}
