//! Runs a rollout command: connects, repeats it after a conflict, and polls for `--wait`.

use keylet_core::limits;
use keylet_core::limits::rollout::{CONFLICT_ATTEMPTS, POLL_FIRST, POLL_MAX};
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::problem::Problem;
use keylet_kube::retry::Retry;
use keylet_kube::transport::Dialer;
use keylet_kube::transport::url::ServerUrl;
use smol::future::FutureExt;

use super::roster::Roster;
use super::stored::to_problem;
use super::verdict::Verdict;
use crate::abbreviate;
use crate::{AdminClient, AdminError};

/// The cluster that a rollout command acts on.
pub struct Target<'a> {
    pub kubeconfig: KubeconfigSource,
    /// If not empty, this replaces the stored [`Roster`] before the command runs.
    pub new_roster: &'a [ServerUrl],
}

/// Logs progress messages, but not the same one twice in a row.
#[derive(Default)]
pub struct ProgressLog {
    last_message: String,
}

impl Target<'_> {
    /// Runs `command`, and starts it over if another writer changes an object that it has read.
    pub fn run<T>(
        &self,
        command: impl AsyncFn(&mut AdminClient) -> Result<T, AdminError>,
    ) -> Result<T, Problem> {
        let (mut client, mut attempts) = (self.connect()?, 1);
        loop {
            match smol::block_on(command(&mut client).boxed_local()) {
                Err(AdminError::Api(error)) if error.is_status(409) && attempts < CONFLICT_ATTEMPTS => {
                    attempts += 1
                }
                result => return result.map_err(|error| to_problem(error, &client)),
            }
            smol::block_on(client.clock().sleep(limits::RETRY_MIN));
        }
    }

    /// Runs `status` until its verdict is safe, or until it fails in a way that waiting cannot mend.
    pub fn wait_until_safe<T: AsRef<Verdict>>(
        mut self,
        status: impl AsyncFn(&mut AdminClient) -> Result<T, AdminError>,
    ) -> Result<T, Problem> {
        let mut retry = Retry::new(&Dialer::default().clock, POLL_FIRST, POLL_MAX);
        let mut progress = ProgressLog::default();
        loop {
            match self.run(&status) {
                Ok(report) if report.as_ref().safe => return Ok(report),
                Ok(report) => {
                    self.new_roster = &[];
                    progress.log(format!("waiting for {}", abbreviate(&report.as_ref().waiting_for)));
                }
                Err(problem) if problem.reason.may_pass() => progress.log(problem.message),
                Err(problem) => return Err(problem),
            }
            smol::block_on(retry.back_off(None));
        }
    }

    /// Reads the kubeconfig each time, since its CAs and credential change in the course of a rollout.
    fn connect(&self) -> Result<AdminClient, Problem> {
        let mut client = AdminClient::connect_blocking(&self.kubeconfig)?;
        if !self.new_roster.is_empty() {
            let stored = smol::block_on(Box::pin(Roster::store(&mut client, self.new_roster)));
            stored.map_err(|error| to_problem(error, &client))?;
        }
        Ok(client)
    }
}

impl ProgressLog {
    pub fn log(&mut self, message: String) {
        if message != self.last_message {
            log::info!("{message}");
        }
        self.last_message = message;
    }
}
