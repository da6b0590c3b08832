//! The command line of `keylet controller`.

use std::process::ExitCode;

use keylet_cluster::controller::{self, ControllerFlags, ListenAddress};
use keylet_cluster::reconciler::ControllerRunner;
use keylet_kube::credential_source::KubeconfigReloader;
use keylet_kube::problem::Problem;
use smol::future::FutureExt;

use super::AdminArgs;
use crate::daemon;

// The arguments of `keylet controller`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    flags: ControllerFlags,
    /// Refused: each restart would undo a later change to the stored roster
    #[arg(long, hide = true)]
    api_server: Vec<String>,
}

/// Runs the controllers until a signal stops them.
pub fn run(args: Args) -> Result<ExitCode, Problem> {
    if !args.api_server.is_empty() {
        let remedy = "give --api-server to `keylet signing-key rotate`, which stores it";
        return Err(crate::cli::usage("the controller takes the API servers from the stored roster", remedy));
    }
    let listener = args.flags.listen.map(ListenAddress::bind).transpose()?;
    let (reload, reloads) = smol::channel::bounded(1);
    let runner = ControllerRunner::default();
    let work = async {
        let reloader = KubeconfigReloader::start(args.admin.source(), &runner.credentials).await?;
        keylet_platform::systemd::ready();
        let controllers = controller::run(&runner, &args.flags, listener);
        match reloader.run(&runner.credentials, reloads).or(controllers).await {}
    };
    // If the queue is full, a reload is coming anyway.
    smol::block_on(daemon::until_stopped(
        Box::pin(work),
        || reload.try_send(()).unwrap_or_default(),
        || false,
    ))?;
    Ok(ExitCode::SUCCESS)
}
