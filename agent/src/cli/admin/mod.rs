//! What the commands for the cluster share: whose kubeconfig, and how a listing is printed.

pub mod controller;
pub mod fleet;
pub mod init;
pub mod signing_key;
pub mod token;
pub mod trust;

use std::path::PathBuf;

use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::text::Printable;

#[derive(clap::Args)]
pub struct AdminArgs {
    /// An administrator's kubeconfig [default: $KUBECONFIG, else ~/.kube/config, else a pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context instead of the current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// The form of the output
    #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
    pub output: Format,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl AdminArgs {
    pub fn source(&self) -> KubeconfigSource {
        let mut source = self
            .kubeconfig
            .as_deref()
            .map_or_else(KubeconfigSource::from_environment, KubeconfigSource::list);
        source.context = self.context.clone();
        source
    }
}

/// Aligned columns. The cells may hold anything that a box or a server has sent.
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
