//! `keylet fleet`

use std::time::Duration;

use super::admin::{self, AdminArgs, Format, OutputArgs};
use super::{print, print_line};
use crate::calendar::{parse_duration, span, timestamp};
use crate::cluster::fleet::{self, Member};
use crate::config::NodeName;
use crate::document::Node;
use crate::problem::Problem;
use crate::transport::Dialer;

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
        #[arg(value_name = "NAME", required_unless_present = "all")]
        names: Vec<NodeName>,
        /// Every box
        #[arg(long, conflicts_with = "names")]
        all: bool,
        /// Each box waits for a part of this [default: half a second for each box]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        spread: Option<Duration>,
    },
}

pub fn run(args: Args) -> Result<(), Problem> {
    let source = args.admin.source();
    let dialer = Dialer::default();
    smol::block_on(Box::pin(async {
        let mut client = crate::cluster::connect(&source, &dialer).await?;
        match args.command {
            Command::List(OutputArgs { output }) => {
                let members = fleet::list(&mut client, &dialer.clock).await?;
                match output {
                    Format::Json => print(
                        &Node::map([("items", members.iter().map(Member::to_node).collect())]).to_indented(),
                    ),
                    Format::Text if members.is_empty() => print_line("no box has checked in"),
                    Format::Text => print(&table(&members, dialer.clock.now().cluster.seconds())),
                }
            }
            Command::Rotate { names, spread, .. } => {
                let mut asked = |name: &NodeName| print_line(&format!("{name} renews at its next contact"));
                fleet::rotate(&mut client, &dialer.clock, &names, spread, &mut asked).await
            }
        }
    }))
}

fn table(members: &[Member], now: i64) -> String {
    let row = |member: &Member| {
        let asked = if member.is_asked_to_rotate { "(asked to renew)" } else { "" };
        vec![
            member.name.clone(),
            timestamp(member.check_in.not_after),
            format!("{} ago", span((now - member.last_contact).max(0).unsigned_abs())),
            if member.check_in.way_back { "token" } else { "none" }.to_owned(),
            member.check_in.version.chars().take(20).collect(),
            member
                .problem
                .as_ref()
                .map_or(asked.to_owned(), |(reason, message)| format!("{reason}: {message}")),
        ]
    };
    let header = ["NAME", "EXPIRES", "LAST CONTACT", "WAY BACK", "VERSION", "PROBLEM"];
    admin::table(&header, members.iter().map(row).collect())
}
