//! `keylet fleet`

use std::time::Duration;

use keylet_cluster::AdminError;
use keylet_cluster::fleet::{self, Member, NameUsage, Outcome};
use keylet_kube::api::Client;
use keylet_kube::calendar::{parse_duration, span, timestamp};
use keylet_kube::clock::Clock;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::Problem;
use keylet_kube::yaml::Value;

use super::{AdminArgs, Format, OutputArgs};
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

pub fn run(args: Args) -> Result<(), Problem> {
    let source = args.admin.source();
    keylet_cluster::AdminClient::run(&source, async |client| {
        let clock = client.clock().clone();
        perform(client, &clock, args.command).await
    })
}

async fn perform(client: &mut Client, clock: &Clock, command: Command) -> Result<(), AdminError> {
    let text = match command {
        Command::List(OutputArgs { output }) => {
            let members = fleet::list(client, clock).await?;
            match output {
                Format::Json => {
                    Value::map([("items", members.iter().map(Member::to_node).collect())]).to_indented()
                }
                Format::Text if members.is_empty() => "no box has checked in\n".to_owned(),
                Format::Text => table(&members, clock.now().cluster.seconds()),
            }
        }
        Command::Rotate { names, spread, .. } => {
            let mut asked = |name: &NodeName| print_line(&format!("{name} renews at its next contact"));
            return Ok(fleet::rotate(client, clock, &names, spread, &mut asked).await?);
        }
        Command::Retire { name, force } => retired(&name, &fleet::retire(client, &name, force, clock).await?),
        Command::Forget { name } => forgotten(&name, &fleet::forget(client, &name).await?),
    };
    Ok(print(&text)?)
}

fn retired(name: &NodeName, outcome: &Outcome) -> String {
    let (ended, remains) = match (outcome.is_enforced, &outcome.kind) {
        (true, _) => ("renew, recover or write", "read"),
        (false, IdentityKind::Node) => ("recover", "read and write"),
        (false, _) => ("renew, recover or check in", "read and write"),
    };
    let mut text = format!(
        "{name} is retired: it can no longer {ended}.\nKubernetes cannot revoke a certificate. Until they expire \
         ({}), this box and its apps can still {remains} what RBAC allows them, and be accepted outside the API \
         server.\n",
        last_reported(&outcome.usage)
    );
    if !outcome.is_enforced {
        text += "This cluster is older than Kubernetes 1.30, and has no admission policy to stop writes.\n";
        if outcome.kind == IdentityKind::Node {
            text += "A node can therefore STILL RENEW, for as long as the cluster approves nodes' renewals by itself.\n";
        }
    }
    text
}

fn forgotten(name: &NodeName, Outcome { kind, usage, .. }: &Outcome) -> String {
    let state =
        if usage.is_kubelet { "but its kubelet's Node and Lease stay" } else { "and can be enrolled again" };
    let renewal = match kind {
        IdentityKind::Node => "can renew itself",
        _ => "can renew once the name is enrolled again. A box that is still in service must join again",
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

fn table(members: &[Member], now: i64) -> String {
    let row = |member: &Member| {
        let asked = if member.is_asked_to_rotate { "(asked to renew)" } else { "" };
        vec![
            member.name.clone(),
            member.identity().unwrap_or("unknown".to_owned()),
            timestamp(member.check_in.not_after),
            format!("{} ago", span((now - member.last_contact).max(0).unsigned_abs())),
            member.way_back().unwrap_or("none").to_owned(),
            member.check_in.version.chars().take(20).collect(),
            member
                .problem
                .as_ref()
                .map_or(asked.to_owned(), |(reason, message)| format!("{reason}: {message}")),
        ]
    };
    let header = ["NAME", "IDENTITY", "EXPIRES", "LAST CONTACT", "WAY BACK", "VERSION", "PROBLEM"];
    super::table(&header, members.iter().map(row).collect())
}
