//! `keylet trust`: its arguments and its output.

use std::path::PathBuf;
use std::process::ExitCode;

use keylet_cluster::trust::{self, CaStatus, CheckOptions, LinkSource};
use keylet_kube::pki::{Certificate, CertifiedKey, PkiError, PrivateKey};
use keylet_kube::problem::Problem;

use super::read_pem;
use super::rollout::{ClusterArgs, IgnoreArgs, StatusArgs, section};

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
        /// The old CA's private key, to sign a link by which a box that is off can follow later. It is sent nowhere
        #[arg(long, value_name = "FILE")]
        link_key: Option<PathBuf>,
        /// Such a link that was signed elsewhere
        #[arg(long, value_name = "FILE", conflicts_with = "link_key")]
        link: Option<PathBuf>,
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

pub fn run(Args { cluster, command }: Args) -> Result<ExitCode, Problem> {
    match command {
        Command::Add { file, link_key, link } => {
            let cas = read_pem(&file, Certificate::chain_from_pem)?;
            let from_key = link_key.map(|file| read_pem(&file, key_with_certificates));
            let signed = link.map(|file| read_pem(&file, Certificate::chain_from_pem));
            let signed = signed.transpose()?.map(|certificates| LinkSource { key: None, certificates });
            let link = from_key.transpose()?.or(signed);
            cluster.run(async |client| trust::add(client, &cas, link.as_ref()).await)
        }
        Command::Status { status, ignore: IgnoreArgs { ignore }, probe } => {
            let probe = probe.map(|file| read_pem(&file, CertifiedKey::from_pem)).transpose()?;
            let options = CheckOptions { ignore, probe };
            let report = status.get(&cluster, async |client| trust::status(client, &options).await)?;
            report.warnings.iter().for_each(|warning| log::warn!("{warning}"));
            let silent =
                report.silent_boxes.iter().map(|it| vec![it.name.clone(), it.reason.to_owned()]).collect();
            status.print(
                &report,
                &(ca_table(&report.cas) + &section(&["SILENT BOX", "IF IT STAYS OFF"], silent)),
            )
        }
        Command::Remove { pin, ignore: IgnoreArgs { ignore } } => {
            let options = CheckOptions { ignore, probe: None };
            cluster.run(async |client| trust::remove(client, &pin, &options).await)
        }
    }
}

fn key_with_certificates(pem: &[u8]) -> Result<LinkSource, PkiError> {
    let key = Some(PrivateKey::from_pem(pem)?);
    Ok(LinkSource { key, certificates: Certificate::chain_from_pem(pem).unwrap_or_default() })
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
