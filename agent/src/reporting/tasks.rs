//! The tasks that follow each check-in: reading the cluster's CAs and addresses and the box's labels, and keeping recovery set up.

use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::api::endpoints::PublishedEndpoints;
use keylet_kube::api::{Client, record};
use keylet_kube::identity::Identity;
use keylet_kube::pki::KeyStore;
use keylet_kube::problem::Reason;
use keylet_kube::retry::Retry;
use keylet_kube::warnings::{WarningSlot, Warnings};
use smol::channel::Sender;

use super::check_in::CheckInOutcome;
use super::errors::{TaskError, allow_no_record, request_failed};
use super::recovery::RecoverySetup;
use super::trust::CaUpdater;
use crate::manager::{CommandSender, StoreUpdate, Trigger};
use crate::settings::{BoxLabels, Settings};
use crate::status::IdentityStatus;
use crate::store::RecoveryCredentials;
use crate::system::System;

/// Runs the CA update, the reading of labels and the recovery set-up after each check-in, and retries them when they fail.
pub(super) struct CheckInTasks {
    cas: CaUpdater,
    /// Leads to the [`ServerUpdater`](super::servers::ServerUpdater).
    endpoints: Sender<PublishedEndpoints>,
    recovery: RecoverySetup,
    ca_warning: Rc<WarningSlot>,
    labels_warning: Rc<WarningSlot>,
    recovery_warning: Rc<WarningSlot>,
    check: Trigger,
    retry: Retry,
    /// Until then a check-in does not start them, because the server has failed. Each new error is reported by a
    /// check-in, so the two would otherwise set each other off.
    backs_off_until: BootTime,
    /// Whether a key to replace the recovery key was waiting at the last call.
    had_next_key: bool,
    /// [`Settings::label_keys`] at the last call.
    label_keys: Option<Vec<String>>,
    last_full_read: Option<FullRead>,
}

/// A run that read the CAs, the recovery token and the box's record, and found all in order.
///
/// Until it is out of date, a check-in only asks whether `keylet-trust` has changed.
struct FullRead {
    valid_until: BootTime,
    /// The rest is from the [`IdentityStatus`] of that run.
    key_store: Option<KeyStore>,
    recovery: Option<RecoveryCredentials>,
    replacements: u32,
}

impl CheckInTasks {
    pub fn new(
        system: &System,
        warnings: &Warnings,
        (commands, check): (CommandSender, Trigger),
        endpoints: Sender<PublishedEndpoints>,
    ) -> Self {
        Self {
            endpoints,
            cas: CaUpdater::new(system, commands.clone()),
            recovery: RecoverySetup { system: system.clone(), commands },
            ca_warning: warnings.register(),
            labels_warning: warnings.register(),
            recovery_warning: warnings.register(),
            check,
            retry: Retry::new(system.clock(), limits::RETRY_FIRST, limits::RETRY_MAX),
            backs_off_until: BootTime(0),
            had_next_key: false,
            label_keys: None,
            last_full_read: None,
        }
    }

    /// Makes the next run read everything, since the box has been out of touch with the cluster or refused by it.
    pub fn forget_last_read(&mut self) {
        self.last_full_read = None;
    }

    /// Whether the next run starts with asking for the version of `keylet-trust`, which is all it reads if that is unchanged.
    pub fn is_up_to_date(&self, own: &IdentityStatus, now: BootTime) -> bool {
        self.last_full_read.as_ref().is_some_and(|read| {
            now < read.valid_until
                && read.key_store == own.key_store()
                && read.recovery == own.recovery
                && read.replacements == own.replacements
        })
    }

    /// Runs them after a check-in or when a retry is due, and returns when the next retry is.
    pub async fn run_due(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        own: &IdentityStatus,
        settings: &Settings,
        check_in: &CheckInOutcome,
    ) -> Option<BootTime> {
        let Some(interval) = settings.check_in else {
            self.ca_warning.set(None);
            self.labels_warning.set(None);
            self.recovery_warning.set(None);
            return None;
        };
        if check_in.has_failed {
            self.forget_last_read();
        }
        // Someone is waiting for `keylet rotate --recovery-key`.
        let has_next_key = own.recovery.as_ref().is_some_and(|recovery| recovery.next_key.is_some());
        let has_new_key = !std::mem::replace(&mut self.had_next_key, has_next_key) && has_next_key;
        let has_new_labels = self
            .label_keys
            .replace(settings.label_keys.clone())
            .is_some_and(|old| old != settings.label_keys);
        let now = client.clock().now().boot;
        let follows_check_in = check_in.was_answered && now >= self.backs_off_until;
        if !follows_check_in
            && !has_new_key
            && !has_new_labels
            && self.retry.due().is_none_or(|due| now < due)
        {
            return self.retry.due();
        }
        let is_unchanged = self.is_up_to_date(own, now) && Box::pin(self.cas.is_unchanged(client)).await;
        let cas = Box::pin(async {
            if !is_unchanged {
                self.cas.read(client, interval).await?;
            }
            self.cas.adopt(client, own).await
        });
        let cas = cas.await;
        if let Some(published) = self.cas.endpoints() {
            let _ = self.endpoints.force_send(published);
        }
        let (mut labels, mut recovery) = (Ok(()), Ok(()));
        if !settings.label_keys.is_empty() && !check_in.lacks_record {
            labels = Box::pin(self.read_labels(client, identity, own, &settings.label_keys)).await;
        }
        if !is_unchanged {
            self.last_full_read = None;
            if !self.cas.is_stock_cluster() && !check_in.lacks_record {
                recovery = Box::pin(self.recovery.ensure(client, identity, own)).await;
                self.last_full_read = (recovery.is_ok() && self.cas.has_version()).then(|| FullRead {
                    valid_until: now
                        + (interval * limits::CHECK_INS_PER_FULL_READ).min(limits::FULL_READ_MAX),
                    key_store: own.key_store(),
                    recovery: own.recovery.clone(),
                    replacements: own.replacements,
                });
            }
        }
        if [&cas, &labels, &recovery]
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
                labels,
                &self.labels_warning,
                client,
                (Reason::CheckInFailed, "read this box's labels"),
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
        // No task is urgent, so the delay grows to that between check-ins.
        self.retry.set_max_delay(interval.max(limits::RETRY_FIRST));
        match pauses.into_iter().flatten().max() {
            Some(pause) => self.retry.failed(Some(pause)),
            None => self.retry.succeeded(),
        }
        self.retry.due()
    }

    /// Has the manager store the box's labels with these `keys`, if they have changed.
    async fn read_labels(
        &self,
        client: &mut Client,
        identity: &Identity,
        own: &IdentityStatus,
        keys: &[String],
    ) -> Result<(), TaskError> {
        let values = match record::labels(client, &identity.name, keys).await? {
            Some(values) => values,
            None => allow_no_record(identity).map(|()| vec![None; keys.len()])?,
        };
        let labels: BoxLabels = keys.iter().cloned().zip(values).collect();
        if !labels.iter().all(|label| own.labels.contains(label)) {
            self.recovery.commands.store(StoreUpdate::Labels(labels)).await?;
        }
        Ok(())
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
