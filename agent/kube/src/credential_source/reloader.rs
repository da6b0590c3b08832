//! Keeping a [`CredentialSource`] in step with a kubeconfig and all that it names.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::PathBuf;

use keylet_core::limits;
use keylet_platform::disk::RealDisk;
use keylet_platform::watch::Watcher;
use smol::channel::Receiver;
use smol::future::FutureExt;

use super::CredentialSource;
use crate::kubeconfig::{ClientConfig, KubeconfigError, KubeconfigSource};
use crate::problem::{Problem, Reason};
use crate::transport::Trust;
use crate::warnings::WarningSlot;

pub struct KubeconfigReloader {
    source: KubeconfigSource,
    watcher: Watcher,
    touched: Vec<PathBuf>,
    /// How many of the source's files the set in use came from.
    filled_files: usize,
    complaint: WarningSlot,
}

/// With the number of files that it came from.
type Reading = Result<(ClientConfig, usize), KubeconfigError>;

impl KubeconfigReloader {
    /// Reads `source` for the first time. A file that is not there yet is waited for; a wrong one is an error.
    pub async fn start(source: KubeconfigSource, supply: &CredentialSource) -> Result<Self, Problem> {
        let watcher = Watcher::new(limits::POLL_INTERVAL, limits::WRITE_SETTLE);
        let mut follower =
            Self { source, watcher, touched: Vec::new(), filled_files: 0, complaint: WarningSlot::default() };
        match follower.read().await {
            Err(KubeconfigError::Unreadable { cause, file }) if cause.kind() != ErrorKind::NotFound => {
                return Err(KubeconfigError::Unreadable { cause, file }.into());
            }
            read @ (Ok(_) | Err(KubeconfigError::Missing(_) | KubeconfigError::Unreadable { .. })) => {
                follower.apply(read, supply)
            }
            Err(error) => return Err(error.into()),
        }
        Ok(follower)
    }

    /// Reads again at each hint from the files, from `reloads`, or from a request that failed.
    pub async fn run(mut self, supply: &CredentialSource, reloads: Receiver<()>) -> Infallible {
        loop {
            let file = async {
                self.watcher.changed().await;
                None
            };
            let signal = async {
                let _ = reloads.recv().await;
                // A file that has gone is then meant to have.
                self.filled_files = 0;
                None
            };
            let doubt = file.or(signal).or(supply.next_reload_request()).await;
            let read = self.read().await;
            // What was read may be half of a write, or one file of two. The hint for the rest is queued.
            if !self.watcher.is_mid_write() && (read.is_ok() || !self.watcher.has_unreported_change()) {
                self.apply(read, supply);
            }
            drop(doubt);
        }
    }

    async fn read(&mut self) -> Reading {
        let mut attempts = 0;
        loop {
            self.watcher.follow(&self.touched);
            let (source, mut touched) = (self.source.clone(), Vec::new());
            let (read, touched) = smol::unblock(move || {
                let config = source.open(&RealDisk, &mut touched);
                (config.and_then(|mut config| Ok((config.access()?, config.filled_files))), touched)
            })
            .await;
            attempts += 1;
            // A file that names new files is read again once those are followed too.
            if std::mem::replace(&mut self.touched, touched) == self.touched
                || attempts == limits::FOLLOW_ATTEMPTS
            {
                return read;
            }
        }
    }

    fn apply(&mut self, read: Reading, supply: &CredentialSource) {
        let before = supply.access().ok();
        let read = read.map_err(Problem::from).and_then(|(access, filled_files)| {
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
            Ok(access)
        });
        self.complaint.set(read.as_ref().err().cloned());
        match read {
            Ok(access) => {
                let (server, is_unverified) =
                    (access.endpoint.server.clone(), access.endpoint.trust == Trust::SkipVerify);
                if supply.set(Ok(access)) {
                    log::info!("using {} for {server}", self.source);
                    if is_unverified {
                        log::warn!(
                            "INSECURE: insecure-skip-tls-verify is set, so whoever answers for {server} gets the credential"
                        );
                    }
                }
            }
            Err(problem) if before.is_none() => drop(supply.set(Err(problem))),
            Err(_) => {}
        }
    }
}
