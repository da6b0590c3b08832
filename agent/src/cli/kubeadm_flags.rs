//! The flags of `kubeadm join` that mean nothing to keylet, so that a line which has them can be pasted as it is.

use clap::{Arg, ArgAction, ArgMatches, Command};
use keylet_kube::problem::Problem;

use super::usage;

/// Each is ignored, with its value.
const WITH_VALUE: [&str; 12] = [
    "v",
    "vmodule",
    "cri-socket",
    "ignore-preflight-errors",
    "skip-phases",
    "patches",
    "experimental-patches",
    "rootfs",
    "log-file",
    "log-file-max-size",
    "apiserver-advertise-address",
    "apiserver-bind-port",
];
/// Each takes a value only after `=`. The last two are refused, and the others ignored.
const SWITCHES: [&str; 6] =
    ["add-dir-header", "one-output", "skip-headers", "skip-log-headers", "dry-run", "control-plane"];
/// It is refused: it belongs to `--control-plane`.
const CERTIFICATE_KEY: &str = "certificate-key";

/// The names of those flags that were given.
pub struct KubeadmFlags(Vec<&'static str>);

impl KubeadmFlags {
    /// Fails for a flag that must not be ignored, and logs the others.
    pub fn check(&self) -> Result<(), Problem> {
        if self.0.contains(&"control-plane") || self.0.contains(&CERTIFICATE_KEY) {
            return Err(usage(
                "keylet cannot join as a control plane, which --control-plane and --certificate-key are for",
                "leave both out to join as a box, or run this line with kubeadm",
            ));
        }
        if self.0.contains(&"dry-run") {
            return Err(usage("keylet has no --dry-run", "leave it out to join"));
        }
        self.0.iter().for_each(|name| log::info!("ignoring --{name}, which only kubeadm needs"));
        Ok(())
    }
}

impl clap::Args for KubeadmFlags {
    fn augment_args(command: Command) -> Command {
        names().fold(command, |command, name| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Append);
            command.arg(match name {
                "v" => flag.short('v'),
                _ if SWITCHES.contains(&name) => {
                    flag.num_args(0..=1).require_equals(true).default_missing_value("true")
                }
                _ => flag,
            })
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for KubeadmFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |name: &&str| matches.get_one::<String>(name).is_some_and(|value| value != "false");
        Ok(Self(names().filter(is_given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    WITH_VALUE.into_iter().chain(SWITCHES).chain([CERTIFICATE_KEY])
}
