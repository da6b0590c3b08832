//! `keylet controller`

use std::process::ExitCode;

use keylet_cluster::controller::{Policy, Session, Step, Task, both};
use keylet_kube::credential_source::KubeconfigReloader;
use keylet_kube::problem::Problem;

use super::AdminArgs;
use crate::daemon;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminArgs,
    /// Which to run
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "bootstrapsigner,tokencleaner,approver")]
    controllers: Vec<Step>,
    #[command(flatten)]
    policy: Policy,
    /// Refused: each restart would undo a later change to the stored roster
    #[arg(long, hide = true)]
    api_server: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode, Problem> {
    if !args.api_server.is_empty() {
        let remedy = "give --api-server to `keylet signing-key rotate`, which stores it";
        return Err(crate::cli::usage("the controller takes the API servers from the stored roster", remedy));
    }
    let (reload, reloads) = smol::channel::bounded(1);
    let session = Session { supply: Default::default(), dialer: Default::default() };
    let work = async {
        let follower = KubeconfigReloader::start(args.admin.source(), &session.supply).await?;
        let mut all: Task = Box::pin(follower.run(&session.supply, reloads));
        for (at, step) in args.controllers.iter().enumerate() {
            if !args.controllers[..at].contains(step) {
                all = both(all, step.start(&session, &args.policy));
            }
        }
        keylet_platform::systemd::ready();
        match all.await {}
    };
    // If the queue is full, a reload is coming anyway.
    smol::block_on(daemon::until_stopped(Box::pin(work), || reload.try_send(()).unwrap_or_default()))?;
    Ok(ExitCode::SUCCESS)
}
