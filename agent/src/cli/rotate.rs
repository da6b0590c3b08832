//! `keylet rotate`

use std::time::Duration;

use super::Common;
use super::attend::{ask, attend};
use crate::calendar::parse_duration;
use crate::daemon::requests::Request;
use crate::problem::Problem;
use crate::transport::Dialer;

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
    let (settings, site) = (common.settings()?, common.site()?);
    site.enter()?;
    attend(args.timeout, async |notes| {
        let request = if args.recovery_key { Request::RotateRecoveryKey } else { Request::Rotate };
        ask(common, (&site, settings, Dialer::default()), request, notes).await
    })
}
