//! The controllers of `keylet controller`. Each is independent of the others, and may run in several replicas.

mod approver;
mod auto_approval_check;
mod bootstrap_signer;
mod heartbeat;
mod signing_key;
mod token_cleaner;

use std::convert::Infallible;

pub use approver::ApprovalPolicy;
use smol::future::FutureExt;

use crate::reconciler::{ControllerRunner, LocalBoxFuture, run_all};

/// A controller that `--controllers` can name. The names are kube-controller-manager's, where it has the same one.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum ControllerName {
    BootstrapSigner,
    TokenCleaner,
    Approver,
    SigningKey,
}

/// Runs the named controllers for ever. One that is named twice runs once.
pub async fn run(runner: &ControllerRunner, names: &[ControllerName], policy: &ApprovalPolicy) -> Infallible {
    let start = |name: &ControllerName| -> LocalBoxFuture<'_, Infallible> {
        match name {
            ControllerName::BootstrapSigner => Box::pin(bootstrap_signer::run(runner)),
            ControllerName::TokenCleaner => Box::pin(token_cleaner::run(runner)),
            ControllerName::Approver => Box::pin(
                approver::run(runner, policy).or(auto_approval_check::run(runner)).or(heartbeat::run(runner)),
            ),
            ControllerName::SigningKey => Box::pin(signing_key::run(runner)),
        }
    };
    let distinct = names.iter().enumerate().filter(|(at, name)| !names[..*at].contains(name));
    run_all(distinct.map(|(_, name)| start(name))).await
}
