//! `keylet fleet add`: its arguments, its file and its output.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use keylet_cluster::abbreviate;
use keylet_cluster::api::record::Labels;
use keylet_cluster::fleet::spreadsheet::{self, Spreadsheet};
use keylet_cluster::fleet::{AddPlan, BoxLabel, Listing, parse_ek};
use keylet_cluster::{AdminClient, AdminError};
use keylet_core::limits::fleet::SPREADSHEET_BYTES;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::pki::KeyPin;
use keylet_kube::problem::Problem;
use keylet_kube::text::decode;
use keylet_platform::disk::read_at_most;

use crate::cli::{print_line, usage};

// The arguments of `keylet fleet add`.
#[derive(clap::Args)]
pub struct Args {
    /// The boxes
    #[arg(value_name = "NAME", required_unless_present = "from", conflicts_with = "from")]
    names: Vec<NodeName>,
    /// A CSV file with the columns name, identity, label:KEY, ek and retired; - is stdin
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// node, device or a component's user, where the file gives none [default: that of the token it enrols with]
    #[arg(long)]
    identity: Option<IdentityKind>,
    /// A label to set, where the file gives no value. Repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<BoxLabel>,
    /// Bind one name to the TPM whose hash `keylet tpm identify` prints
    #[arg(long, value_name = "HASH", value_parser = parse_ek, conflicts_with = "from")]
    tpm_ek: Option<KeyPin>,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(client: &mut AdminClient, args: Args) -> Result<(), AdminError> {
    let sheet = args.from.as_deref().map(read).transpose()?.unwrap_or_default();
    let plan = AddPlan::new(client, args.listings(sheet.listings)?, sheet.is_export).await?;
    if !plan.errors.is_empty() {
        return Err(refuse(&plan.errors).into());
    }
    if !plan.still_retired.is_empty() {
        log::warn!("these stay retired until `keylet fleet forget`: {}", abbreviate(&plan.still_retired));
    }
    if sheet.is_export && plan.added > 0 {
        log::warn!(
            "a token can enrol another box under an added name until that name's own box is back; if these boxes are \
             in service, delete the matching tokens of `keylet token list` first"
        );
    }
    if !args.dry_run {
        let (total, is_terminal) = (plan.writes(), std::io::stderr().is_terminal());
        // The cursor is left at the start of the line, and what is written next is longer.
        let show_progress = |done: usize| {
            if is_terminal && done.is_multiple_of(20) {
                let _ = write!(std::io::stderr(), "{done} of {total} written\r");
            }
        };
        plan.apply(client, &show_progress).await?;
    }
    let AddPlan { added, changed, unchanged, newly_retired, .. } = &plan;
    let suffix = if args.dry_run { " (dry run)" } else { "" };
    print_line(&format!("{added} added, {changed} changed, {unchanged} unchanged{suffix}"))?;
    if !newly_retired.is_empty() {
        print_line(&format!("retired: {}{suffix}", abbreviate(newly_retired)))?;
    }
    Ok(())
}

impl Args {
    /// The boxes of the file's `listings` or on the command line, with the flags filling in what is not given.
    fn listings(&self, mut listings: Vec<Listing>) -> Result<Vec<Listing>, Problem> {
        for name in &self.names {
            if !listings.iter().any(|listing| listing.name == *name) {
                let (name, labels) = (name.clone(), Labels::new());
                listings.push(Listing {
                    name,
                    kind: None,
                    labels,
                    ek: self.tpm_ek,
                    is_retired: false,
                    row: None,
                });
            }
        }
        if self.tpm_ek.is_some() && listings.len() > 1 {
            return Err(usage("--tpm-ek is for one name", "for many, use --from with a column `ek`"));
        }
        for listing in &mut listings {
            listing.kind = listing.kind.take().or(self.identity.clone());
            for BoxLabel { key, value } in self.label.iter().rev() {
                if !listing.labels.contains_key(key) {
                    listing.labels.insert(key.clone(), value.clone());
                }
            }
        }
        Ok(listings)
    }
}

fn read(file: &Path) -> Result<Spreadsheet, Problem> {
    let unusable = |cause: &dyn std::fmt::Display| {
        usage(format_args!("{}: {cause}", file.display()), "name a file that was saved as CSV UTF-8")
    };
    let bytes = if file == Path::new("-") {
        read_at_most(std::io::stdin(), 0, SPREADSHEET_BYTES)
    } else {
        File::open(file).and_then(|file| read_at_most(file, 0, SPREADSHEET_BYTES))
    };
    let text = decode(&bytes.map_err(|error| unusable(&error))?).map_err(|error| unusable(&error))?;
    let sheet = spreadsheet::read(&text).map_err(|errors| refuse(&errors))?;
    if !sheet.ignored.is_empty() {
        log::warn!("these columns are not read (a label's is label:KEY): {}", abbreviate(&sheet.ignored));
    }
    Ok(sheet)
}

/// Logs every error, and returns the one that ends the command.
fn refuse(errors: &[String]) -> Problem {
    errors.iter().for_each(|error| log::error!("{error}"));
    usage("nothing was changed", "correct what is named above, and run this again")
}
