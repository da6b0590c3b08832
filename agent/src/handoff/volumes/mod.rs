//! Keeping the keys of a Secret or a ConfigMap as files, as a kubelet does for a pod's volume.
//!
//! This file decides when to look at the object. `update` gets it if it has changed, and `files` writes it.

mod files;
mod update;

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::api::list_watch::EventType;
use keylet_kube::api::volume::{self, Source};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::warnings::{WarningSlot, Warnings};
use smol::channel;
use smol::future::FutureExt;

use self::update::{UpdateError, VolumeUpdater};
use super::identity::requester;
use super::output_dir;
use crate::manager::Trigger;
use crate::settings::{Refresh, Volume};
use crate::status::{SharedStatus, Subscription, Topic, VolumePublisher};
use crate::system::System;

/// The task of one entry of `volumes`.
struct VolumeTask<'a> {
    entry: &'a Volume,
    updater: VolumeUpdater<'a>,
    status: &'a SharedStatus,
    changes: Subscription,
    /// Fired when the server may be down, so that the identity manager fails over.
    check: &'a Trigger,
    warning: Rc<WarningSlot>,
    retry: Retry,
    /// The resourceVersion from which the next watch goes on. Empty if it must start afresh.
    resume_from: String,
    /// Whether a request has failed, or the identity has changed, since the last watch that reached its end.
    was_interrupted: bool,
    /// How long the next watch lasts. It starts short, so that a link which drops connections silently is soon noticed.
    watch_span: Duration,
}

/// Keeps the files of `entry` those of `source`, for ever.
pub async fn run(
    (entry, source): (&Volume, &Source),
    system: &System,
    (status, publisher): (&SharedStatus, VolumePublisher),
    check: &Trigger,
    warnings: &Warnings,
) -> Infallible {
    let ((hook_due, due), output) = (channel::bounded(1), &entry.output);
    let task = VolumeTask {
        updater: VolumeUpdater { output, source, system, publisher: &publisher, hook_due, same_as: None },
        changes: status.subscribe(&[Topic::Identity, Topic::Extras, Topic::Settings, Topic::Network]),
        warning: warnings.register(),
        retry: Retry::new(system.clock(), limits::RETRY_FIRST, limits::RETRY_MAX),
        resume_from: String::new(),
        was_interrupted: false,
        watch_span: limits::WATCH_FIRST,
        entry,
        status,
        check,
    };
    let on_end = |state| publisher.update(&|report| report.hook = Some(state));
    task.run().or(output_dir::hook(output).run(due, warnings.register(), system, &on_end)).await
}

impl VolumeTask<'_> {
    async fn run(mut self) -> Infallible {
        let (system, publisher) = (self.updater.system, self.updater.publisher);
        self.updater.resume().await;
        let (mut due, mut kept): (_, Option<Client>) = (Some(BootTime(0)), None);
        loop {
            let config = self.wait_until(due).await;
            kept.take_if(|client| !is_for(client, &config));
            let own = kept.get_or_insert_with(|| {
                Client::new(&system.dialer, config.endpoint.clone(), config.login.credential.clone())
            });
            let shared = publisher.take_check_in_client();
            let mut locked = match &shared {
                Some(shared) => Some(shared.lock().await).filter(|client| is_for(client, &config)),
                None => None,
            };
            let client = locked.as_deref_mut().unwrap_or(own);
            let (started, span) = (system.clock().now().boot, self.watch_span);
            let result = match self.entry.refresh {
                Refresh::Watch => Box::pin(self.watch(client, &config)).await,
                _ => self.update(client, None).await,
            };
            drop(locked);
            let (now, interval) = (system.clock().now().boot, self.interval());
            self.retry.set_max_delay(interval.unwrap_or(limits::RETRY_MAX).max(limits::RETRY_FIRST));
            due = match (result, self.entry.refresh) {
                (Err(error), _) => self.failed(&error, &config),
                // A server that ends every watch at once is not asked again at once.
                (Ok(()), Refresh::Watch) if now < started + span / 2 => {
                    self.retry.failed(None);
                    self.retry.due()
                }
                (Ok(()), refresh) => {
                    self.retry.succeeded();
                    let follows_check_ins =
                        refresh == Refresh::AtCheckIn && self.status.settings().check_in.is_some();
                    Some(now + interval.unwrap_or_default()).filter(|_| !follows_check_ins)
                }
            };
            kept.take_if(|_| due.is_none_or(|due| due > now + limits::CONNECTION_IDLE));
        }
    }

    /// The time between two looks at the object. `None` if it is watched.
    fn interval(&self) -> Option<Duration> {
        match self.entry.refresh {
            Refresh::Watch => None,
            Refresh::Every(interval) => Some(interval),
            Refresh::AtCheckIn => {
                self.status.settings().check_in.or(Some(limits::volumes::REFRESH_WITHOUT_CHECK_INS))
            }
        }
    }

    /// Waits for `due` or a check-in, and for an identity to read with. A network that returns ends a back-off.
    async fn wait_until(&mut self, mut due: Option<BootTime>) -> ClientConfig {
        let (system, publisher) = (self.updater.system, self.updater.publisher);
        loop {
            // No check-in will come if they have been turned off meanwhile.
            due = due.or(Some(BootTime(0)).filter(|_| self.status.settings().check_in.is_none()));
            let config = requester(self.entry.reader_dir.as_deref(), system, self.status);
            let (is_due, has_identity) =
                (due.is_some_and(|due| due <= system.clock().now().boot), config.is_some());
            match config {
                Some(config) if is_due || publisher.has_check_in_client() => return config,
                Some(_) => {}
                None => due = publisher.take_check_in_client().map(|_| BootTime(0)).or(due),
            }
            let changed = async { self.changes.next().await == Topic::Network };
            let timer = async {
                system.clock().sleep_until(due.filter(|_| has_identity)).or(publisher.check_in()).await;
                false
            };
            if changed.or(timer).await && self.retry.due().is_some() {
                self.retry.retry_within(limits::RETRY_MIN);
                due = self.retry.due();
            }
        }
    }

    async fn update(&mut self, client: &mut Client, latest: Option<String>) -> Result<(), UpdateError> {
        Box::pin(self.updater.update(client, latest)).await?;
        self.warning.set(None);
        Ok(())
    }

    /// Follows one watch to its end, or until the box has another certificate or server than `config`.
    async fn watch(&mut self, client: &mut Client, config: &ClientConfig) -> Result<(), UpdateError> {
        let (system, source) = (self.updater.system, self.updater.source);
        let span = std::mem::replace(&mut self.watch_span, limits::WATCH_FIRST);
        // No event would say that the object is missing, or repeat one whose update has failed.
        if self.resume_from.is_empty() || self.warning.is_set() {
            match self.update(client, None).await {
                Err(UpdateError::Api(error)) if error.is_status(404) => self.warn(&error, config),
                updated => updated?,
            }
        }
        let (mut watch, clock) = (source.watch(client, &self.resume_from, span).await?, system.clock());
        let (end, meter) = (clock.now().boot + span, watch.meter.clone());
        loop {
            let overdue = async {
                clock.sleep_until(Some(end)).await;
                Err(ApiError::Silence(span + meter.stalled(clock, limits::WATCH_SLACK).await))
            };
            let outdated = async {
                while requester(self.entry.reader_dir.as_deref(), system, self.status).as_ref()
                    == Some(config)
                {
                    self.changes.next().await;
                }
                self.retry.succeeded();
                self.was_interrupted = true;
                Ok(None)
            };
            let Some((kind, version)) = volume::next_event(&mut watch).or(overdue).or(outdated).await? else {
                self.watch_span = (span * 2).min(limits::WATCH_MAX);
                // etcd may have been restored meanwhile. A server takes a version from its future, and sends nothing.
                if std::mem::take(&mut self.was_interrupted) {
                    self.resume_from.clear();
                }
                return Ok(());
            };
            match kind {
                EventType::Added | EventType::Modified => {
                    // The watch has this connection to itself.
                    let mut second =
                        Client::new(&system.dialer, config.endpoint.clone(), config.login.credential.clone());
                    self.update(&mut second, Some(version.clone())).await?;
                }
                EventType::Deleted => self.warning.set(Some(self.problem(&"it has been deleted", CREATE_IT))),
                EventType::Bookmark => {}
                // It is nearly always 410: the version is too old.
                EventType::Error => {
                    self.resume_from.clear();
                    return Ok(());
                }
            }
            self.resume_from = version;
        }
    }

    /// Shows `error`, and returns when to try again.
    fn failed(&mut self, error: &UpdateError, config: &ClientConfig) -> Option<BootTime> {
        self.was_interrupted = true;
        match error {
            UpdateError::Directory(cause) | UpdateError::Write(cause) => {
                self.warning.set(Some(output_dir::cannot_write(&self.entry.output, cause)));
                if let UpdateError::Write(_) = error {
                    self.retry.set_max_delay(limits::volumes::WRITE_RETRY_MAX);
                }
                self.retry.failed(None);
            }
            UpdateError::Api(error) => {
                // One lost connection is no fault.
                if !error.failure().is_worth_another_server() {
                    self.warn(error, config);
                } else if self.retry.due().is_some() {
                    self.check.fire();
                    self.warn(error, config);
                }
                self.resume_from.retain(|_| !error.is_status(410));
                self.retry.failed(error.retry_after());
            }
        }
        self.retry.due()
    }

    fn warn(&self, error: &ApiError, config: &ClientConfig) {
        let general = error.to_problem(&config.endpoint.server);
        self.warning.set(Some(match error {
            ApiError::Status { code: 404, .. } => self.problem(&"it does not exist", CREATE_IT),
            ApiError::Status { code: 403, .. } => self.problem(
                &"this box may not read it (403)",
                "unless the box is retired, grant it with `keylet controller --grant`, or with a Role that allows get and watch",
            ),
            ApiError::Json(_) => self.problem(&general.message, "check that it has at most 1024 keys, and that no gateway changes replies"),
            _ => self.problem(&general.message, &general.remedy),
        }));
    }

    fn problem(&self, cause: &dyn std::fmt::Display, remedy: &str) -> Problem {
        let (dir, source) = (self.entry.output.dir.display(), self.updater.source);
        Problem::new(
            Reason::VolumeFailed,
            format_args!("{dir} is not updated from {source}: {cause}"),
            remedy,
        )
    }
}

const CREATE_IT: &str = "create it, or correct its name in `volumes`; any files stay as they are meanwhile";

fn is_for(client: &Client, config: &ClientConfig) -> bool {
    client.endpoint == config.endpoint && client.credential == config.login.credential
}
