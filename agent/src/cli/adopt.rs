//! `keylet adopt`

use keylet_core::limits;
use keylet_kube::problem::Problem;

use super::Common;
use super::request::{send, wait_with_progress};
use crate::control::Request;

pub fn run(common: &Common) -> Result<(), Problem> {
    let (settings, state_dir) = (common.settings()?, common.state_dir()?);
    state_dir.become_owner()?;
    wait_with_progress(limits::ADOPT_TIMEOUT, async |progress| {
        send(common, (&state_dir, settings, state_dir.system()), Request::Adopt, progress).await
    })
}
