//! The flags and the output that `keylet trust`, `signing-key` and `endpoint` share.

use std::process::ExitCode;

use keylet_cluster::rollout::command::Target;
use keylet_cluster::rollout::readiness::Blocker;
use keylet_cluster::rollout::verdict::Verdict;
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::identity::NodeName;
use keylet_kube::json;
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use serde::Serialize;

use super::{AdminArgs, Format, OutputArgs};
use crate::cli::{print, print_line};

// The flags that name the cluster and its API servers.
#[derive(clap::Args)]
pub struct ClusterArgs {
    #[command(flatten)]
    admin: AdminArgs,
    /// One API server's own address; repeat it for each. Replaces the stored roster
    #[arg(long, global = true, value_name = "URL")]
    pub api_server: Vec<ServerUrl>,
}

// The flags of every `status` command.
#[derive(clap::Args)]
pub struct StatusArgs {
    /// Wait until it is safe to go on
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    output: OutputArgs,
}

// The flag that leaves boxes out of a rollout.
#[derive(clap::Args)]
pub struct IgnoreArgs {
    /// Do not wait for this box, which may be stranded
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub ignore: Vec<NodeName>,
}

impl From<AdminArgs> for ClusterArgs {
    fn from(admin: AdminArgs) -> Self {
        Self { admin, api_server: Vec::new() }
    }
}

impl ClusterArgs {
    /// Runs a command, and prints the message that it returns.
    pub fn run<T: AsRef<str>>(
        &self,
        command: impl AsyncFn(&mut AdminClient) -> Result<T, AdminError>,
    ) -> Result<ExitCode, Problem> {
        print_lines(self.target().run(command)?.as_ref()).map(|()| ExitCode::SUCCESS)
    }

    fn target(&self) -> Target<'_> {
        Target { kubeconfig: self.admin.source(), new_roster: &self.api_server }
    }
}

impl StatusArgs {
    /// Gets a status report: at once, or with `--wait` when its verdict is safe.
    pub fn get<T: AsRef<Verdict>>(
        &self,
        cluster: &ClusterArgs,
        status: impl AsyncFn(&mut AdminClient) -> Result<T, AdminError>,
    ) -> Result<T, Problem> {
        if self.wait { cluster.target().wait_until_safe(status) } else { cluster.target().run(status) }
    }

    /// Prints `report` as JSON, or as `tables` and its verdict. The exit code is 1 unless the verdict is safe.
    pub fn print(
        &self,
        report: &(impl Serialize + AsRef<Verdict>),
        tables: &str,
    ) -> Result<ExitCode, Problem> {
        let Verdict { step, safe, advice, waiting_for } = report.as_ref();
        if self.output.output == Format::Json {
            print(&json::to_pretty(report))?;
        } else {
            let row = |Blocker { kind, name, reason }: &Blocker| {
                vec![kind.to_string(), name.clone(), reason.clone()]
            };
            print(tables)?;
            print(&section(&["WAITING FOR", "NAME", "REASON"], waiting_for.iter().map(row).collect()))?;
            print_line(&format!(
                "{} ({}): {advice}",
                if *safe { "safe" } else { "not yet safe" },
                step.name()
            ))?;
        }
        Ok(ExitCode::from(u8::from(!safe)))
    }
}

/// A table and a blank line, or nothing if there are no rows.
pub fn section(header: &[&str], rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() { String::new() } else { super::table(header, rows) + "\n" }
}

/// Prints each line of `text`, escaped for a terminal.
pub fn print_lines(text: &str) -> Result<(), Problem> {
    text.lines().try_for_each(print_line)
}
