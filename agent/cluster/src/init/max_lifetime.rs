//! The checks that keep `cluster init --max-lifetime` from stranding a box.

use keylet_kube::problem::{Problem, Reason};

use crate::abbreviate;
use crate::api::{controller_lease, max_lifetime};
use crate::client::{AdminClient, AdminError};
use crate::fleet::{BoxStatus, Fleet, ReenrolmentMethod, State};
use crate::tokens::recovery;

/// Fails unless the cluster has recovery or is about to, and every box in service can follow a limit of `seconds`.
pub async fn ensure_safe(
    client: &mut AdminClient,
    seconds: u32,
    with_recovery: bool,
) -> Result<(), AdminError> {
    let has_recovery = recovery::is_current_token_usable(client).await?;
    if !with_recovery && !has_recovery {
        return Err(needs_recovery().into());
    }
    // The same command must pass again, whatever has joined since. An annotation that is damaged is replaced.
    if max_lifetime::get(client).await.is_ok_and(|old| old.is_some_and(|old| old <= seconds)) {
        return Ok(());
    }
    let mut boxes = Fleet::read(client).await?.boxes(client.clock().now().cluster.seconds()).items;
    boxes.retain(|status| !matches!(status.state, State::Retired | State::Listed));
    let describe = |it: &BoxStatus| format!("{} ({})", it.name, it.version().unwrap_or("no check-in"));
    let follows_limit =
        |it: &BoxStatus| it.report.as_ref().is_some_and(|report| report.check_in.is_from_0_2_or_later());
    let behind: Vec<_> = boxes.iter().filter(|it| !follows_limit(it)).map(describe).collect();
    if !behind.is_empty() {
        let cause = format_args!(
            "--max-lifetime would strand boxes that are not known to run keylet 0.2 or later: {}",
            abbreviate(&behind)
        );
        let remedy = "upgrade them, or retire or forget them; `keylet fleet list` shows every box's version";
        return Err(Problem::new(Reason::NotSafe, cause, remedy).into());
    }
    let lacks_recovery = |it: &&BoxStatus| has_recovery && it.way_back() != Some(ReenrolmentMethod::Recovery);
    let exposed: Vec<_> = boxes.iter().filter(lacks_recovery).map(|it| it.name.clone()).collect();
    if !exposed.is_empty() {
        log::warn!(
            "these have not set up recovery yet, and need it to outlast an outage: {}",
            abbreviate(&exposed)
        );
    }
    Ok(())
}

/// The error for a limit in a cluster without recovery.
pub fn needs_recovery() -> Problem {
    let cause = "without recovery, --max-lifetime would strand every box that is offline for that long";
    Problem::new(Reason::BadConfiguration, cause, "add --recovery")
}

/// Warns if nothing shows that a controller which enforces the limit is running. Those of 0.1 renew no Lease.
pub async fn warn_if_unenforced(client: &mut AdminClient) -> Result<(), AdminError> {
    let renewal = controller_lease::read(client, &controller_lease::manifest().path()).await?;
    if !renewal.is_some_and(|renewal| renewal.is_current(client.clock().now().cluster.seconds())) {
        log::warn!(
            "no `keylet controller` of 0.2 or later is running yet, and only that enforces --max-lifetime"
        );
    }
    Ok(())
}
