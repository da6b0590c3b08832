//! What `join`, `rotate` and `adopt` share: sending a request to the manager, and showing progress while it runs.

use std::time::Duration;

use keylet_core::limits;
use keylet_kube::calendar;
use keylet_kube::clock::{local_time, with_timeout};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::hide_secrets;
use smol::Timer;
use smol::future::FutureExt;

use super::{Common, print_line};
use crate::control::{self, Answer, Request};
use crate::manager::{IdentityManager, RequestHandler};
use crate::progress::{Progress, ProgressSender};
use crate::settings::Settings;
use crate::state_dir::StateDir;
use crate::status::{ReportBuilder, StatusPublisher};
use crate::system::System;

/// Runs `work`, logs its progress and prints its result. After `timeout` the error is what it last waited for.
pub fn wait_with_progress(
    timeout: Duration,
    work: impl AsyncFnOnce(&ProgressSender) -> Result<String, Problem>,
) -> Result<(), Problem> {
    let (progress, lines) = ProgressSender::channel();
    let mut waiting_for = None;
    let mut show = |line| match line {
        Progress::Step(text) => {
            waiting_for = None;
            log::info!("{text}");
        }
        Progress::Waiting(problem) if waiting_for.as_ref() != Some(&problem) => {
            log::info!("waiting: {}", hide_secrets(&problem.to_string()));
            waiting_for = Some(problem);
        }
        Progress::Waiting(_) => {}
    };
    let show_all = async {
        loop {
            lines.recv().await.into_iter().for_each(&mut show);
        }
    };
    let limit = if timeout.is_zero() { Duration::MAX } else { timeout };
    let result = smol::block_on(with_timeout(limit, Box::pin(work(&progress)).or(show_all)));
    std::iter::from_fn(|| lines.try_recv().ok()).for_each(show);
    print_line(&result.unwrap_or_else(|| Err(timed_out(timeout, waiting_for)))?)
}

fn timed_out(timeout: Duration, waiting_for: Option<Problem>) -> Problem {
    let last = waiting_for.unwrap_or_else(|| {
        Problem::new(
            Reason::ServerUnreachable,
            "the server has not answered",
            "check its address and this box's link",
        )
    });
    Problem {
        message: format!("gave up after {}: {}", calendar::span(timeout.as_secs()), last.message),
        ..last
    }
}

/// Sends `request` to the running daemon, or else to a manager in this process. Returns the line to print.
pub async fn send(
    common: &Common,
    (state_dir, settings, system): (&StateDir, Settings, System),
    request: Request,
    progress: &ProgressSender,
) -> Result<String, Problem> {
    // A daemon that is starting has locked the directory a moment before it listens.
    let deadline = local_time().boot + limits::CONTROL_TIMEOUT;
    let locked = loop {
        if let Some(daemon) = control::connect(&state_dir.path)? {
            progress.step("handing over to the running keylet");
            let unresponsive = async { Err(control::until_unresponsive(&state_dir.path).await) };
            return daemon.request(&request, progress).or(unresponsive).await;
        }
        match state_dir.lock()? {
            Some(locked) => break locked,
            None if local_time().boot > deadline => {
                return Err(state_dir.busy("wait for that command to end, and try again"));
            }
            None => drop(Timer::after(limits::RETRY_MIN).await),
        }
    };
    let (publisher, cert_dir) = (StatusPublisher::default(), locked.store.layout().cert_dir.clone());
    let (manager, senders) = IdentityManager::new(
        locked.store.clone(),
        &system,
        (common.options(), settings),
        None,
        publisher.clone(),
    );
    let reports = ReportBuilder { status: publisher.reader(), system, cert_dir, is_daemon: false };
    let handler = RequestHandler::new(reports, senders.commands);
    // The request is queued first, so the manager does nothing else before it.
    match handler.handle(request, progress).or(async { match manager.run().await {} }).await? {
        Answer::Text(line) => Ok(line),
        Answer::Status(_) | Answer::Environment(_) => Ok(String::new()),
    }
}
