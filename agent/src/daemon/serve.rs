//! `keylet run`: the agent, with the control socket, systemd and the hand-off round it.

use std::convert::Infallible;

use keylet_core::backoff::Backoff;
use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_platform::process::{self, Signals};
use keylet_platform::systemd;
use smol::future::FutureExt;
use smol::{LocalExecutor, Timer};

use super::board::SharedStatus;
use super::report::IdentityStatus;
use super::state_dir::LockedStore;
use super::{Agent, Handle, Options, StateDir, control};
use crate::handoff;
use crate::settings::Settings;

/// Runs until it is told to stop. It fails only where another keylet has the state directory.
pub async fn serve(state_dir: &StateDir, options: Options, settings: Settings) -> Result<(), Problem> {
    let handle = std::cell::OnceCell::<Handle>::new();
    let work = async {
        let mut locked = occupy(state_dir).await?;
        let dialer = Dialer::default();
        let (agent, agent_handle) = Agent::new(locked.store.clone(), dialer.clone(), options, settings)?;
        let handle = handle.get_or_init(|| agent_handle);
        let executor = LocalExecutor::new();
        let _tasks = [
            executor.spawn(Box::new(agent).run(true)),
            executor.spawn(announce(&handle.board)),
            executor.spawn(super::helpers::run(handle, dialer.clone())),
            executor.spawn(crate::reporting::keep(handle, dialer)),
        ];
        systemd::ready();
        let hold = async {
            loop {
                let replaced = handle.board.wait_for(|_| (!locked.is_intact()).then_some(()));
                replaced.or(async { match answer_commands(state_dir, handle).await {} }).await;
                drop(locked);
                locked = occupy(state_dir).await?;
            }
        };
        // As a task, so that a busy one beside it cannot keep commands waiting.
        executor.run(executor.spawn(hold)).await
    };
    until_stopped(Box::pin(work), || handle.get().iter().for_each(|handle| handle.reload())).await
}

/// Does `work` as a service until SIGTERM or SIGINT, calling `reload` at each SIGHUP.
pub async fn until_stopped(
    work: impl Future<Output = Result<(), Problem>>,
    reload: impl Fn(),
) -> Result<(), Problem> {
    let mut signals = Signals::new().map_err(|error| Problem::system("listen for signals", error))?;
    let stop = async {
        while signals.next().await == process::Request::Reload {
            log::info!("reloading");
            reload();
        }
        systemd::stopping();
        Ok(())
    };
    // On the same thread as all the work, so that it stops when that is stuck.
    let watchdog = async {
        let interval = systemd::watchdog_interval();
        loop {
            interval.map_or_else(Timer::never, Timer::after).await;
            systemd::feed_watchdog();
        }
    };
    stop.or(watchdog).or(work).await
}

/// The directory may be on a disk that is mounted, or mended, later.
async fn occupy(state_dir: &StateDir) -> Result<LockedStore, Problem> {
    let (mut backoff, mut reported) = (Backoff::new(limits::RETRY_FIRST, keylet_kube::clock::seed()), None);
    loop {
        let problem = match state_dir.occupy() {
            Ok(locked) => {
                return locked
                    .ok_or_else(|| state_dir.busy("stop that one, or give this one its own --state-dir"));
            }
            Err(error) => Problem::from(error),
        };
        if reported.replace(problem.clone()).as_ref() != Some(&problem) {
            log::error!("{problem}");
            systemd::status(&problem.to_string());
            systemd::ready();
        }
        Timer::after(backoff.next_delay(limits::REREAD_MAX)).await;
        state_dir.enter()?;
    }
}

async fn answer_commands(state_dir: &StateDir, handle: &Handle) -> Infallible {
    let listener = loop {
        match control::listen(&state_dir.dir) {
            Ok(listener) => break listener,
            Err(error) => log::error!("cannot listen for commands in {}: {error}", state_dir.dir.display()),
        }
        Timer::after(limits::RETRY_MAX).await;
    };
    let accept = async || {
        let (stream, handle) = (listener.accept().await?.0, handle.clone());
        Ok(async move { drop(control::answer(stream, handle).await) }.boxed_local())
    };
    handoff::serve_clients(limits::CONTROL_CLIENTS, accept).await
}

/// Logs each change once, and keeps the line of `systemctl status` true.
async fn announce(board: &SharedStatus) -> Infallible {
    let (mut seen, mut last, mut line): (_, Option<IdentityStatus>, _) = (None, None, String::new());
    loop {
        let Some(report) = board.report.next(&mut seen).await else { continue };
        let serial = |report: &IdentityStatus| {
            report.current.as_ref().map(|current| current.pair.leaf().serial.clone())
        };
        if let Some(identity) =
            report.identity_line().filter(|_| last.as_ref().and_then(serial) != serial(&report))
        {
            let event = match &last {
                None => "loaded",
                Some(last) if last.state.is_usable() => "rotated",
                Some(_) => "enrolled",
            };
            log::info!("{event}: {identity}");
        }
        let known: Vec<_> = last.iter().flat_map(|last| last.problem.iter().chain(&last.warnings)).collect();
        // This one reads differently with each address and each way of failing, and is no news.
        let varies = |reason| reason == Reason::ServerUnreachable;
        let is_known = |new: &Problem| {
            known.iter().any(|old| new.repeats(old) || (old.reason == new.reason && varies(new.reason)))
        };
        let former = last
            .as_ref()
            .filter(|last| last.current.is_some())
            .and_then(|last| last.active_endpoint.as_ref());
        if let Some(active_endpoint) = report
            .active_endpoint
            .as_ref()
            .filter(|active_endpoint| former.is_some_and(|former| former != *active_endpoint))
        {
            log::info!(
                "the identity works at {} with the CAs now in ca.crt, so that is its home",
                active_endpoint.server
            );
        }
        for problem in report.problem.iter().chain(&report.warnings).filter(|problem| !is_known(problem)) {
            log::warn!("{problem}");
        }
        if report.state == State::Expired && last.as_ref().is_none_or(|last| last.state != State::Expired) {
            log::error!("the certificate has expired");
        }
        let detail =
            report.problem.as_ref().map(|problem| problem.message.clone()).or_else(|| report.identity_line());
        let new_line = [Some(report.state_name().to_owned()), detail]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(": ");
        if std::mem::replace(&mut line, new_line) != line {
            systemd::status(&line);
        }
        last = Some(report);
    }
}
