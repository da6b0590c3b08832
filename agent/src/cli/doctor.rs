//! `keylet doctor`

use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::problem::Problem;

use super::{Common, print_line};
use crate::control::{self, DaemonEnvironment, Request};
use crate::doctor::{examine, step};
use crate::manager::Inputs;
use crate::progress::ProgressSender;
use crate::state_dir::StateDir;

pub fn run(common: &Common) -> Result<(), Problem> {
    let mut report_step = |name: &str, found: Option<&str>| {
        let line = found.map_or(format!("FAILED  {name}"), |found| format!("ok      {name}: {found}"));
        // If this cannot be printed, the exit code and the error still say what failed.
        let _ = print_line(&line);
    };
    let settings = common.settings().and_then(|settings| match settings.unknown_keys.first() {
        Some(problem) => Err(problem.clone()),
        None => Ok((settings, "valid".to_owned())),
    });
    let settings = step(&mut report_step, "configuration", settings)?;
    let state_dir = common.state_dir().and_then(|state_dir| state_dir.become_owner().map(|()| state_dir));
    smol::block_on(Box::pin(async {
        let mut options = common.options();
        // A shell has neither the service's proxy nor its credentials.
        if let Some(environment) = daemons_environment(state_dir.as_ref().ok()).await {
            environment.proxy.install();
            options.credentials = environment.credentials.map(PathBuf::from);
        }
        examine(
            state_dir.and_then(|state_dir| Ok(state_dir.store()?)),
            Inputs::new(options, settings),
            &mut report_step,
        )
        .await
    }))
}

async fn daemons_environment(state_dir: Option<&StateDir>) -> Option<DaemonEnvironment> {
    let daemon = control::connect(&state_dir?.path).ok()??;
    with_timeout(limits::CONTROL_TIMEOUT, daemon.request(&Request::Environment, &ProgressSender::discard()))
        .await?
        .ok()
}
