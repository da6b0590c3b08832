//! `keylet trust`, and the way of running and reporting that `keylet signing-key` shares with it.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::process::ExitCode;

use keylet_cluster::AdminError;
use keylet_cluster::rollout::readiness;
use keylet_cluster::rollout::roster::Roster;
use keylet_cluster::rollout::stored::to_problem;
use keylet_cluster::trust::{self, Given};
use keylet_core::limits;
use keylet_core::limits::rollout::{BUNDLE_BYTES, CONFLICT_ATTEMPTS, LOOK_FIRST, LOOK_MAX};
use keylet_kube::api::Client;
use keylet_kube::identity::NodeName;
use keylet_kube::pki::{Certificate, CertifiedKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::Value;
use keylet_platform::disk::{Disk, RealDisk};
use zeroize::Zeroizing;

use super::{AdminArgs, Format, OutputArgs};
use crate::cli::{print, print_line};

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

#[derive(clap::Args)]
pub struct ClusterArgs {
    #[command(flatten)]
    admin: AdminArgs,
    /// One API server's own address; repeat it for each. Replaces the stored roster
    #[arg(long, global = true, value_name = "URL")]
    pub api_server: Vec<ServerUrl>,
}

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Wait until it is safe to go on
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    output: OutputArgs,
}

pub type Work<'a> = Pin<Box<dyn Future<Output = Result<Value, AdminError>> + 'a>>;

pub trait Action {
    /// Gives a report, or text to print. It starts over if somebody else changes an object under it.
    fn attempt<'a>(&'a self, client: &'a mut Client, dialer: &'a Dialer) -> Work<'a>;
}

/// The member of a report that has the rows, the header, and the member of a row for each column.
pub type Table = (&'static str, &'static [&'static str], &'static [&'static str]);

enum Task {
    Add(Vec<Certificate>),
    Status(Given),
    Remove(String, Given),
}

pub fn run(Args { cluster, command }: Args) -> Result<ExitCode, Problem> {
    const CAS: Table = (
        "cas",
        &["PIN", "ROLE", "SUBJECT", "EXPIRES", "TRUSTED BY", "ISSUER OF", "SERVERS"],
        &["shortPin", "role", "subject", "notAfter", "trustedBy", "issuerOf", "servers"],
    );
    match command {
        Command::Add { file } => {
            let cas = Certificate::chain_from_pem(&read(&file)?).map_err(|error| unusable(&file, &error))?;
            cluster.perform(&Task::Add(cas))
        }
        Command::Status { status, ignore: IgnoreArgs { ignore }, probe } => {
            let pair = |file: PathBuf| {
                CertifiedKey::from_pem(&read(&file)?).map_err(|error| unusable(&file, &error))
            };
            cluster.report(
                &Task::Status(Given { ignore, probe: probe.map(pair).transpose()? }),
                &status,
                &[CAS],
            )
        }
        Command::Remove { pin, ignore: IgnoreArgs { ignore } } => {
            cluster.perform(&Task::Remove(pin, Given { ignore, probe: None }))
        }
    }
}

impl Action for Task {
    fn attempt<'a>(&'a self, client: &'a mut Client, dialer: &'a Dialer) -> Work<'a> {
        Box::pin(async move {
            match self {
                Self::Add(cas) => trust::add(client, dialer, cas).await.map(Value::from),
                Self::Status(given) => trust::status(client, dialer, given).await,
                Self::Remove(pin, given) => trust::remove(client, dialer, pin, given).await.map(Value::from),
            }
        })
    }
}

impl ClusterArgs {
    pub fn perform(&self, action: &dyn Action) -> Result<ExitCode, Problem> {
        let said = self.attempt(action, &self.api_server)?;
        print_lines(said.text().unwrap_or_default()).map(|()| ExitCode::SUCCESS)
    }

    pub fn report(
        &self,
        action: &dyn Action,
        args: &StatusArgs,
        tables: &[Table],
    ) -> Result<ExitCode, Problem> {
        let (mut roster, mut pause, mut said) = (&self.api_server[..], LOOK_FIRST, String::new());
        let is_safe = |report: &Value| report.get("safe").boolean() == Some(true);
        let report = loop {
            let news = match self.attempt(action, roster) {
                Ok(report) if is_safe(&report) || !args.wait => break report,
                Ok(report) => {
                    roster = &[];
                    format!("waiting for {}", readiness::summary(report.get("waitingFor").items()))
                }
                Err(problem) if args.wait && problem.reason.may_pass() => problem.message,
                Err(problem) => return Err(problem),
            };
            if news != said {
                log::info!("{news}");
            }
            said = news;
            std::thread::sleep(pause);
            pause = LOOK_MAX.min(pause + pause / 8);
        };
        report
            .get("warnings")
            .items()
            .iter()
            .flat_map(Value::text)
            .for_each(|warning| log::warn!("{warning}"));
        if args.output.output == Format::Json {
            print(&report.to_indented())?;
        } else {
            const WAITING: Table =
                ("waitingFor", &["WAITING FOR", "NAME", "REASON"], &["kind", "name", "reason"]);
            tables.iter().chain([&WAITING]).try_for_each(|table| print(&tabulate(&report, table)))?;
            let verdict = if is_safe(&report) { "safe" } else { "not yet safe" };
            let text = |key| report.text_at(key).unwrap_or_default();
            print_line(&format!("{verdict} ({}): {}", text("step"), text("advice")))?;
        }
        Ok(ExitCode::from(u8::from(!is_safe(&report))))
    }

    /// Reads the kubeconfig each time, since its CAs and credential change in the course of a rollout.
    fn attempt(&self, action: &dyn Action, roster: &[ServerUrl]) -> Result<Value, Problem> {
        let dialer = Dialer::default();
        smol::block_on(Box::pin(async {
            let mut client = keylet_cluster::AdminClient::connect(&self.admin.source(), &dialer).await?;
            if !roster.is_empty() {
                Roster::store(&mut client, roster).await.map_err(|fault| to_problem(fault, &client))?;
            }
            let mut attempts = 1;
            loop {
                match action.attempt(&mut client, &dialer).await {
                    Err(AdminError::Api(error)) if error.is_status(409) && attempts < CONFLICT_ATTEMPTS => {
                        attempts += 1
                    }
                    result => return result.map_err(|fault| to_problem(fault, &client)),
                }
                smol::Timer::after(limits::RETRY_GAP).await;
            }
        }))
    }
}

pub fn print_lines(text: &str) -> Result<(), Problem> {
    text.lines().try_for_each(print_line)
}

/// Empty where there are no rows.
fn tabulate(report: &Value, (rows, header, members): &Table) -> String {
    let cell = |node: &Value| match node.items() {
        [] => node.text().unwrap_or("?").to_owned(),
        items => items.iter().flat_map(Value::text).collect::<Vec<_>>().join(","),
    };
    let row = |row: &Value| members.iter().map(|member| cell(row.get(member))).collect();
    match report.get(rows).items() {
        [] => String::new(),
        rows => super::table(header, rows.iter().map(row).collect()) + "\n",
    }
}

fn read(file: &Path) -> Result<Zeroizing<Vec<u8>>, Problem> {
    RealDisk.read(file, BUNDLE_BYTES).map(Zeroizing::new).map_err(|error| unusable(file, &error))
}

fn unusable(file: &Path, cause: &dyn std::fmt::Display) -> Problem {
    Problem::new(
        Reason::BadCredentialFile,
        format_args!("{}: {cause}", file.display()),
        "name a readable PEM file",
    )
}

fn pin_digits(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("sha256:").unwrap_or(&text);
    let is_pin = (12..=64).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_pin.then(|| digits.to_owned()).ok_or("a pin is 12 to 64 hex digits, with or without `sha256:`")
}
