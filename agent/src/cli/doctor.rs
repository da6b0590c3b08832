//! `keylet doctor`

use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::json;
use keylet_kube::problem::Problem;
use keylet_kube::text::hide_secrets;
use serde::Serialize;

use super::{Common, Format, print, print_line};
use crate::control::{self, DaemonEnvironment, Request};
use crate::doctor::{StepReporter, examine, step};
use crate::manager::Inputs;
use crate::progress::ProgressSender;
use crate::state_dir::StateDir;

// The arguments of `keylet doctor`.
#[derive(clap::Args)]
pub struct Args {
    /// The form of the output
    #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
    output: Format,
}

#[derive(Serialize)]
struct DoctorJson {
    ok: bool,
    steps: Vec<StepJson>,
    problem: Option<Problem>,
}

#[derive(Serialize)]
struct StepJson {
    name: String,
    ok: bool,
    /// What was found. `None` for the step that failed.
    detail: Option<String>,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let mut steps = Vec::new();
    let result = run_steps(common, &mut |name, found| match args.output {
        Format::Json => steps.push(StepJson {
            name: name.to_owned(),
            ok: found.is_some(),
            detail: found.map(str::to_owned),
        }),
        Format::Text => {
            let line = found.map_or(format!("FAILED  {name}"), |found| format!("ok      {name}: {found}"));
            // If this cannot be printed, the exit code and the error still say what failed.
            let _ = print_line(&line);
        }
    });
    if args.output == Format::Json {
        let problem = result
            .as_ref()
            .err()
            .map(|it| Problem::new(it.reason, hide_secrets(&it.message), hide_secrets(&it.remedy)));
        print(&json::to_pretty(&DoctorJson { ok: result.is_ok(), steps, problem }))?;
    }
    result
}

fn run_steps(common: &Common, report_step: StepReporter) -> Result<(), Problem> {
    let settings = common.settings().and_then(|settings| match settings.unknown_keys.first() {
        Some(problem) => Err(problem.clone()),
        None => Ok((settings, "valid".to_owned())),
    });
    let settings = step(report_step, "configuration", settings)?;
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
            report_step,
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
