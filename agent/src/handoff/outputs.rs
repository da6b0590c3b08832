//! Keeping one output current, and running its hook. Neither can hold anything else up.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use keylet_core::backoff::Backoff;
use keylet_core::limits;
use keylet_kube::clock::seed;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::warnings::{WarningSlot, Warnings};
use keylet_platform::{account, process};
use smol::Timer;
use smol::channel::{self, Receiver};
use smol::future::FutureExt;

use super::output_dir::OutputDir;
use crate::settings::Output;

/// After a package upgrade the kernel marks the running binary's path as deleted.
static KEYLET: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap_or_else(|_| "keylet".into());
    path.to_string_lossy().trim_end_matches(" (deleted)").into()
});

pub async fn keep(
    output: Output,
    has_kubeconfigs: bool,
    identity: &Observable<Option<ClientConfig>>,
    complaints: &Warnings,
) -> Infallible {
    let (files, hook) = (complaints.register(), complaints.register());
    let (hook_due, hook_runs) = channel::bounded(1);
    let write = async {
        let (mut seen, mut backoff) = (None, Backoff::new(limits::RETRY_FIRST, seed()));
        let mut retry = Timer::never();
        loop {
            let again = async {
                retry.await;
                identity.get()
            };
            let published = match identity.next(&mut seen).or(again).await {
                Some(access) => publish(&output, has_kubeconfigs, access).await,
                None => Ok(None),
            };
            files.set(published.as_ref().err().cloned());
            retry = if published.is_ok() {
                Timer::never()
            } else {
                Timer::after(backoff.next_delay(limits::REREAD_MAX))
            };
            if published.is_ok() {
                backoff.reset();
            }
            if let Ok(Some(dir)) = published {
                let _ = hook_due.force_send(dir);
            }
        }
    };
    write.or(run_hooks(&output, hook_runs, &hook)).await
}

/// Returns the directory if its hook is due.
async fn publish(
    output: &Output,
    has_kubeconfigs: bool,
    access: ClientConfig,
) -> Result<Option<OutputDir>, Problem> {
    let output = output.clone();
    let published = smol::unblock(move || {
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
        let Some(pair) = &access.login.credential.pair else { return Ok(None) };
        let is_hook_due = dir.publish(pair, &access.endpoint, &KEYLET).map_err(|error| failed(&error))?;
        Ok(is_hook_due.then_some(dir))
    });
    published.await
}

async fn run_hooks(output: &Output, due: Receiver<OutputDir>, complaint: &WarningSlot) -> Infallible {
    let mut backoff = Backoff::new(limits::RETRY_FIRST, seed());
    let mut failed = None;
    loop {
        let again = async {
            let pause = if failed.is_some() {
                Timer::after(backoff.next_delay(limits::RETRY_MAX))
            } else {
                Timer::never()
            };
            pause.await;
            failed.clone()
        };
        let Some(dir) = async { due.recv().await.ok() }.or(again).await else { continue };
        let result = run_hook(output).await;
        complaint.set(result.clone().err());
        failed = result.is_err().then(|| dir.clone());
        if result.is_ok() && due.is_empty() {
            backoff.reset();
            // If the mark stays, the hook merely runs once more after a restart.
            let _ = smol::unblock(move || dir.hook_done()).await;
        }
    }
}

async fn run_hook(output: &Output) -> Result<(), Problem> {
    let Some((program, arguments)) = output.on_change.split_first() else { return Ok(()) };
    let mut command = Command::new(program);
    command.args(arguments).env("KEYLET_OUTPUT_DIR", &output.dir);
    let cause = match process::run(command, limits::PROGRAM_TIMEOUT, None).await {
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
