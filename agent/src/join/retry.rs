//! Retrying one step of a join while a person waits. The command's own time limit ends it.

use std::time::Duration;

use keylet_core::limits;
use keylet_kube::api::ApiError;
use keylet_kube::clock::Clock;
use keylet_kube::problem::Problem;
use keylet_kube::retry::Retry;
use keylet_kube::transport::Endpoint;

use crate::progress::ProgressSender;

/// Why one attempt at a step of a join failed, and whether to try again.
pub enum AttemptError {
    /// Try again, and say nothing yet.
    Silent,
    /// Show the problem and try again, after the pause that the server asked for, if it did.
    Transient(Problem, Option<Duration>),
    /// Something other than an API server has answered. Show the problem and try again.
    Portal(Problem),
    /// Give up.
    Final(Problem),
}

impl AttemptError {
    /// Classifies a failed request to `endpoint`.
    pub fn of(error: &ApiError, endpoint: &Endpoint) -> Self {
        match error.to_problem(&endpoint.server) {
            problem if problem.reason.may_pass() => Self::Transient(problem, error.retry_after()),
            problem => Self::Final(problem),
        }
    }
}

/// Repeats `attempt` until it succeeds or fails for good.
pub async fn retry_with_progress<T>(
    clock: &Clock,
    progress: &ProgressSender,
    mut attempt: impl AsyncFnMut() -> Result<T, AttemptError>,
) -> Result<T, Problem> {
    let mut retry = Retry::new(clock, limits::RETRY_MIN, limits::RETRY_MAX_ATTENDED);
    let mut has_met_portal = false;
    loop {
        let retry_after = match attempt().await {
            Ok(value) => return Ok(value),
            // The portal may have given way in the middle of this attempt, after making it fail.
            Err(AttemptError::Final(_)) if std::mem::take(&mut has_met_portal) => None,
            Err(AttemptError::Final(problem)) => return Err(problem),
            Err(AttemptError::Silent) => None,
            Err(AttemptError::Portal(problem)) => {
                has_met_portal = true;
                progress.waiting(problem);
                None
            }
            Err(AttemptError::Transient(problem, retry_after)) => {
                progress.waiting(problem);
                retry_after
            }
        };
        retry.back_off(retry_after).await;
    }
}
