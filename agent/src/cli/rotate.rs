//! `keylet rotate`

use std::time::Duration;

use keylet_kube::calendar::parse_duration;
use keylet_kube::problem::Problem;
use keylet_kube::transport::Dialer;

use super::Common;
use super::attend::{ask, attend};
use crate::daemon::requests::Request;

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
    state_dir.enter()?;
    attend(args.timeout, async |notes| {
        let request = if args.recovery_key { Request::RotateRecoveryKey } else { Request::Rotate };
        ask(common, (&state_dir, settings, Dialer::default()), request, notes).await
    })
}
