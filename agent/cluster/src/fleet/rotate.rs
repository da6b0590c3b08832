//! `keylet fleet rotate`: asks boxes to renew their certificates at their next contact.

use std::time::Duration;

use keylet_kube::api::lease::{self, Namespace, Rotation};
use keylet_kube::identity::NodeName;
use keylet_kube::problem::{Problem, Reason};

use super::list::{Health, list};
use crate::reconciler::concerns_one_object;
use crate::{AdminClient, explain};

/// Asks the boxes in `names` to renew, or every box if that is empty. `on_asked` is called after each.
///
/// Each box delays its renewal by a part of `spread`, so that they do not all reach the signer at once.
pub async fn rotate(
    client: &mut AdminClient,
    names: &[NodeName],
    spread: Option<Duration>,
    on_asked: &mut dyn FnMut(&NodeName) -> Result<(), Problem>,
) -> Result<(), Problem> {
    let in_service = list(client).await?.items.into_iter().filter(|status| status.health != Health::Retired);
    let mut boxes: Vec<(Namespace, NodeName)> =
        in_service.filter_map(|status| Some((status.namespace, status.name.parse().ok()?))).collect();
    // Check every name before any box is asked, so that a typing error leaves nothing half done.
    if let Some(unknown) = names.iter().find(|name| !boxes.iter().any(|(_, known)| known == *name)) {
        return Err(Problem::new(
            Reason::UnknownBox,
            format_args!("no box named {unknown} has checked in and is still in service"),
            "see `keylet fleet list`",
        ));
    }
    boxes.retain(|(_, name)| names.is_empty() || names.contains(name));
    // Two renewals a second is a fifth of what kube-controller-manager's signer can do.
    let spread = spread.unwrap_or(Duration::from_secs(boxes.len() as u64 / 2));
    let mut failures = 0;
    for (namespace, name) in &boxes {
        let rotation = Rotation { asked_at: client.clock().now().cluster, spread };
        match lease::ask_rotation(client, *namespace, name, rotation).await {
            Ok(()) => on_asked(name)?,
            // A box can delete its Lease, or fill it so that the request does not fit.
            Err(error) if concerns_one_object(&error) && !error.is_status(403) => {
                log::warn!("{name} was not asked to renew: {error}");
                failures += 1;
            }
            Err(error) => return Err(explain(&error, client)),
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
        ));
    }
    Ok(())
}
