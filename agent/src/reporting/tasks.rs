//! The tasks that follow each check-in: adopting the cluster's CAs, and keeping recovery set up.

use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::api::Client;
use keylet_kube::identity::Identity;
use keylet_kube::problem::Reason;
use keylet_kube::retry::Retry;
use keylet_kube::warnings::{WarningSlot, Warnings};

use super::errors::{TaskError, request_failed};
use super::recovery::RecoverySetup;
use super::trust::CaUpdater;
use crate::manager::{CommandSender, Trigger};
use crate::status::IdentityStatus;
use crate::system::System;

/// Runs the CA update and the recovery set-up after each check-in, and retries them when they fail.
pub(super) struct CheckInTasks {
    cas: CaUpdater,
    recovery: RecoverySetup,
    ca_warning: Rc<WarningSlot>,
    recovery_warning: Rc<WarningSlot>,
    check: Trigger,
    retry: Retry,
    /// Until then a check-in does not start them, because the server has failed. Each new error is reported by a
    /// check-in, so the two would otherwise set each other off.
    backs_off_until: BootTime,
    /// Whether a key to replace the recovery key was waiting at the last call.
    had_next_key: bool,
}

impl CheckInTasks {
    pub fn new(system: &System, warnings: &Warnings, (commands, check): (CommandSender, Trigger)) -> Self {
        Self {
            cas: CaUpdater::new(system, commands.clone()),
            recovery: RecoverySetup { system: system.clone(), commands },
            ca_warning: warnings.register(),
            recovery_warning: warnings.register(),
            check,
            retry: Retry::new(system.clock(), limits::RETRY_FIRST, limits::RETRY_MAX),
            backs_off_until: BootTime(0),
            had_next_key: false,
        }
    }

    /// Runs both after a check-in or when a retry is due, and returns when the next retry is.
    pub async fn run_due(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        own: &IdentityStatus,
        check_in_interval: Option<Duration>,
        has_checked_in: bool,
    ) -> Option<BootTime> {
        let Some(interval) = check_in_interval else {
            self.ca_warning.set(None);
            self.recovery_warning.set(None);
            return None;
        };
        // Someone is waiting for `keylet rotate --recovery-key`.
        let has_next_key = own.recovery.as_ref().is_some_and(|recovery| recovery.next_key.is_some());
        let has_new_key = !std::mem::replace(&mut self.had_next_key, has_next_key) && has_next_key;
        let now = client.clock().now().boot;
        let follows_check_in = has_checked_in && now >= self.backs_off_until;
        if !follows_check_in && !has_new_key && self.retry.due().is_none_or(|due| now < due) {
            return self.retry.due();
        }
        let cas = Box::pin(self.cas.update(client, own, interval)).await;
        let mut recovery = Ok(());
        if !self.cas.is_stock_cluster() {
            recovery = Box::pin(self.recovery.ensure(client, identity, own)).await;
        }
        if [&cas, &recovery]
            .into_iter()
            .any(|result| result.as_ref().is_err_and(TaskError::is_server_failure))
        {
            self.backs_off_until = now + interval.min(limits::RETRY_MAX);
        }
        let is_unexplained = self.retry.due().is_some() && own.problem.is_none();
        let pauses = [
            self.show(
                cas,
                &self.ca_warning,
                client,
                (Reason::TrustNotAdopted, "read the cluster's CAs"),
                is_unexplained,
            ),
            self.show(
                recovery,
                &self.recovery_warning,
                client,
                (Reason::RecoveryUnavailable, "provide for recovery"),
                is_unexplained,
            ),
        ];
        // Neither task is urgent, so the delay grows to that between check-ins.
        self.retry.set_max_delay(interval.max(limits::RETRY_FIRST));
        match pauses.into_iter().flatten().max() {
            Some(pause) => self.retry.failed(Some(pause)),
            None => self.retry.succeeded(),
        }
        self.retry.due()
    }

    /// Sets `warning` by a task's result. If the task is to be retried, returns the least pause before that.
    fn show(
        &self,
        result: Result<(), TaskError>,
        warning: &WarningSlot,
        client: &Client,
        task: (Reason, &str),
        is_unexplained: bool,
    ) -> Option<Duration> {
        let (problem, pause) = match result {
            Ok(()) => (None, None),
            Err(TaskError::Refused(problem)) => (Some(problem), None),
            Err(TaskError::InProgress) => (None, Some(limits::RETRY_FIRST)),
            Err(TaskError::Transient(problem)) => (Some(problem), Some(limits::RETRY_FIRST)),
            Err(TaskError::Api(error)) => (
                request_failed(&error, client, &self.check, task, is_unexplained),
                error.retry_after().max(Some(limits::RETRY_FIRST)),
            ),
        };
        warning.set(problem);
        pause
    }
}
