//! Answering the command line's requests, whether they come over the control socket or from this process.

use std::rc::Rc;

use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_kube::api::lease::RotationTarget;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::ProxyVariables;
use smol::future::{self, FutureExt};
use smol::lock::Semaphore;

use super::commands::{Command, CommandSender};
use super::updates::StoreUpdate;
use crate::control::{Answer, DaemonEnvironment, Request};
use crate::progress::ProgressSender;
use crate::status::{ExtraStatus, ReportBuilder, Topic};

/// Answers a [`Request`] by sending commands to the identity manager and watching the status for their effect.
#[derive(Clone)]
pub struct RequestHandler {
    reports: ReportBuilder,
    commands: CommandSender,
    /// The places for requests that wait for the cluster. With these taken, others can still be answered.
    waiters: Rc<Semaphore>,
}

impl RequestHandler {
    pub fn new(reports: ReportBuilder, commands: CommandSender) -> Self {
        Self { reports, commands, waiters: Rc::new(Semaphore::new(limits::CONTROL_WAITERS)) }
    }

    /// Returns when the request has succeeded or failed for good.
    pub async fn handle(&self, request: Request, progress: &ProgressSender) -> Result<Answer, Problem> {
        let show_stall = async {
            progress.waiting(self.reports.status.wait_for_stall().await);
            future::pending().await
        };
        self.answer(request, progress).or(show_stall).await
    }

    async fn answer(&self, request: Request, progress: &ProgressSender) -> Result<Answer, Problem> {
        let waits = matches!(
            request,
            Request::Status { wait: true } | Request::Rotate(_) | Request::RotateRecoveryKey
        );
        let place = waits.then(|| self.waiters.try_acquire()).flatten();
        let line = match request {
            // Without a place it is answered at once, and `status --wait` asks again.
            Request::Status { .. } => {
                return Ok(Answer::Status(Box::new(self.reports.build(place.is_some()).await?)));
            }
            _ if waits && place.is_none() => Err(Problem::new(
                Reason::Busy,
                "too many commands are waiting for this keylet",
                "end some, and try again",
            )),
            Request::Environment => {
                let (proxy, credentials) =
                    (ProxyVariables::get().clone(), std::env::var("CREDENTIALS_DIRECTORY").ok());
                return Ok(Answer::Environment(DaemonEnvironment { proxy, credentials }));
            }
            Request::Rotate(RotationTarget::Own) => self.rotate(progress).await,
            Request::Rotate(target) => self.rotate_extras(&target, progress).await,
            Request::RotateRecoveryKey => self.rotate_recovery_key(progress).await,
            Request::Adopt => self.commands.store(StoreUpdate::AdoptHardware).await,
            Request::Join(join) => self.commands.send(Command::Join(join, progress.clone())).await,
        };
        line.map(Answer::Text)
    }

    async fn rotate(&self, progress: &ProgressSender) -> Result<String, Problem> {
        self.commands.send(Command::Renew).await?;
        let before = self.reports.status.wait_for(Some).await;
        let outcome = self.reports.status.wait_for(|status| {
            if status.current != before.current {
                return status.summary().map(|summary| Ok(format!("rotated: {summary}")));
            }
            let problem = status.problem.clone()?;
            let (is_new, is_final) = (status.failures > before.failures, !problem.reason.may_pass());
            let has_no_credential =
                !status.has_fallback && !status.state.is_usable() && status.state != State::Enrolling;
            if (is_new && is_final) || (has_no_credential && (is_new || is_final)) {
                return Some(Err(problem));
            }
            if is_new || matches!(problem.reason, Reason::ApprovalPending | Reason::NotSigned) {
                progress.waiting(problem);
            }
            None
        });
        outcome.await
    }

    /// Renews the further certificates that `target` includes, and for all of them the box's own first.
    async fn rotate_extras(
        &self,
        target: &RotationTarget,
        progress: &ProgressSender,
    ) -> Result<String, Problem> {
        let status = &self.reports.status;
        let dirs = status.settings().certificate_dirs(target);
        if let (RotationTarget::App(app), []) = (target, &dirs[..]) {
            let cause = format_args!("no entry of `certificates` has `app: {app}`");
            return Err(Problem::new(Reason::NotFound, cause, "see `keylet status`"));
        } else if !self.reports.is_daemon && !dirs.is_empty() {
            return Err(Problem::new(
                Reason::NotRunning,
                "only a running keylet renews further certificates",
                "start `keylet run`, or its service",
            ));
        }
        let (mut done, mut changes) = (Vec::new(), status.subscribe(&[Topic::Extras]));
        if *target == RotationTarget::All {
            done.push(Box::pin(self.rotate(progress)).await?);
        }
        let mut waiting = status.extras();
        waiting.retain(|extra| dirs.contains(&extra.dir));
        waiting.iter().for_each(|extra| self.commands.renew_extra(extra.dir.clone()));
        // Each manager takes its request, and with that forgets an earlier denial.
        let mut seen = None;
        while self.commands.extra_renewals.next(&mut seen).await.iter().any(|dir| dirs.contains(dir)) {}
        for dir in &dirs {
            loop {
                let find =
                    |extras: &[Rc<ExtraStatus>]| extras.iter().find(|extra| extra.dir == *dir).cloned();
                let (Some(before), Some(now)) = (find(&waiting), find(&status.extras())) else {
                    let cause = format_args!("the entry for {} is not in operation", dir.display());
                    return Err(Problem::new(Reason::BadConfiguration, cause, "see `keylet status`"));
                };
                if let Some(summary) =
                    now.status.summary().filter(|_| now.status.current != before.status.current)
                {
                    done.push(format!("rotated: {summary}"));
                    break;
                }
                match now.status.problem.clone() {
                    Some(problem) if problem.reason.may_pass() => progress.waiting(problem),
                    Some(problem) => return Err(problem),
                    None => {}
                }
                changes.next().await;
            }
        }
        let last = done.pop().unwrap_or_default();
        done.into_iter().for_each(|line| progress.step(line));
        Ok(last)
    }

    async fn rotate_recovery_key(&self, progress: &ProgressSender) -> Result<String, Problem> {
        let status = &self.reports.status;
        if !self.reports.is_daemon || status.settings().check_in.is_none() {
            let cause = "a recovery key is registered at a check-in, and this box is making none";
            return Err(Problem::new(Reason::NotRunning, cause, "start keylet, with `checkIn` on"));
        }
        let recovery = || status.identity().and_then(|own| own.recovery.clone());
        let old_key = recovery().map(|held| held.key);
        self.commands.store(StoreUpdate::NextRecoveryKey).await?;
        let mut changes = status.subscribe(Topic::SHOWN);
        loop {
            changes.next().await;
            match recovery() {
                Some(held) if held.next_key.is_some() => {}
                Some(held) if held.registration.is_some() && Some(&held.key) != old_key.as_ref() => {
                    return Ok("the cluster holds a new recovery key".to_owned());
                }
                _ => {
                    let cause = "the new recovery key was lost before the cluster was seen to hold it";
                    return Err(Problem::new(
                        Reason::RecoveryUnavailable,
                        cause,
                        "see `keylet status`, and try again",
                    ));
                }
            }
            let mut problems = status.other_problems().into_iter();
            if let Some(problem) = problems.find(|problem| problem.reason == Reason::RecoveryUnavailable) {
                progress.waiting(problem);
            }
        }
    }
}
