//! Reloads a [`CredentialSource`] when its kubeconfig, or a file that the kubeconfig names, changes.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use keylet_core::limits;
use keylet_platform::deadline_disk::DeadlineDisk;
use keylet_platform::disk::{Disk, RealDisk};
use keylet_platform::reserve::Priority;
use keylet_platform::thread;
use keylet_platform::watch::Watcher;
use smol::channel::Receiver;
use smol::future::FutureExt;

use super::CredentialSource;
use crate::kubeconfig::{ClientConfig, KubeconfigError, KubeconfigSource};
use crate::problem::{Problem, Reason};
use crate::transport::Trust;
use crate::warnings::WarningSlot;

/// The task that watches a kubeconfig and its files, and updates a [`CredentialSource`].
pub struct KubeconfigReloader {
    source: KubeconfigSource,
    watcher: Watcher,
    /// The files that the last load looked at. These are watched.
    touched: Vec<PathBuf>,
    /// How many non-empty kubeconfig files the configuration in use came from.
    filled_files: usize,
    warning: WarningSlot,
}

/// A configuration, the number of non-empty files that it came from, and their names.
type LoadResult = Result<(ClientConfig, usize, String), KubeconfigError>;

impl KubeconfigReloader {
    /// Reads `source` for the first time.
    /// A file that is not there yet is waited for; a wrong one is an error.
    pub async fn start(source: KubeconfigSource, credentials: &CredentialSource) -> Result<Self, Problem> {
        let watcher = Watcher::new(limits::POLL_INTERVAL, limits::WRITE_SETTLE);
        let mut reloader =
            Self { source, watcher, touched: Vec::new(), filled_files: 0, warning: WarningSlot::default() };
        match reloader.read(Arc::new(RealDisk)).await {
            Err(KubeconfigError::Unreadable { cause, file }) if cause.kind() != ErrorKind::NotFound => {
                return Err(KubeconfigError::Unreadable { cause, file }.into());
            }
            read @ (Ok(_) | Err(KubeconfigError::Missing(_) | KubeconfigError::Unreadable { .. })) => {
                reloader.apply(read, credentials)
            }
            Err(error) => return Err(error.into()),
        }
        Ok(reloader)
    }

    /// Reloads whenever a file changes, `reloads` has a message, or a request has failed.
    pub async fn run(mut self, credentials: &CredentialSource, reloads: Receiver<()>) -> Infallible {
        loop {
            let file = async {
                self.watcher.changed().await;
                None
            };
            let signal = async {
                let _ = reloads.recv().await;
                // An explicit reload confirms that any missing file was removed on purpose.
                self.filled_files = 0;
                None
            };
            let reload_request = file.or(signal).or(credentials.next_reload_request()).await;
            let read = self.read(Arc::new(DeadlineDisk::default())).await;
            // What was read may be half of a write, or one file of two. Another change event then follows.
            if !self.watcher.is_mid_write() && (read.is_ok() || !self.watcher.has_unreported_change()) {
                self.apply(read, credentials);
            }
            drop(reload_request);
        }
    }

    async fn read(&mut self, disk: Arc<dyn Disk>) -> LoadResult {
        let mut attempts = 0;
        loop {
            self.watcher.follow(&self.touched);
            let (source, disk, mut touched) = (self.source.clone(), disk.clone(), Vec::new());
            let (read, touched) = thread::unblock(Priority::Command, move || {
                let config = source.open(&*disk, &mut touched);
                (
                    config.and_then(|mut config| Ok((config.access()?, config.filled_files, config.name))),
                    touched,
                )
            })
            .await;
            attempts += 1;
            // A file that names new files is read again once those are watched too.
            if std::mem::replace(&mut self.touched, touched) == self.touched
                || attempts == limits::FOLLOW_ATTEMPTS
            {
                return read;
            }
        }
    }

    fn apply(&mut self, read: LoadResult, credentials: &CredentialSource) {
        let before = credentials.access().ok();
        let read = read.map_err(Problem::from).and_then(|(access, filled_files, name)| {
            // kubectl writes the users last, so this is what a file that was cut short looks like.
            if access.login.is_anonymous()
                && before.as_ref().is_some_and(|before| !before.login.is_anonymous())
            {
                let cause = format_args!("{} no longer holds a credential", self.source);
                return Err(Problem::new(
                    Reason::BadCredentialFile,
                    cause,
                    "correct it, or restart keylet to go on without one",
                ));
            }
            // While one file of a list is being replaced, the next one's context takes its place.
            if filled_files < self.filled_files
                && before.as_ref().is_some_and(|before| !before.is_same_user(&access))
            {
                let cause = format_args!(
                    "a file of {} is empty or gone, and the rest name another server or user",
                    self.source
                );
                return Err(Problem::new(
                    Reason::BadCredentialFile,
                    cause,
                    "bring it back, or send SIGHUP to go on without it",
                ));
            }
            self.filled_files = filled_files;
            Ok((access, name))
        });
        self.warning.set(read.as_ref().err().cloned());
        match read {
            Ok((access, name)) => {
                let (server, is_unverified) =
                    (access.endpoint.server.clone(), access.endpoint.trust == Trust::SkipVerify);
                if credentials.set(Ok(access)) {
                    log::info!("using {name} for {server}");
                    if is_unverified {
                        log::warn!(
                            "INSECURE: insecure-skip-tls-verify is set, so whoever answers for {server} gets the credential"
                        );
                    }
                }
            }
            Err(problem) if before.is_none() => drop(credentials.set(Err(problem))),
            Err(_) => {}
        }
    }
}
