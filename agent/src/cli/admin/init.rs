//! `keylet cluster`

use std::process::ExitCode;

use keylet_cluster::tokens::{self, recovery};
use keylet_cluster::{AdminError, init};
use keylet_kube::api::bootstrap_token::RECOVERY_GROUP;
use keylet_kube::api::{Client, object};
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::Value;

use super::AdminArgs;
use crate::cli::{print, print_line};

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
}

#[derive(clap::Args)]
struct Init {
    /// Let boxes come back by themselves after their certificates have ended
    #[arg(long)]
    recovery: bool,
    /// Print the manifests, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The address for a new cluster-info [default: the kubeconfig's]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<ServerUrl>,
}

pub fn run(args: Args) -> Result<ExitCode, Problem> {
    let Command::Init(init) = args.command;
    keylet_cluster::AdminClient::run(&args.admin.source(), async |client| prepare(client, init).await)?;
    Ok(ExitCode::SUCCESS)
}

async fn prepare(client: &mut Client, args: Init) -> Result<(), AdminError> {
    if args.recovery {
        tokens::ensure_confined(client, tokens::generate()?.id(), RECOVERY_GROUP).await?;
    }
    let manifests = init::manifests(client, args.server.as_ref(), args.recovery).await?;
    if args.dry_run {
        if args.recovery {
            log::info!(
                "these hold no secret: once they are applied, `keylet token rotate` makes the recovery token"
            );
        }
        let items = manifests.into_iter().map(|manifest| manifest.body).collect();
        let list = Value::map([("apiVersion", "v1".into()), ("kind", "List".into()), ("items", items)]);
        return Ok(print(&list.to_indented())?);
    }
    for manifest in &manifests {
        let (outcome, body) = (init::apply(client, manifest).await?, &manifest.body);
        let name = [object::metadata(body, "namespace"), object::metadata(body, "name")].join("/");
        let kind = body.text_at("kind").unwrap_or_default();
        print_line(&format!("{kind} {} {outcome}", name.trim_start_matches('/')))?;
    }
    if args.recovery && !recovery::is_in_force(client).await? {
        print_line(&format!("recovery token {} created", recovery::rotate(client).await?))?;
    }
    Ok(())
}
