//! `keylet trust`: its arguments and its output.

use std::path::PathBuf;
use std::process::ExitCode;

use keylet_cluster::trust::{self, CaStatus, CheckOptions};
use keylet_kube::identity::NodeName;
use keylet_kube::pki::{Certificate, CertifiedKey};
use keylet_kube::problem::Problem;

use super::read_pem;
use super::rollout::{ClusterArgs, StatusArgs, section};

// The arguments of `keylet trust`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Publish a CA beside the present ones
    Add {
        /// Its certificate, in PEM
        file: PathBuf,
    },
    /// Say which step is next and who holds it up; exit 1 until it is safe
    Status {
        #[command(flatten)]
        status: StatusArgs,
        #[command(flatten)]
        ignore: IgnoreArgs,
        /// A client certificate of the new CA with its key, to prove that servers accept it
        #[arg(long, value_name = "FILE")]
        probe: Option<PathBuf>,
    },
    /// Withdraw a CA that no server or box depends on
    Remove {
        /// sha256:HEX, or its first 12 digits
        #[arg(value_parser = pin_digits)]
        pin: String,
        #[command(flatten)]
        ignore: IgnoreArgs,
    },
}

#[derive(clap::Args)]
struct IgnoreArgs {
    /// Do not wait for this box, which may be stranded
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    ignore: Vec<NodeName>,
}

pub fn run(Args { cluster, command }: Args) -> Result<ExitCode, Problem> {
    match command {
        Command::Add { file } => {
            let cas = read_pem(&file, Certificate::chain_from_pem)?;
            cluster.run(async |client| trust::add(client, &cas).await)
        }
        Command::Status { status, ignore: IgnoreArgs { ignore }, probe } => {
            let probe = probe.map(|file| read_pem(&file, CertifiedKey::from_pem)).transpose()?;
            let options = CheckOptions { ignore, probe };
            let report = status.get(&cluster, async |client| trust::status(client, &options).await)?;
            report.warnings.iter().for_each(|warning| log::warn!("{warning}"));
            status.print(&report, &ca_table(&report.cas))
        }
        Command::Remove { pin, ignore: IgnoreArgs { ignore } } => {
            let options = CheckOptions { ignore, probe: None };
            cluster.run(async |client| trust::remove(client, &pin, &options).await)
        }
    }
}

fn ca_table(cas: &[CaStatus]) -> String {
    let row = |ca: &CaStatus| {
        vec![
            ca.short_pin.clone(),
            ca.role.to_owned(),
            ca.subject.clone(),
            ca.not_after.clone(),
            ca.trusted_by.to_string(),
            ca.issuer_of.to_string(),
            ca.servers.to_string(),
        ]
    };
    let header = ["PIN", "ROLE", "SUBJECT", "EXPIRES", "TRUSTED BY", "ISSUER OF", "SERVERS"];
    section(&header, cas.iter().map(row).collect())
}

/// The hex digits of a whole or shortened pin.
fn pin_digits(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("sha256:").unwrap_or(&text);
    let is_pin = (12..=64).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_pin.then(|| digits.to_owned()).ok_or("a pin is 12 to 64 hex digits, with or without `sha256:`")
}
