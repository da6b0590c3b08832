//! Telling an API server from whatever else may answer at its address, such as a network's sign-in page.

use keylet_core::limits;
use keylet_kube::api::{ApiError, Client};
use keylet_kube::credential::Credential;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Endpoint, Trust};

use super::retry::AttemptError;

/// How much of a page is quoted.
const QUOTED_CHARACTERS: usize = 80;

/// Makes a final `error` a transient one if what answers at `endpoint` is no API server, and may give way to one.
///
/// It asks for `/version` without verifying the server, and without a credential.
pub async fn unless_portal(dialer: &Dialer, endpoint: &Endpoint, error: AttemptError) -> AttemptError {
    let problem = match &error {
        AttemptError::Final(problem)
            if matches!(problem.reason, Reason::BadReply | Reason::ServerUntrusted) =>
        {
            problem
        }
        _ => return error,
    };
    let mut client = Client::new(dialer, endpoint.trusting(Trust::SkipVerify), Credential::default());
    let answer = match Box::pin(client.get_bytes("/version", limits::DISCOVERY_BYTES)).await {
        Ok(body) => match String::from_utf8_lossy(&body) {
            text if text.contains("\"gitVersion\"") => return error,
            text => format!("`{}`", text.trim().chars().take(QUOTED_CHARACTERS).collect::<String>()),
        },
        // These are how an API server refuses an anonymous caller.
        Err(ApiError::Status { code: 401, .. } | ApiError::Dial(_)) => return error,
        Err(ApiError::Status { message, .. }) if message.contains("system:anonymous") => return error,
        Err(other) => other.to_string(),
    };
    let cause = format_args!(
        "what answers at {} is not a Kubernetes API server ({answer}): {}",
        endpoint.server, problem.message
    );
    let remedy = format_args!("sign in, if this network has a sign-in page; otherwise {}", problem.remedy);
    AttemptError::Portal(Problem::new(problem.reason, cause, remedy))
}
