//! Running an entry's `onChange` program after its files have changed, until it succeeds.

use std::convert::Infallible;
use std::path::PathBuf;
use std::pin::Pin;
use std::process::Command;
use std::rc::Rc;

use keylet_core::limits;
use keylet_kube::api::lease::HookState;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::warnings::WarningSlot;
use keylet_platform::reserve::Priority;
use keylet_platform::{child, disk};
use smol::channel::Receiver;
use smol::future::FutureExt;

use crate::system::System;

/// The `onChange` of one entry.
pub struct Hook {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// The environment variable in which the program is given `path`.
    pub variable: &'static str,
    /// The directory or file that has changed.
    pub path: PathBuf,
    /// A file that exists from before a change until the program has succeeded, so that a restart cannot skip it.
    pub marker: PathBuf,
}

impl Hook {
    /// Runs the program for each signal on `due`, and again after a failure. `on_end` is told how each run has ended.
    pub fn run<'a>(
        self,
        due: Receiver<()>,
        warning: Rc<WarningSlot>,
        system: &'a System,
        on_end: &'a dyn Fn(HookState),
    ) -> Pin<Box<dyn Future<Output = Infallible> + 'a>> {
        Box::pin(async move {
            let mut retry = Retry::new(system.clock(), limits::RETRY_FIRST, limits::RETRY_MAX);
            loop {
                async { due.recv().await.unwrap_or_default() }.or(retry.wait()).await;
                let result = self.run_once(system).await;
                warning.set(result.clone().err());
                if result.is_err() {
                    retry.failed(None);
                    on_end(HookState::Failed);
                } else if due.is_empty() {
                    retry.succeeded();
                    on_end(HookState::Succeeded);
                    // If the marker cannot be removed, the hook merely runs once more after a restart.
                    let (disk, marker) = (system.disk.clone(), self.marker.clone());
                    let _ = system.unblock(move || disk::remove_if_present(&*disk, &marker)).await;
                }
            }
        })
    }

    async fn run_once(&self, system: &System) -> Result<(), Problem> {
        let Some((program, arguments)) = self.command.split_first() else { return Ok(()) };
        // A run that ended in the middle of this change has removed the marker. Nearly always, it exists.
        let (disk, marker) = (system.disk.clone(), self.marker.clone());
        let _ = system.unblock(move || disk.create(&marker, &[], 0o600)).await;
        let mut command = Command::new(program);
        command.args(arguments).env(self.variable, &self.path);
        let cause = match child::run(command, Priority::Task, limits::PROGRAM_TIMEOUT, None).await {
            Ok((status, _)) if status.success() => return Ok(()),
            Ok((status, _)) => format!("it ended with {status}"),
            Err(error) => error.to_string(),
        };
        Err(Problem::new(
            Reason::HookFailed,
            format_args!("the hook {program} of {} failed: {cause}", self.path.display()),
            "run it by hand as keylet's user; what it says is in keylet's log, and it is tried again",
        ))
    }
}
