//! Renews the approver's Lease for as long as it runs. A failure here does not stop the approver.

use std::convert::Infallible;

use keylet_core::limits::controller;
use keylet_kube::problem::{Problem, Reason};

use crate::api::controller_lease;
use crate::reconciler::ControllerRunner;

/// Renews the Lease for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    runner
        .run("heartbeat", &[], async |client| match controller_lease::renew(client).await {
            Ok(()) => Ok(Some(controller::LEASE_RENEWAL)),
            Err(error) if error.is_status(403) || error.is_status(404) => {
                let cause = format_args!("`keylet cluster check` cannot see this controller: {error}");
                Err(Problem::new(Reason::Forbidden, cause, "run `keylet cluster init`").into())
            }
            Err(error) => Err(error.into()),
        })
        .await
}
