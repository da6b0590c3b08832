//! `keylet rotate`

use std::time::Duration;

use keylet_kube::api::lease::RotationTarget;
use keylet_kube::calendar::parse_duration;
use keylet_kube::identity::AppName;
use keylet_kube::problem::Problem;

use super::Common;
use super::request::{send, wait_with_progress};
use crate::control::Request;

// The arguments of `keylet rotate`.
#[derive(clap::Args)]
pub struct Args {
    /// Replace the recovery key instead of the certificate
    #[arg(long)]
    recovery_key: bool,
    /// Renew this app's certificate instead of the box's own
    #[arg(long, value_name = "NAME", conflicts_with = "recovery_key")]
    app: Option<AppName>,
    /// Renew every further certificate too
    #[arg(long, conflicts_with_all = ["app", "recovery_key"])]
    all: bool,
    /// How long to wait; 0 is for ever. A running keylet goes on trying afterwards
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let (settings, state_dir) = (common.settings()?, common.state_dir()?);
    state_dir.become_owner()?;
    wait_with_progress(args.timeout, async |progress| {
        let request = match &args.app {
            _ if args.recovery_key => Request::RotateRecoveryKey,
            Some(app) => Request::Rotate(RotationTarget::App(app.clone())),
            None => Request::Rotate(if args.all { RotationTarget::All } else { RotationTarget::Own }),
        };
        send(common, (&state_dir, settings, state_dir.system()), request, progress).await
    })
}
