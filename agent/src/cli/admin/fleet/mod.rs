//! The command line of `keylet fleet`.

mod add;
mod list;
mod retire;

use std::time::Duration;

use keylet_cluster::api::record::LabelChanges;
use keylet_cluster::fleet::{self, BoxLabel, LabelArgument, Selection, Selector};
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::api::lease::RotationTarget;
use keylet_kube::calendar::parse_duration;
use keylet_kube::identity::{AppName, NodeName};
use keylet_kube::problem::Problem;

use super::{AdminArgs, OutputArgs};
use crate::cli::{print_line, usage};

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
    /// Put names on the inventory, before or after they ask to enrol
    Add(add::Args),
    /// Show every box, the most urgent first
    List {
        /// The form of the output
        #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
        output: list::Format,
        #[command(flatten)]
        selector: SelectorArgs,
    },
    /// Show all that the cluster knows of one box
    Show {
        /// The box
        name: NodeName,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Set or remove labels of boxes
    Label {
        /// The boxes, and then KEY=VALUE to set a label or KEY- to remove one
        #[arg(value_name = "NAME|LABEL", required = true)]
        arguments: Vec<LabelArgument>,
        #[command(flatten)]
        selector: SelectorArgs,
        /// Replace a value that a box already has
        #[arg(long)]
        overwrite: bool,
    },
    /// Have boxes renew at their next contact
    Rotate {
        /// The boxes
        #[arg(value_name = "NAME", required_unless_present_any = ["all", "selector"], conflicts_with = "selector")]
        names: Vec<NodeName>,
        /// Every box
        #[arg(long, conflicts_with_all = ["names", "selector"])]
        all: bool,
        #[command(flatten)]
        selector: SelectorArgs,
        /// Only this app's certificate, instead of each box's own
        #[arg(long, value_name = "APP")]
        app: Option<AppName>,
        /// Every further certificate too
        #[arg(long, conflicts_with = "app")]
        all_certificates: bool,
        /// Each box waits for a part of this [default: half a second for each box]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        spread: Option<Duration>,
    },
    /// End a box's renewal, recovery and writes
    Retire(retire::Args),
    /// Free a name, so that it can be enrolled again
    Forget {
        /// The box
        name: NodeName,
    },
}

// The `--selector` flag.
#[derive(clap::Args)]
struct SelectorArgs {
    /// The boxes whose labels match, such as site=oslo,ring!=canary
    #[arg(long, short = 'l')]
    selector: Option<Selector>,
}

impl SelectorArgs {
    /// The boxes that match, or without the flag those in `names`.
    fn or_named(self, names: Vec<NodeName>) -> Selection {
        self.selector.map_or(Selection::Named(names), Selection::Matching)
    }
}

pub fn run(Args { admin, command }: Args) -> Result<(), Problem> {
    AdminClient::run(&admin.source(), async |client| perform(client, command).await)
}

async fn perform(client: &mut AdminClient, command: Command) -> Result<(), AdminError> {
    match command {
        Command::Add(args) => add::run(client, args).await,
        Command::List { output, selector } => list::list(client, selector.selector.as_ref(), output).await,
        Command::Show { name, output } => list::show(client, &name, output.output).await,
        Command::Label { arguments, selector, overwrite } => {
            label(client, arguments, selector, overwrite).await
        }
        Command::Rotate { names, all, selector, app, all_certificates, spread } => {
            let own = if all_certificates { RotationTarget::All } else { RotationTarget::Own };
            let target = app.map_or(own, RotationTarget::App);
            let selection = if all { Selection::All } else { selector.or_named(names) };
            let mut on_asked = |name: &NodeName| print_line(&format!("{name} renews at its next contact"));
            warn_if_none(fleet::rotate(client, &selection, &target, spread, &mut on_asked).await?);
            Ok(())
        }
        Command::Retire(args) => retire::retire(client, args).await,
        Command::Forget { name } => retire::forget(client, &name).await,
    }
}

async fn label(
    client: &mut AdminClient,
    arguments: Vec<LabelArgument>,
    selector: SelectorArgs,
    overwrite: bool,
) -> Result<(), AdminError> {
    const REMEDY: &str =
        "run `keylet fleet label NAME... KEY=VALUE... KEY-...`, or with -l in place of the names";
    let (mut names, mut changes) = (Vec::new(), LabelChanges::new());
    for argument in arguments {
        let (key, value) = match argument {
            LabelArgument::Name(name) if changes.is_empty() => {
                names.push(name);
                continue;
            }
            LabelArgument::Name(name) => {
                return Err(usage(format_args!("{name} follows a label"), REMEDY).into());
            }
            LabelArgument::Set(BoxLabel { key, value }) => (key, Some(value)),
            LabelArgument::Remove(key) => (key, None),
        };
        if changes.insert(key.clone(), value).is_some() {
            return Err(usage(format_args!("the label {key} is given twice"), REMEDY).into());
        }
    }
    if changes.is_empty() || names.is_empty() == selector.selector.is_none() {
        return Err(usage("this needs a label, and either names or a selector", REMEDY).into());
    }
    let outcomes = fleet::label(client, &selector.or_named(names), &changes, overwrite).await?;
    warn_if_none(outcomes.len());
    for (name, is_changed) in outcomes {
        print_line(&format!("{name} {}", if is_changed { "labelled" } else { "unchanged" }))?;
    }
    Ok(())
}

/// As with kubectl, a selection that is empty is no error.
fn warn_if_none(selected: usize) {
    if selected == 0 {
        log::warn!("no box was selected, so nothing was done");
    }
}
