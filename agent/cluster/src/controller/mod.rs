//! The controllers of `keylet controller`. Each is independent of the others, and may run in several replicas.

mod approver;
mod auto_approval_check;
mod bootstrap_signer;
mod expiry;
mod grants;
mod heartbeat;
mod metrics;
mod server;
mod signing_key;
mod stats;
mod token_cleaner;
mod waiting;

use std::convert::Infallible;

pub use approver::ApprovalPolicy;
use clap::ValueEnum;
pub use server::{ListenAddress, Listener};

use self::metrics::Metrics;
use self::stats::Stats;
use crate::api::csr;
use crate::api::object_grant::{self, ObjectGrant};
use crate::reconciler::{ControllerRunner, LocalBoxFuture, Reflector, run_all};

/// A controller that `--controllers` can name. The names are kube-controller-manager's, where it has the same one.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub enum ControllerName {
    BootstrapSigner,
    TokenCleaner,
    Approver,
    SigningKey,
}

// The flags of `keylet controller`, which `cluster init` passes on to its Deployment.
#[derive(Clone, clap::Args)]
pub struct ControllerFlags {
    /// Which controllers to run
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "bootstrapsigner,tokencleaner,approver")]
    controllers: Vec<ControllerName>,
    /// Serve /healthz, /readyz and /metrics here; :PORT is every address
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub listen: Option<ListenAddress>,
    #[command(flatten)]
    policy: ApprovalPolicy,
    /// Let each box read one object, such as 'secrets:edge/{name}' or 'configmaps:edge/{label:site}', or ask for tokens of one serviceaccounts/token; repeatable
    #[arg(long = "grant", value_name = "RESOURCE:NAMESPACE/NAME")]
    pub grants: Vec<ObjectGrant>,
}

impl ControllerFlags {
    /// The flags other than `--listen`, as they are given on a command line. Those at their defaults are left out.
    pub fn to_args(&self) -> Vec<String> {
        use ControllerName::{Approver, BootstrapSigner, TokenCleaner};
        let is_default = self.controllers == [BootstrapSigner, TokenCleaner, Approver];
        let names = self.controllers.iter().filter(|_| !is_default).filter_map(ValueEnum::to_possible_value);
        let mut args: Vec<_> = names.map(|name| format!("--controllers={}", name.get_name())).collect();
        self.policy.append_args(&mut args);
        args.extend(self.grants.iter().map(|grant| format!("--grant={grant}")));
        args
    }
}

/// Runs for ever the controllers that `flags` name, and the server on `listener`.
pub async fn run(
    runner: &ControllerRunner,
    flags: &ControllerFlags,
    listener: Option<Listener>,
) -> Infallible {
    let (stats, queue) = (Stats::default(), Reflector::new(csr::PATH));
    let metrics = Metrics::new(runner, &stats, &queue);
    let mut tasks: Vec<LocalBoxFuture<'_, Infallible>> = Vec::new();
    for name in ControllerName::value_variants().iter().filter(|name| flags.controllers.contains(name)) {
        match name {
            ControllerName::BootstrapSigner => tasks.push(Box::pin(bootstrap_signer::run(runner))),
            ControllerName::TokenCleaner => tasks.push(Box::pin(token_cleaner::run(runner))),
            ControllerName::Approver => {
                tasks.push(Box::pin(approver::run(runner, &flags.policy, &queue, &stats)));
                tasks.push(Box::pin(waiting::run(runner)));
                tasks.push(Box::pin(expiry::run(runner)));
                tasks.push(Box::pin(auto_approval_check::run(runner, &stats)));
                tasks.push(Box::pin(heartbeat::run(runner)));
                tasks.push(Box::pin(grants::remove_unwanted(runner, &flags.grants)));
            }
            ControllerName::SigningKey => tasks.push(Box::pin(signing_key::run(runner))),
        }
    }
    for namespace in object_grant::namespaces_of(&flags.grants) {
        tasks.push(Box::pin(grants::run(runner, namespace, &flags.grants)));
    }
    if let Some(listener) = &listener {
        tasks.push(Box::pin(metrics.follow()));
        tasks.push(Box::pin(listener.serve(runner, &metrics)));
    }
    run_all(tasks).await
}
