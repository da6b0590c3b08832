//! What an administrator does to a cluster, with a kubeconfig of their own.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod controller;
pub mod fleet;
pub mod init;
pub mod rollout;
pub mod signing_key;
pub mod tokens;
pub mod trust;

use std::pin::Pin;

use keylet_kube::api::{ApiError, Client};
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Trust};
use keylet_platform::disk::RealDisk;

/// A failed request, which only its client can explain, or any other problem.
pub enum AdminError {
    Api(ApiError),
    Other(Problem),
}

/// One command's dealings with the cluster.
pub type Work = Box<
    dyn for<'a> FnOnce(
        &'a mut Client,
        &'a Dialer,
    ) -> Pin<Box<dyn Future<Output = Result<(), AdminError>> + 'a>>,
>;

pub fn administer(source: &KubeconfigSource, work: Work) -> Result<(), Problem> {
    smol::block_on(Box::pin(async {
        let dialer = Dialer::default();
        let mut client = connect(source, &dialer).await?;
        work(&mut client, &dialer).await.map_err(|fault| match fault {
            AdminError::Api(error) if error.is_status(409) => Problem::new(
                Reason::Conflict,
                error,
                "something else wrote at the same moment: run this again",
            ),
            AdminError::Api(error) => explain(&error, &client),
            AdminError::Other(problem) => problem,
        })
    }))
}

pub async fn connect(source: &KubeconfigSource, dialer: &Dialer) -> Result<Client, Problem> {
    let access = source.load(&RealDisk, &mut Vec::new())?;
    if access.endpoint.trust == Trust::SkipVerify {
        log::warn!(
            "INSECURE: insecure-skip-tls-verify is set, so whoever answers for {} gets the credential",
            access.endpoint.server
        );
    }
    Ok(Client::new(
        dialer,
        access.endpoint,
        keylet_kube::exec_plugin::obtain(&access.login).await?.credential,
    ))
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

impl From<ApiError> for AdminError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl From<Problem> for AdminError {
    fn from(problem: Problem) -> Self {
        Self::Other(problem)
    }
}
