//! The command line of `keylet cluster`, and the output of its `init`.

use std::path::PathBuf;
use std::process::ExitCode;

use keylet_cluster::api::manifest::{Applied, Manifest};
use keylet_cluster::api::max_lifetime;
use keylet_cluster::controller::ControllerFlags;
use keylet_cluster::init::deployment::{self, Image};
use keylet_cluster::tokens::{recovery, safety};
use keylet_cluster::{AdminClient, AdminError, init};
use keylet_core::limits::LIFETIME_MIN_SECONDS;
use keylet_kube::calendar::{parse_duration, span};
use keylet_kube::pki::CaBundle;
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::{json, yaml};
use serde::Serialize;

use super::{AdminArgs, OutputArgs, check, read_pem};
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
    Init(Box<Init>),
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
    /// The longest certificate that a box may get; 0 lifts the limit [default: as it is]
    #[arg(long, value_name = "DURATION", value_parser = parse_max_lifetime)]
    max_lifetime: Option<u32>,
    /// Print the manifests, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The form in which --dry-run prints them
    #[arg(
        long,
        short,
        value_enum,
        default_value_t,
        ignore_case = true,
        value_name = "FORMAT",
        requires = "dry_run"
    )]
    output: Format,
    /// The address for a new cluster-info [default: the kubeconfig's]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<ServerUrl>,
    /// The cluster's CA. With it, --dry-run needs no cluster
    #[arg(long, value_name = "FILE", requires_all = ["dry_run", "server"])]
    ca_file: Option<PathBuf>,
    /// Add a Deployment that runs `keylet controller` from this image, with the flags below
    #[arg(long, value_name = "IMAGE")]
    controller_image: Option<Image>,
    #[command(flatten)]
    controller: ControllerFlags,
}

/// The form in which `--dry-run` prints the manifests.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Json,
    Yaml,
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
    let args = match command {
        Command::Init(args) => args,
        Command::Check(OutputArgs { output }) => {
            return AdminClient::run(&admin.source(), async |client| check::run(client, output).await);
        }
    };
    let options = args.options()?;
    if let (Some(server), Some(ca_file)) = (&args.server, &args.ca_file) {
        let ca = read_pem(ca_file, CaBundle::from_pem)?;
        args.print(init::offline_manifests(server, &ca, &options)?)?;
        log::info!("no cluster was asked, so once these are applied, run `keylet cluster check`");
    } else {
        AdminClient::run(&admin.source(), async |client| initialize(client, &args, &options).await)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Init {
    fn options(&self) -> Result<init::Options, Problem> {
        let image = self.controller_image.as_ref();
        if image.is_none() && (self.controller.listen.is_some() || !self.controller.to_args().is_empty()) {
            log::warn!(
                "without --controller-image, give the controller's flags to `keylet controller` yourself"
            );
        }
        Ok(init::Options {
            server: self.server.clone(),
            with_recovery: self.recovery,
            open_joins: self.open_joins,
            max_lifetime: self.max_lifetime,
            grants: self.controller.grants.clone(),
            deployment: image.map(|image| deployment::manifest(image, &self.controller)).transpose()?,
        })
    }

    fn print(&self, mut manifests: Vec<Manifest>) -> Result<(), Problem> {
        if self.recovery {
            log::info!(
                "these hold no secret: once they are applied, `keylet token rotate` makes the recovery token"
            );
        }
        if let Some(seconds) = self.max_lifetime {
            init::add_max_lifetime(&mut manifests, seconds);
        }
        let json = json::to_pretty(&List { api_version: "v1", kind: "List", items: &manifests });
        match self.output {
            Format::Json => print(&json),
            Format::Yaml => match yaml::parse(json.as_bytes()) {
                Ok(list) => print(&list.to_document()),
                Err(error) => Err(crate::cli::usage(error, "use -o json")),
            },
        }
    }
}

async fn initialize(
    client: &mut AdminClient,
    args: &Init,
    options: &init::Options,
) -> Result<(), AdminError> {
    init::ensure_safe(client, options).await?;
    let manifests = init::manifests(client, options).await?;
    if args.dry_run {
        return Ok(args.print(manifests)?);
    }
    for manifest in &manifests {
        print_line(&describe(manifest, manifest.apply(client).await?))?;
    }
    if args.recovery
        && let Some(id) = recovery::ensure_published(client).await?
    {
        print_line(&format!("recovery token {id} created"))?;
    }
    // Only now, so that no certificate is short before recovery works.
    if let Some(seconds) = args.max_lifetime {
        max_lifetime::set(client, seconds).await?;
        if seconds == 0 {
            print_line("boxes' certificates have no limit on their lifetime")?;
        } else {
            print_line(&format!("boxes' new certificates last at most {}", span(seconds.into())))?;
            log::info!(
                "certificates issued earlier stay valid, and a stolen node can renew for longer until retired"
            );
            init::warn_if_unenforced(client).await?;
        }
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

fn parse_max_lifetime(text: &str) -> Result<u32, String> {
    match i32::try_from(parse_duration(text).map_err(|error| error.to_string())?.as_secs())
        .map(i32::cast_unsigned)
    {
        Ok(seconds @ (0 | LIFETIME_MIN_SECONDS..)) => Ok(seconds),
        _ => Err("Kubernetes issues certificates of 10m to 68 years; 0 lifts the limit".to_owned()),
    }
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
