//! The command line of `keylet cluster`, and the output of its `init`.

use std::process::ExitCode;

use keylet_cluster::api::manifest::{Applied, Manifest};
use keylet_cluster::tokens::{recovery, safety};
use keylet_cluster::{AdminClient, AdminError, init};
use keylet_kube::json;
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use serde::Serialize;

use super::{AdminArgs, OutputArgs, check};
use crate::cli::{print, print_line};

// The arguments of `keylet cluster`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Apply the RBAC and the cluster-info that joining needs
    Init(Init),
    /// Test which of keylet's guarantees hold on this cluster. It changes nothing
    Check(OutputArgs),
}

#[derive(clap::Args)]
struct Init {
    /// Let boxes come back by themselves after their certificates have ended
    #[arg(long)]
    recovery: bool,
    /// Whether a token without --for may enrol a node of any name [default: as it is; true in a bare cluster]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    open_joins: Option<bool>,
    /// Print the manifests, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The address for a new cluster-info [default: the kubeconfig's]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<ServerUrl>,
}

/// The output of `--dry-run`, which `kubectl apply` takes.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    api_version: &'a str,
    kind: &'a str,
    items: &'a [Manifest],
}

/// Runs `keylet cluster`.
pub fn run(Args { admin, command }: Args) -> Result<ExitCode, Problem> {
    AdminClient::run(&admin.source(), async |client| match command {
        Command::Init(init) => initialize(client, init).await.map(|()| ExitCode::SUCCESS),
        Command::Check(OutputArgs { output }) => check::run(client, output).await,
    })
}

async fn initialize(client: &mut AdminClient, args: Init) -> Result<(), AdminError> {
    let options =
        init::Options { server: args.server, with_recovery: args.recovery, open_joins: args.open_joins };
    init::ensure_safe(client, &options).await?;
    let manifests = init::manifests(client, &options).await?;
    if args.dry_run {
        if args.recovery {
            log::info!(
                "these hold no secret: once they are applied, `keylet token rotate` makes the recovery token"
            );
        }
        return Ok(print(&json::to_pretty(&List { api_version: "v1", kind: "List", items: &manifests }))?);
    }
    for manifest in &manifests {
        print_line(&describe(manifest, manifest.apply(client).await?))?;
    }
    if args.recovery
        && let Some(id) = recovery::ensure_published(client).await?
    {
        print_line(&format!("recovery token {id} created"))?;
    }
    safety::warn_of_unsafe(client).await;
    init::report_left_off(client, &manifests).await?;
    match args.open_joins {
        None => init::report_widened(client).await?,
        Some(false) => init::ensure_joins_closed(client).await?,
        Some(true) => {}
    }
    Ok(())
}

/// One line of the output, in kubectl's words.
fn describe(manifest: &Manifest, applied: Applied) -> String {
    let outcome = match applied {
        Applied::Created => "created",
        Applied::Configured => "configured",
        Applied::Unchanged => "unchanged",
        Applied::NotManaged => "left alone: keylet did not make it",
    };
    format!("{manifest} {outcome}")
}
