//! The failures of reporting, and which of them are shown to the operator or told to the cluster.

use keylet_core::protocol::Failure;
use keylet_kube::api::{ApiError, Client};
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::problem::{Problem, Reason};

use crate::manager::Trigger;
use crate::renewal::problems::no_record;
use crate::status::IdentityStatus;

/// Why one of the tasks that follow a check-in is not done.
pub(super) enum TaskError {
    Api(ApiError),
    /// It is under way. Look again soon, and show nothing yet.
    InProgress,
    /// Show the problem, and try again before the next check-in.
    Transient(Problem),
    /// Show the problem. Nothing will change before the next check-in.
    Refused(Problem),
}

impl TaskError {
    /// Whether the server, or the way to it, is at fault.
    pub fn is_server_failure(&self) -> bool {
        matches!(self, Self::Api(error) if error.failure().is_worth_another_server())
    }
}

impl From<ApiError> for TaskError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

/// The manager could not store what was fetched.
impl From<Problem> for TaskError {
    fn from(problem: Problem) -> Self {
        if problem.reason == Reason::Busy { Self::InProgress } else { Self::Transient(problem) }
    }
}

/// The identity's problem, unless it is that the server cannot be reached: that is over once the server hears of it.
pub(super) fn reportable_problem(own: &IdentityStatus) -> Option<Problem> {
    own.problem.clone().filter(|problem| problem.reason != Reason::ServerUnreachable)
}

/// Handles a request that failed while `doing` something, and returns the warning to show for it.
///
/// If the certificate or the server may be at fault, `check` has the manager find out. The manager then fails over
/// or shows the problem itself, so a 401 or an outage needs no warning here. It does if it `is_unexplained`: the
/// request has failed before, and the manager has found nothing wrong.
pub(super) fn request_failed(
    error: &ApiError,
    client: &Client,
    check: &Trigger,
    (reason, doing): (Reason, &str),
    is_unexplained: bool,
) -> Option<Problem> {
    let problem = error.to_problem(&client.endpoint.server);
    let is_own_fault =
        error.is_status(401) || matches!(error.failure(), Failure::KeyLost | Failure::Credential);
    if is_own_fault || (error.failure().is_worth_another_server() && problem.reason != Reason::BadReply) {
        check.fire();
        if (error.failure() == Failure::Network && !is_unexplained) || is_own_fault {
            return None;
        }
    }
    Some(Problem::new(reason, format_args!("cannot {doing}: {}", problem.message), problem.remedy))
}

/// Fails unless `identity` can do without a record, as only a node can.
pub(super) fn allow_no_record(identity: &Identity) -> Result<(), TaskError> {
    if identity.kind == IdentityKind::Node {
        Ok(())
    } else {
        Err(TaskError::Refused(no_record(&identity.name)))
    }
}
