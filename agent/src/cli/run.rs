//! `keylet run`

use std::net::IpAddr;
use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::labels::{Label, Taint};
use keylet_kube::problem::Problem;

use super::Common;
use crate::daemon;
use crate::manager::{NodeFlags, Options};
use crate::settings::NameTemplate;

// The arguments of `keylet run`.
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
    /// Show the box as a Node. Each Node takes one of the cluster's pod address ranges [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    register_node: Option<bool>,
    /// Labels for the Node
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',')]
    node_labels: Vec<Label>,
    /// Taints for the Node, which can be set only when it is made
    #[arg(long, value_name = "KEY=VALUE:EFFECT,...", value_delimiter = ',')]
    register_with_taints: Vec<Taint>,
    /// The box's addresses [default: those of the interfaces that have a default route]
    #[arg(long, value_name = "ADDRESS,...", value_delimiter = ',')]
    node_ip: Vec<IpAddr>,
}

pub fn run(common: &Common, args: Args) -> Result<(), Problem> {
    let settings = common.settings()?;
    let state_dir = common.state_dir()?.with_paths(args.cert_dir.as_deref(), args.kubeconfig.as_deref())?;
    let options = Options {
        node_name: args.node_name,
        bootstrap_kubeconfig: args.bootstrap_kubeconfig,
        node: NodeFlags {
            register: args.register_node,
            labels: args.node_labels,
            taints: args.register_with_taints,
            addresses: args.node_ip,
        },
        retry_max: limits::RETRY_MAX,
        ..common.options()
    };
    state_dir.become_owner()?;
    smol::block_on(daemon::run(&state_dir, options, settings))
}
