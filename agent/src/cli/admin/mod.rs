//! The command lines of the cluster commands, and the flags and the table layout that they share.
//!
//! A `clap::Args` struct has a plain comment: clap would print a doc comment as the command's summary.

mod check;
pub mod controller;
pub mod endpoint;
pub mod fleet;
pub mod init;
mod rollout;
pub mod signing_key;
pub mod token;
pub mod trust;

use std::path::{Path, PathBuf};

use keylet_core::limits::rollout::BUNDLE_BYTES;
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::pki::PkiError;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::Printable;
use keylet_platform::disk::{Disk, RealDisk};
use zeroize::Zeroizing;

use super::Format;

// The flags that choose an administrator's kubeconfig.
#[derive(clap::Args)]
pub struct AdminArgs {
    /// An administrator's kubeconfig [default: $KUBECONFIG, else ~/.kube/config, else a pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context instead of the current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
}

// The `--output` flag.
#[derive(clap::Args)]
pub struct OutputArgs {
    /// The form of the output
    #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
    pub output: Format,
}

impl AdminArgs {
    /// The kubeconfig that the flags, or else the environment, name.
    pub fn source(&self) -> KubeconfigSource {
        let mut source = self
            .kubeconfig
            .as_deref()
            .map_or_else(KubeconfigSource::from_environment, KubeconfigSource::list);
        source.context = self.context.clone();
        source
    }
}

/// Lays rows out in aligned columns. Cells are escaped, as they may hold anything that a box or a server sent.
pub fn table(header: &[&str], rows: Vec<Vec<String>>) -> String {
    let mut lines: Vec<Vec<String>> = vec![header.iter().map(|title| (*title).to_owned()).collect()];
    lines.extend(rows.iter().map(|row| row.iter().map(|cell| Printable(cell).to_string()).collect()));
    let mut widths = vec![0; header.len()];
    for line in &lines {
        widths.iter_mut().zip(line).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
    }
    let aligned = |line: &Vec<String>| {
        let cells: String =
            line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        format!("{}\n", cells.trim_end())
    };
    lines.iter().map(aligned).collect()
}

/// Reads a file of certificates or keys with `parse`.
fn read_pem<T>(file: &Path, parse: fn(&[u8]) -> Result<T, PkiError>) -> Result<T, Problem> {
    let unusable = |cause: &dyn std::fmt::Display| {
        let message = format_args!("{}: {cause}", file.display());
        Problem::new(Reason::BadCredentialFile, message, "name a readable PEM file")
    };
    let pem = Zeroizing::new(RealDisk.read(file, BUNDLE_BYTES).map_err(|error| unusable(&error))?);
    parse(&pem).map_err(|error| unusable(&error))
}
