//! The checks that keep `cluster init --max-lifetime` from stranding a box.

use keylet_kube::problem::{Problem, Reason};

use crate::api::{controller_lease, max_lifetime};
use crate::client::{AdminClient, AdminError};
use crate::fleet::{BoxStatus, Fleet, ReenrolmentMethod, State};
use crate::rollout::readiness::abbreviate;
use crate::tokens::recovery;

/// The major and minor version of the first release that follows a limit.
const FIRST_FOLLOWER: (u32, u32) = (0, 2);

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
    let behind: Vec<_> =
        boxes.iter().filter(|it| !it.version().is_some_and(follows_limit)).map(describe).collect();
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

fn follows_limit(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|found| found >= FIRST_FOLLOWER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_release_and_later_ones_follow_a_limit() {
        for version in [env!("CARGO_PKG_VERSION"), "0.2.0", "0.10.1", "1.0.0-rc.1"] {
            assert!(follows_limit(version), "{version}");
        }
        for version in ["0.1.0", "0.1.99", "", "2", "x.y"] {
            assert!(!follows_limit(version), "{version}");
        }
    }
}
