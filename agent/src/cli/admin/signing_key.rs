//! `keylet signing-key`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use keylet_cluster::signing_key::{self, Host};
use keylet_kube::api::Client;
use keylet_kube::calendar::parse_duration;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::transport::url::ServerUrl;

use super::trust::{Action, ClusterArgs, StatusArgs, Table, Work, print_lines};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Ask the signingkey controller for a new key
    Rotate,
    /// Show what each API server accepts and signs with; exit 1 until all are in step
    Status(StatusArgs),
    /// Bring this control-plane host's key files in step, restarting after each
    Sync {
        /// This host's API server, where there are several
        #[arg(long, value_name = "URL")]
        server: Option<ServerUrl>,
        /// Its --service-account-key-file
        #[arg(long, value_name = "FILE")]
        public_key_file: PathBuf,
        /// Its --service-account-signing-key-file, which the controller manager reads too
        #[arg(long, value_name = "FILE")]
        private_key_file: PathBuf,
        /// Stay until the rotation is over
        #[arg(long)]
        wait: bool,
        /// For each restart, its proof, and a turn
        #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5m")]
        timeout: Duration,
        /// The command that restarts both; no shell reads it
        #[arg(last = true, required = true)]
        restart: Vec<String>,
    },
    /// Drop old keys that no server signs with, which ends their tokens
    Prune {
        /// The id of one [default: every old key]
        #[arg(allow_hyphen_values = true)]
        key: Option<String>,
        /// Do not ask first
        #[arg(long)]
        force: bool,
    },
}

pub fn run(Args { cluster, command }: Args) -> Result<ExitCode, Problem> {
    const TABLES: [Table; 2] = [
        ("keys", &["KEY", "ROLE"], &["id", "role"]),
        ("servers", &["SERVER", "SIGNS WITH", "ACCEPTS"], &["url", "signsWith", "accepts"]),
    ];
    match &command {
        Command::Status(args) => cluster.report(&command, args, &TABLES),
        Command::Sync { .. } if !cluster.api_server.is_empty() => Err(crate::cli::usage(
            "`sync` does not change the roster",
            "name this host's server with --server, and give --api-server to `rotate` or `status`",
        )),
        _ => cluster.perform(&command),
    }
}

impl Action for Command {
    fn attempt<'a>(&'a self, client: &'a mut Client, dialer: &'a Dialer) -> Work<'a> {
        Box::pin(async move {
            let said = match self {
                Self::Status(_) => return signing_key::status(client, dialer).await,
                Self::Rotate => signing_key::rotate(client, dialer).await?,
                Self::Sync { server, public_key_file, private_key_file, wait, timeout, restart } => {
                    let host = Host {
                        server: server.as_ref(),
                        public_file: public_key_file,
                        private_file: private_key_file,
                        restart,
                        timeout: *timeout,
                        stays: *wait,
                    };
                    signing_key::sync(client, dialer, &host).await?
                }
                Self::Prune { key, force } => {
                    let confirm =
                        |ending: &str| print_lines(ending).and_then(|()| if *force { Ok(()) } else { ask() });
                    signing_key::prune(client, dialer, key.as_deref().map(str::trim), &confirm).await?
                }
            };
            Ok(said.into())
        })
    }
}

fn ask() -> Result<(), Problem> {
    if crate::cli::is_confirmed("End these tokens?") {
        return Ok(());
    }
    Err(Problem::new(Reason::NotSafe, "nothing was pruned", "answer `y`, or give --force"))
}
