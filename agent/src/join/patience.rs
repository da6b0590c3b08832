//! Trying again while a person waits. The command's own time limit ends it.

use std::time::Duration;

use keylet_core::backoff::Backoff;
use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_kube::api::ApiError;
use keylet_kube::problem::Problem;
use keylet_kube::transport::Endpoint;
use smol::Timer;
use smol::channel::Sender;

use crate::daemon::requests::Note;

pub enum AttemptError {
    /// Too early to mention.
    Quiet,
    /// With the pause that the server asked for.
    Passing(Problem, Option<Duration>),
    Final(Problem),
}

impl AttemptError {
    pub fn of(error: &ApiError, endpoint: &Endpoint) -> Self {
        let pause =
            if let Failure::Status { retry_after, .. } = error.failure() { retry_after } else { None };
        match error.to_problem(&endpoint.server) {
            problem if problem.reason.may_pass() => Self::Passing(problem, pause),
            problem => Self::Final(problem),
        }
    }
}

pub async fn patiently<T>(
    notes: &Sender<Note>,
    mut attempt: impl AsyncFnMut() -> Result<T, AttemptError>,
) -> Result<T, Problem> {
    let mut backoff = Backoff::new(limits::RETRY_GAP, keylet_kube::clock::seed());
    loop {
        let asked = match attempt().await {
            Ok(value) => return Ok(value),
            Err(AttemptError::Final(problem)) => return Err(problem),
            Err(AttemptError::Quiet) => None,
            Err(AttemptError::Passing(problem, pause)) => {
                let _ = notes.force_send(Note::Waiting(problem));
                pause
            }
        };
        let pause = backoff.next_delay(limits::RETRY_MAX_ATTENDED).max(asked.unwrap_or_default());
        Timer::after(pause.min(limits::RETRY_AFTER_MAX)).await;
    }
}
