//! `keylet run`

use std::path::PathBuf;

use keylet_core::limits;

use super::Common;
use crate::config::NameTemplate;
use crate::daemon::{self, Options};
use crate::problem::Problem;

#[derive(clap::Args)]
pub struct Args {
    /// A kubeconfig to enrol with, and to fall back on [default: /etc/keylet/bootstrap.kubeconfig]
    #[arg(long, value_name = "FILE")]
    bootstrap_kubeconfig: Option<PathBuf>,
    /// Where to write the kubeconfig; it is remembered [default: in the state directory]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to keep certificates, as a kubelet does; it is remembered [default: pki in the state directory]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// The name to enrol under; it may hold {hostname}, {serial} or {mac:eth0} [default: {hostname}]
    #[arg(long, visible_alias = "hostname-override", value_name = "NAME")]
    node_name: Option<NameTemplate>,
}

pub fn run(common: &Common, args: Args) -> Result<(), Problem> {
    let settings = common.settings()?;
    let site = common.site()?.with_paths(args.cert_dir.as_deref(), args.kubeconfig.as_deref())?;
    let options = Options {
        node_name: args.node_name,
        bootstrap_kubeconfig: args.bootstrap_kubeconfig,
        retry_max: limits::RETRY_MAX,
        ..common.options()
    };
    site.enter()?;
    smol::block_on(daemon::serve(&site, options, settings))
}
