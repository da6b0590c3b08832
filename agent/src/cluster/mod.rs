//! What an administrator does to a cluster, with a kubeconfig of their own.

pub mod controller;
pub mod fleet;
pub mod init;
pub mod signing_key;
pub mod tokens;
pub mod trust;

use keylet_platform::disk::RealDisk;

use crate::api::{ApiError, Client};
use crate::config::kubeconfig::Source;
use crate::problem::{Problem, Reason};
use crate::transport::{Dialer, Trust};

pub async fn connect(source: &Source, dialer: &Dialer) -> Result<Client, Problem> {
    let access = source.load(&RealDisk, &mut Vec::new())?;
    if access.endpoint.trust == Trust::Nobody {
        log::warn!(
            "INSECURE: insecure-skip-tls-verify is set, so whoever answers for {} gets the credential",
            access.endpoint.server
        );
    }
    Ok(Client::new(dialer, access.endpoint, crate::plugin::obtain(&access.login).await?.credential))
}

pub fn explain(error: &ApiError, client: &Client) -> Problem {
    let problem = error.to_problem(&client.endpoint.server);
    if error.is_status(401) {
        return Problem::new(
            Reason::TokenRejected,
            problem.message,
            "check the kubeconfig's credential with kubectl",
        );
    }
    problem
}
