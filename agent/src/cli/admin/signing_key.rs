//! `keylet signing-key`: its arguments and its output.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use keylet_cluster::signing_key::{self, KeyStatus, ServerStatus, SigningKeyStatus, SyncOptions};
use keylet_kube::calendar::parse_duration;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;

use super::rollout::{ClusterArgs, StatusArgs, print_lines, section};

// The arguments of `keylet signing-key`.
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
    match &command {
        Command::Rotate => cluster.run(signing_key::rotate),
        Command::Status(status) => {
            let report = status.get(&cluster, signing_key::status)?;
            status.print(&report, &tables(&report))
        }
        Command::Sync { .. } if !cluster.api_server.is_empty() => Err(crate::cli::usage(
            "`sync` does not change the roster",
            "name this host's server with --server, and give --api-server to `rotate` or `status`",
        )),
        Command::Sync { server, public_key_file, private_key_file, wait, timeout, restart } => {
            let options = SyncOptions {
                server: server.as_ref(),
                public_key_file,
                private_key_file,
                restart_command: restart,
                timeout: *timeout,
                wait: *wait,
            };
            cluster.run(async |client| Ok(signing_key::sync(client, &options).await?))
        }
        Command::Prune { key, force } => {
            let confirm = |tokens: &str| {
                print_lines(tokens).and_then(|()| if *force { Ok(()) } else { ask_to_prune() })
            };
            cluster
                .run(async |client| signing_key::prune(client, key.as_deref().map(str::trim), &confirm).await)
        }
    }
}

fn tables(report: &SigningKeyStatus) -> String {
    let key_row = |key: &KeyStatus| vec![key.id.clone(), key.role.to_owned()];
    let server_row = |server: &ServerStatus| {
        let accepts = if server.accepts.is_empty() { "?".to_owned() } else { server.accepts.join(",") };
        vec![server.url.clone(), server.signs_with.clone().unwrap_or("?".to_owned()), accepts]
    };
    section(&["KEY", "ROLE"], report.keys.iter().map(key_row).collect())
        + &section(&["SERVER", "SIGNS WITH", "ACCEPTS"], report.servers.iter().map(server_row).collect())
}

fn ask_to_prune() -> Result<(), Problem> {
    if crate::cli::is_confirmed("End these tokens?") {
        return Ok(());
    }
    Err(Problem::new(Reason::NotSafe, "nothing was pruned", "answer `y`, or give --force"))
}
