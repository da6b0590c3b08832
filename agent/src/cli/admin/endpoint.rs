//! `keylet endpoint`: its arguments and its output.

use std::process::ExitCode;

use keylet_cluster::endpoint::{self, AddressStatus};
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;

use super::AdminArgs;
use super::rollout::{ClusterArgs, IgnoreArgs, StatusArgs, section};

// The arguments of `keylet endpoint`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Publish an address of the API server, for each box to prove and to fall back on
    Add {
        /// As boxes are to reach it
        url: ServerUrl,
    },
    /// Name the boxes that have not proven the latest address; exit 1 until all have
    Status {
        #[command(flatten)]
        status: StatusArgs,
        #[command(flatten)]
        ignore: IgnoreArgs,
    },
    /// Have the boxes leave an address, once each has another
    Remove {
        /// One that is published, or at which boxes joined
        url: ServerUrl,
        #[command(flatten)]
        ignore: IgnoreArgs,
    },
}

pub fn run(Args { admin, command }: Args) -> Result<ExitCode, Problem> {
    let cluster = ClusterArgs::from(admin);
    match command {
        Command::Add { url } => cluster.run(async |client| endpoint::add(client, &url).await),
        Command::Status { status, ignore: IgnoreArgs { ignore } } => {
            let report = status.get(&cluster, async |client| endpoint::status(client, &ignore).await)?;
            report.warnings.iter().for_each(|warning| log::warn!("{warning}"));
            let row = |it: &AddressStatus| {
                vec![it.url.clone(), it.role.to_owned(), it.proven_by.to_string(), it.used_by.to_string()]
            };
            let header = ["ADDRESS", "ROLE", "PROVEN BY", "USED BY"];
            status.print(&report, &section(&header, report.endpoints.iter().map(row).collect()))
        }
        Command::Remove { url, ignore: IgnoreArgs { ignore } } => {
            cluster.run(async |client| endpoint::remove(client, &url, &ignore).await)
        }
    }
}
