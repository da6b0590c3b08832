//! What commands share that a person waits for: finding the agent, showing progress, and the time limit.

use std::time::Duration;

use keylet_core::limits;
use keylet_kube::calendar;
use keylet_kube::clock::{local_time, with_timeout};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;
use smol::Timer;
use smol::channel::Sender;
use smol::future::FutureExt;

use super::Common;
use crate::daemon::requests::{Note, Request};
use crate::daemon::{Agent, StateDir, control};
use crate::settings::Settings;

/// Shows the notes of `work`, and prints its result. After `timeout` the error is what it last waited for.
pub fn attend(
    timeout: Duration,
    work: impl AsyncFnOnce(&Sender<Note>) -> Result<Value, Problem>,
) -> Result<(), Problem> {
    let (notes, inbox) = Note::channel();
    let mut waiting = None;
    let mut show = |note| match note {
        Note::Step(text) => {
            waiting = None;
            log::info!("{text}");
        }
        Note::Waiting(problem) if waiting.as_ref() != Some(&problem) => {
            log::info!("waiting: {problem}");
            waiting = Some(problem);
        }
        _ => {}
    };
    let shown = async {
        loop {
            inbox.recv().await.into_iter().for_each(&mut show);
        }
    };
    let limit = if timeout.is_zero() { Duration::MAX } else { timeout };
    let result = smol::block_on(with_timeout(limit, Box::pin(work(&notes)).or(shown)));
    std::iter::from_fn(|| inbox.try_recv().ok()).for_each(show);
    let result = result.unwrap_or_else(|| {
        let silent = || {
            Problem::new(
                Reason::ServerUnreachable,
                "the server has not answered",
                "check its address and this box's link",
            )
        };
        let last = waiting.unwrap_or_else(silent);
        Err(Problem {
            message: format!("gave up after {}: {}", calendar::span(timeout.as_secs()), last.message),
            ..last
        })
    });
    super::print_line(result?.text().unwrap_or_default())
}

/// Has the running daemon serve `request`, or else an agent in this process.
pub async fn ask(
    common: &Common,
    (state_dir, settings, dialer): (&StateDir, Settings, Dialer),
    request: Request,
    notes: &Sender<Note>,
) -> Result<Value, Problem> {
    // A daemon that is starting has the directory a moment before it listens.
    let deadline = local_time().boot + limits::CONTROL_TIMEOUT;
    let locked = loop {
        if let Some(daemon) = control::connect(&state_dir.dir) {
            let _ = notes.force_send(Note::Step("handing over to the running keylet".to_owned()));
            return daemon.ask(&request, notes).await;
        }
        match state_dir.occupy()? {
            Some(locked) => break locked,
            None if local_time().boot > deadline => {
                return Err(state_dir.busy("wait for that command to end, and try again"));
            }
            None => drop(Timer::after(limits::RETRY_GAP).await),
        }
    };
    let (agent, handle) = Agent::new(locked.store.clone(), dialer, common.options(), settings)?;
    // The request is queued first, so the agent does nothing else before it.
    handle.serve(request, false, notes).or(async { match Box::new(agent).run(false).await {} }).await
}
