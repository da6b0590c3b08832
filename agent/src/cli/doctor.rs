//! `keylet doctor`

use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::problem::Problem;
use keylet_kube::transport::ProxyVariables;
use keylet_kube::yaml::Value;

use super::{Common, print_line};
use crate::daemon::requests::{Note, Request};
use crate::daemon::{Inputs, StateDir, control};
use crate::doctor::{examine, step};

pub fn run(common: &Common) -> Result<(), Problem> {
    let mut tell = |name: &str, found: Option<&str>| {
        let line = found.map_or(format!("FAILED  {name}"), |found| format!("ok      {name}: {found}"));
        // The exit code and the error still tell.
        let _ = print_line(&line);
    };
    let settings = common.settings().and_then(|settings| match settings.unknown_keys.first() {
        Some(problem) => Err(problem.clone()),
        None => Ok((settings, "valid".to_owned())),
    });
    let settings = step(&mut tell, "configuration", settings)?;
    let state_dir = common.state_dir().and_then(|state_dir| state_dir.enter().map(|()| state_dir));
    smol::block_on(Box::pin(async {
        let mut options = common.options();
        // A shell has neither the service's proxy nor its credentials.
        if let Some(environment) = daemons_environment(state_dir.as_ref().ok()).await {
            ProxyVariables::take_from(&environment);
            options.credentials = environment.text_at("credentials").map(PathBuf::from);
        }
        examine(
            state_dir.and_then(|state_dir| Ok(state_dir.store()?)),
            Inputs::new(options, settings),
            &mut tell,
        )
        .await
    }))
}

async fn daemons_environment(state_dir: Option<&StateDir>) -> Option<Value> {
    let daemon = control::connect(&state_dir?.dir)?;
    with_timeout(limits::CONTROL_TIMEOUT, daemon.ask(&Request::Environment, &Note::channel().0)).await?.ok()
}
