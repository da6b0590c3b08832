//! The task that keeps one output directory up to date and runs its `onChange` hook. Neither blocks other tasks.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use keylet_core::limits;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::warnings::{WarningSlot, Warnings};
use keylet_platform::reserve::Priority;
use keylet_platform::{account, child};
use smol::channel::{self, Receiver};
use smol::future::FutureExt;

use super::output_dir::OutputDir;
use crate::settings::Output;
use crate::system::System;

/// The path of this program, without the ` (deleted)` that the kernel appends after a package upgrade.
static KEYLET: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap_or_else(|_| "keylet".into());
    path.to_string_lossy().trim_end_matches(" (deleted)").into()
});

/// Writes `credential` to `output` whenever it changes, and then runs the hook. A failure of either is a warning,
/// and is retried.
pub async fn run(
    output: Output,
    has_kubeconfigs: bool,
    credential: &Observable<Option<ClientConfig>>,
    warnings: &Warnings,
    system: System,
) -> Infallible {
    let clock = system.clock();
    let (files_warning, hook_warning) = (warnings.register(), warnings.register());
    let (hook_sender, hook_receiver) = channel::bounded(1);
    let write_files = async {
        let (mut seen, mut retry) = (None, Retry::new(clock, limits::RETRY_FIRST, limits::REREAD_MAX));
        loop {
            let after_retry = async {
                retry.wait().await;
                credential.get()
            };
            let published = match credential.next(&mut seen).or(after_retry).await {
                Some(config) => publish(&output, has_kubeconfigs, config, &system).await,
                None => Ok(None),
            };
            files_warning.set(published.as_ref().err().cloned());
            match published {
                Ok(hook_due) => {
                    retry.succeeded();
                    if let Some(dir) = hook_due {
                        let _ = hook_sender.force_send(dir);
                    }
                }
                Err(_) => retry.failed(None),
            }
        }
    };
    write_files.or(run_hooks(&output, hook_receiver, &hook_warning, &system)).await
}

/// Writes the files on another thread. Returns the directory if its hook is due.
async fn publish(
    output: &Output,
    has_kubeconfigs: bool,
    config: ClientConfig,
    system: &System,
) -> Result<Option<OutputDir>, Problem> {
    let (output, random) = (output.clone(), system.clock().random());
    let published = system.unblock(move || {
        let failed = |cause: &dyn std::fmt::Display| {
            Problem::new(
                Reason::OutputFailed,
                format_args!("cannot write the output {}: {cause}", output.dir.display()),
                "keylet's user must be able to write there and be in the output's group: under systemd, use \
                 the drop-in /usr/share/doc/keylet/examples/outputs.conf",
            )
        };
        let group = output.group.as_ref().map(|name| {
            account::group_id(name).ok_or_else(|| failed(&format_args!("there is no group `{name}`")))
        });
        let dir = OutputDir {
            path: output.dir.clone(),
            group: group.transpose()?,
            has_hook: !output.on_change.is_empty(),
            has_kubeconfigs,
        };
        let Some(pair) = &config.login.credential.pair else { return Ok(None) };
        let is_hook_due =
            dir.publish(pair, &config.endpoint, &KEYLET, random).map_err(|error| failed(&error))?;
        Ok(is_hook_due.then_some(dir))
    });
    published.await
}

/// Runs the hook for each update that arrives in `due`, and again after a failure.
async fn run_hooks(
    output: &Output,
    due: Receiver<OutputDir>,
    warning: &WarningSlot,
    system: &System,
) -> Infallible {
    let mut retry = Retry::new(system.clock(), limits::RETRY_FIRST, limits::RETRY_MAX);
    let mut failed = None;
    loop {
        let after_retry = async {
            retry.wait().await;
            failed.clone()
        };
        let Some(dir) = async { due.recv().await.ok() }.or(after_retry).await else { continue };
        let result = run_hook(output).await;
        warning.set(result.clone().err());
        failed = result.is_err().then(|| dir.clone());
        if result.is_err() {
            retry.failed(None);
        } else if due.is_empty() {
            retry.succeeded();
            // If the marker file cannot be removed, the hook merely runs once more after a restart.
            let _ = system.unblock(move || dir.hook_done()).await;
        }
    }
}

async fn run_hook(output: &Output) -> Result<(), Problem> {
    let Some((program, arguments)) = output.on_change.split_first() else { return Ok(()) };
    let mut command = Command::new(program);
    command.args(arguments).env("KEYLET_OUTPUT_DIR", &output.dir);
    let cause = match child::run(command, Priority::Task, limits::PROGRAM_TIMEOUT, None).await {
        Ok((status, _)) if status.success() => return Ok(()),
        Ok((status, _)) => format!("it ended with {status}"),
        Err(error) => error.to_string(),
    };
    Err(Problem::new(
        Reason::HookFailed,
        format_args!("the hook {program} of {} failed: {cause}", output.dir.display()),
        "run it by hand as keylet's user; what it says is in keylet's log, and it is tried again",
    ))
}
