//! `keylet adopt`

use keylet_core::limits;
use keylet_kube::problem::Problem;

use super::Common;
use super::request::{send, wait_with_progress};
use crate::control::Request;
use crate::system::System;

pub fn run(common: &Common) -> Result<(), Problem> {
    let (settings, state_dir) = (common.settings()?, common.state_dir()?);
    state_dir.become_owner()?;
    wait_with_progress(limits::RETRY_MAX, async |progress| {
        send(common, (&state_dir, settings, System::default()), Request::Adopt, progress).await
    })
}
