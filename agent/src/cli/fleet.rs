//! `keylet fleet`

use std::path::PathBuf;
use std::time::Duration;

use super::{print, print_line};
use crate::calendar::{parse_duration, span, timestamp};
use crate::cluster::fleet::{self, Member};
use crate::config::NodeName;
use crate::config::kubeconfig::Source;
use crate::document::Node;
use crate::problem::Problem;
use crate::text::Printable;
use crate::transport::Dialer;

#[derive(clap::Args)]
pub struct Args {
    /// An administrator's kubeconfig [default: $KUBECONFIG, else ~/.kube/config, else a pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context instead of the current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show every box that has checked in, the most urgent first
    List {
        /// The form of the output
        #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
        output: Format,
    },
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

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

pub fn run(args: Args) -> Result<(), Problem> {
    let mut source = args.kubeconfig.as_deref().map_or_else(Source::from_environment, Source::list);
    source.context = args.context;
    let dialer = Dialer::default();
    smol::block_on(Box::pin(async {
        let mut client = crate::cluster::connect(&source, &dialer).await?;
        match args.command {
            Command::List { output } => {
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
        [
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
        .map(|cell| Printable(&cell).to_string())
    };
    let header = ["NAME", "EXPIRES", "LAST CONTACT", "WAY BACK", "VERSION", "PROBLEM"].map(str::to_owned);
    let rows: Vec<_> = [header].into_iter().chain(members.iter().map(row)).collect();
    let widths: [usize; 6] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; 6]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
