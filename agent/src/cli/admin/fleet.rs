//! `keylet fleet`: its arguments and its output.

use std::time::Duration;

use keylet_cluster::fleet::{
    self, BoxStatus, Enforcement, ForgottenBox, NameUsage, ReenrolmentMethod, RetiredBox,
};
use keylet_cluster::rollout::readiness::abbreviate;
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::calendar::{parse_duration, span, timestamp};
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::json;
use keylet_kube::problem::Problem;
use keylet_kube::text::Printable;

use super::{AdminArgs, Format, OutputArgs};
use crate::cli::{print, print_line};

// The arguments of `keylet fleet`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show every box that has checked in, the most urgent first
    List(OutputArgs),
    /// Have boxes renew at their next contact
    Rotate {
        /// The boxes
        #[arg(value_name = "NAME", required_unless_present = "all")]
        names: Vec<NodeName>,
        /// Every box
        #[arg(long, conflicts_with = "names")]
        all: bool,
        /// Each box waits for a part of this [default: half a second for each box]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        spread: Option<Duration>,
    },
    /// End a box's renewal, recovery and writes
    Retire {
        /// The box
        name: NodeName,
        /// Even if the cluster has never heard of it, or it is a kubelet's Node
        #[arg(long)]
        force: bool,
    },
    /// Free a name, so that it can be enrolled again
    Forget {
        /// The box
        name: NodeName,
    },
}

pub fn run(Args { admin, command }: Args) -> Result<(), Problem> {
    AdminClient::run(&admin.source(), async |client| perform(client, command).await)
}

async fn perform(client: &mut AdminClient, command: Command) -> Result<(), AdminError> {
    let text = match command {
        Command::List(OutputArgs { output }) => {
            let boxes = fleet::list(client).await?;
            if !boxes.without_check_in.is_empty() {
                log::warn!("enrolled, but with no check-in: {}", abbreviate(&boxes.without_check_in));
            }
            match output {
                Format::Json => json::to_pretty(&boxes),
                Format::Text if boxes.items.is_empty() => "no box has checked in\n".to_owned(),
                Format::Text => table(&boxes.items, client.clock().now().cluster.seconds()),
            }
        }
        Command::Rotate { names, spread, .. } => {
            let mut on_asked = |name: &NodeName| print_line(&format!("{name} renews at its next contact"));
            return Ok(fleet::rotate(client, &names, spread, &mut on_asked).await?);
        }
        Command::Retire { name, force } => {
            retired_message(&name, &fleet::retire(client, &name, force).await?)
        }
        Command::Forget { name } => forgotten_message(&name, &fleet::forget(client, &name).await?),
    };
    Ok(print(&text)?)
}

fn retired_message(name: &NodeName, RetiredBox { kind, usage, enforcement }: &RetiredBox) -> String {
    let (ended, remains) = match (enforcement, kind) {
        (Enforcement::Enforced, _) => ("renew, recover or write", "read"),
        (Enforcement::Unsupported, IdentityKind::Node) => ("recover", "read and write"),
        (Enforcement::Unsupported, _) => ("renew, recover or check in", "read and write"),
        (_, IdentityKind::Node) => ("recover", "read"),
        _ => ("renew, recover or check in", "read"),
    };
    let mut text = format!(
        "{name} is retired: it can no longer {ended}.\nKubernetes cannot revoke a certificate. Until they expire \
         ({}), this box and its apps can still {remains} what RBAC allows them, and be accepted outside the API \
         server.\n",
        last_reported(usage)
    );
    match enforcement {
        Enforcement::Unsupported => {
            text +=
                "This cluster is older than Kubernetes 1.30, and has no admission policy to stop writes.\n";
            if *kind == IdentityKind::Node {
                text += "A node can therefore STILL RENEW, for as long as the cluster approves nodes' renewals by itself.\n";
            }
        }
        Enforcement::Unknown(cause) => {
            text += &format!(
                "It is in the admission policy that stops its writes and renewals, but that is NOT CONFIRMED. The \
                 dry run as this box failed: {}\nRun this again with a credential that may impersonate.\n",
                Printable(cause)
            );
        }
        Enforcement::Enforced => {}
    }
    if usage.is_kubelet {
        text += "Its Node claims to be a real kubelet's. If that is so, the kubelet is retired too, and loses its pods.\n";
    }
    text
}

fn forgotten_message(
    name: &NodeName,
    ForgottenBox { kind, usage, is_still_in_use }: &ForgottenBox,
) -> String {
    let state = match (usage.is_kubelet, is_still_in_use) {
        (true, _) => "but its kubelet's Node and Lease stay",
        (false, true) => {
            "but it is still running and has written its Node or Lease again, so the name is in use"
        }
        (false, false) => "and can be enrolled again",
    };
    let renewal = match kind {
        IdentityKind::Node => "can renew itself",
        _ => {
            "can renew once the name is enrolled again. A box that is still in service needs `keylet reset`, and must join again"
        }
    };
    format!(
        "{name} is forgotten, {state}.\nThis undoes any retirement: until it expires ({}), the old certificate can \
         write, and {renewal}.\nIf the box may be in other hands, retire it and give the new one another name.\n",
        last_reported(usage)
    )
}

fn last_reported(usage: &NameUsage) -> String {
    usage
        .not_after
        .map_or("it has reported no date".to_owned(), |end| format!("it last reported {}", timestamp(end)))
}

fn table(boxes: &[BoxStatus], now: i64) -> String {
    let row = |status: &BoxStatus| {
        let asked = if status.is_asked_to_rotate { "(asked to renew)" } else { "" };
        let way_back = match status.way_back() {
            Some(ReenrolmentMethod::Recovery) => "recovery",
            Some(ReenrolmentMethod::Token) => "token",
            None => "none",
        };
        let if_readable = |text| if status.check_in.is_unreadable() { "unknown".to_owned() } else { text };
        vec![
            status.name.clone(),
            status.identity().unwrap_or("unknown".to_owned()),
            if_readable(timestamp(status.check_in.not_after)),
            if_readable(format!("{} ago", span((now - status.last_contact).max(0).unsigned_abs()))),
            way_back.to_owned(),
            status.check_in.version.chars().take(20).collect(),
            status
                .problem
                .as_ref()
                .map_or(asked.to_owned(), |problem| format!("{}: {}", problem.reason, problem.message)),
        ]
    };
    let header = ["NAME", "IDENTITY", "EXPIRES", "LAST CONTACT", "WAY BACK", "VERSION", "PROBLEM"];
    super::table(&header, boxes.iter().map(row).collect())
}
