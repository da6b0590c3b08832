//! Answering the command line's requests, whether they come over the control socket or from this process.

use keylet_core::protocol::State;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::ProxyVariables;

use super::commands::{Command, CommandSender};
use super::updates::StoreUpdate;
use crate::control::{Answer, DaemonEnvironment, Request};
use crate::progress::ProgressSender;
use crate::status::{ReportBuilder, Topic};

/// Answers a [`Request`] by sending commands to the identity manager and watching the status for their effect.
#[derive(Clone)]
pub struct RequestHandler {
    pub reports: ReportBuilder,
    pub commands: CommandSender,
}

impl RequestHandler {
    /// Returns when the request has succeeded or failed for good.
    pub async fn handle(&self, request: Request, progress: &ProgressSender) -> Result<Answer, Problem> {
        let line = match request {
            Request::Status { wait } => return Ok(Answer::Status(Box::new(self.reports.build(wait).await?))),
            Request::Environment => {
                let (proxy, credentials) =
                    (ProxyVariables::get().clone(), std::env::var("CREDENTIALS_DIRECTORY").ok());
                return Ok(Answer::Environment(DaemonEnvironment { proxy, credentials }));
            }
            Request::Rotate => self.rotate(progress).await,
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

    async fn rotate_recovery_key(&self, progress: &ProgressSender) -> Result<String, Problem> {
        let status = &self.reports.status;
        if !self.reports.is_daemon || status.settings().check_in.is_none() {
            let cause = "a recovery key is registered at a check-in, and this box is making none";
            return Err(Problem::new(Reason::NotRunning, cause, "start keylet, with `checkIn` on"));
        }
        self.commands.store(StoreUpdate::NextRecoveryKey).await?;
        let mut changes = status.subscribe(Topic::SHOWN);
        while status
            .identity()
            .is_some_and(|own| own.recovery.as_ref().is_some_and(|held| held.next_key.is_some()))
        {
            changes.next().await;
            let mut problems = status.other_problems().into_iter();
            if let Some(problem) = problems.find(|problem| problem.reason == Reason::RecoveryUnavailable) {
                progress.waiting(problem);
            }
        }
        Ok("the cluster holds a new recovery key".to_owned())
    }
}
