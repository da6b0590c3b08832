//! `keylet adopt`

use keylet_core::limits;
use keylet_kube::problem::Problem;
use keylet_kube::transport::Dialer;

use super::Common;
use super::attend::{ask, attend};
use crate::daemon::requests::Request;

pub fn run(common: &Common) -> Result<(), Problem> {
    let (settings, state_dir) = (common.settings()?, common.state_dir()?);
    state_dir.enter()?;
    attend(limits::RETRY_MAX, async |notes| {
        ask(common, (&state_dir, settings, Dialer::default()), Request::Adopt, notes).await
    })
}
