//! `keylet rotate`

use std::time::Duration;

use keylet_kube::calendar::parse_duration;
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
    /// How long to wait; 0 is for ever. A running keylet goes on trying afterwards
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let (settings, state_dir) = (common.settings()?, common.state_dir()?);
    state_dir.become_owner()?;
    wait_with_progress(args.timeout, async |progress| {
        let request = if args.recovery_key { Request::RotateRecoveryKey } else { Request::Rotate };
        send(common, (&state_dir, settings, state_dir.system()), request, progress).await
    })
}
