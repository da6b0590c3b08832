//! Running as a service: signals, systemd's notifications, the lock on the state directory and the control socket.

use std::cell::OnceCell;
use std::convert::Infallible;
use std::path::Path;

use keylet_core::limits;
use keylet_kube::clock::Clock;
use keylet_kube::problem::Problem;
use keylet_kube::retry::Retry;
use keylet_platform::process::{self, Signals};
use keylet_platform::reserve::Priority;
use keylet_platform::systemd;
use smol::future::FutureExt;
use smol::{LocalExecutor, Timer};

use super::status_log;
use super::tasks::Daemon;
use crate::manager::{Options, RequestHandler, Trigger};
use crate::settings::Settings;
use crate::state_dir::{LockedStore, StateDir};
use crate::status::SharedStatus;
use crate::system::{KernelNotifier, run_tasks};
use crate::{control, handoff, logging, metrics};

/// Runs the daemon until it is told to stop. It fails only if another keylet has the state directory.
pub async fn run(state_dir: &StateDir, options: Options, settings: Settings) -> Result<(), Problem> {
    let (started, metrics_file) = (OnceCell::<(Trigger, SharedStatus)>::new(), settings.metrics_file.clone());
    let work = async {
        let mut locked = lock(state_dir, metrics_file.as_deref()).await?;
        let notifier = Box::new(KernelNotifier::start());
        let daemon = Daemon::new(locked.store.clone(), state_dir.system(), notifier, options, settings);
        let (status, handler) = (daemon.status(), daemon.request_handler());
        started.get_or_init(|| (daemon.senders().reload, status.clone()));
        let executor = LocalExecutor::new();
        let _tasks = [daemon.run().boxed_local(), status_log::run(&status).boxed_local()]
            .map(|task| executor.spawn(task));
        systemd::ready();
        let serve = async {
            loop {
                // If the directory is removed and made again, the lock and the socket are taken anew.
                let replaced = status.wait_for(|_| (!locked.is_intact()).then_some(()));
                replaced.or(async { match serve_commands(state_dir, &handler).await {} }).await;
                drop(locked);
                locked = lock(state_dir, None).await?;
            }
        };
        // As a task of its own, so that a busy task beside it cannot keep commands waiting.
        run_tasks(&executor, executor.spawn(serve)).await
    };
    let reload = || started.get().into_iter().for_each(|(reload, _)| reload.fire());
    until_stopped(Box::pin(work), reload, || {
        started.get().is_some_and(|(_, status)| status.stall().is_some())
    })
    .await
}

/// Does `work` as a service until SIGTERM or SIGINT. It calls `reload` at each SIGHUP, and feeds systemd's watchdog
/// except while `is_stalled`.
pub async fn until_stopped(
    work: impl Future<Output = Result<(), Problem>>,
    reload: impl Fn(),
    is_stalled: impl Fn() -> bool,
) -> Result<(), Problem> {
    logging::never_wait();
    let mut signals = Signals::new().map_err(|error| Problem::system("listen for signals", error))?;
    let stop = async {
        while signals.next().await == process::SignalRequest::Reload {
            log::info!("reloading");
            reload();
        }
        systemd::stopping();
        Ok(())
    };
    // It is fed from the thread that does all the work, so that it starves when that thread is stuck.
    let watchdog = async {
        let interval = systemd::watchdog_interval();
        loop {
            interval.map_or_else(Timer::never, Timer::after).await;
            while is_stalled() {
                Timer::after(limits::RETRY_FIRST).await;
            }
            systemd::feed_watchdog();
        }
    };
    stop.or(watchdog).or(work).await
}

/// Locks the state directory, and keeps trying while its disk is not mounted yet or is faulty.
async fn lock(state_dir: &StateDir, metrics_file: Option<&Path>) -> Result<LockedStore, Problem> {
    let (mut retry, mut logged) =
        (Retry::new(&Clock::default(), limits::RETRY_FIRST, limits::REREAD_MAX), None);
    loop {
        // The directory has appeared since the start, and root can be given up only before there are threads.
        if state_dir.become_owner().is_err() {
            log::info!("starting again, as the owner of {}", state_dir.path.display());
            return Err(Problem::system("start again", process::restart()));
        }
        let problem = match state_dir.lock() {
            Ok(locked) => {
                return locked
                    .ok_or_else(|| state_dir.busy("stop that one, or give this one its own --state-dir"));
            }
            Err(error) => Problem::from(error),
        };
        if logged.replace(problem.clone()).as_ref() != Some(&problem) {
            log::error!("{problem}");
            systemd::status(&problem.to_string());
            systemd::ready();
        }
        metrics_file.into_iter().for_each(|file| metrics::write_problem(file, &problem));
        retry.back_off(None).await;
    }
}

async fn serve_commands(state_dir: &StateDir, handler: &RequestHandler) -> Infallible {
    let listener = loop {
        match control::listen(&state_dir.path) {
            Ok(listener) => break listener,
            Err(error) => log::error!("cannot listen for commands in {}: {error}", state_dir.path.display()),
        }
        Timer::after(limits::RETRY_MAX).await;
    };
    let accept = async || {
        let (connection, handler) = (control::Connection::new(listener.accept().await?.0), handler.clone());
        let serve = async move {
            if let Some(connection) = connection {
                // A command that goes away is no concern of the daemon's.
                let _ =
                    connection.serve(async |request, progress| handler.handle(request, progress).await).await;
            }
        };
        Ok(serve.boxed_local())
    };
    handoff::serve_clients(limits::CONTROL_CLIENTS, Priority::Command, accept).await
}
