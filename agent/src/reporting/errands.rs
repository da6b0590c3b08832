//! What a box fetches when it checks in: the cluster's CAs, and the means to recover.

use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_core::reporting::ReportSchedule;
use keylet_core::time::BootTime;
use keylet_kube::api::{ApiError, Client};
use keylet_kube::identity::Identity;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::warnings::WarningSlot;

use super::trust::Follower;
use super::{complaint, recovery};
use crate::daemon::Handle;
use crate::daemon::report::IdentityStatus;

/// Why an errand is not done.
pub enum Setback {
    Api(ApiError),
    /// It has been started.
    Again,
    /// It may be done soon.
    Waiting(Problem),
    /// Nothing will change before the next check-in.
    Refused(Problem),
}

pub struct CheckInTasks<'a> {
    handle: &'a Handle,
    dialer: &'a Dialer,
    follower: Follower,
    /// Set while something is to be tried again before the next check-in.
    retry: Option<ReportSchedule>,
    complaints: [Rc<WarningSlot>; 2],
    had_next_key: bool,
}

impl<'a> CheckInTasks<'a> {
    pub fn new(handle: &'a Handle, dialer: &'a Dialer) -> Self {
        let complaints = [(); 2].map(|()| handle.board.complaints.register());
        Self { handle, dialer, follower: Follower::default(), retry: None, complaints, had_next_key: false }
    }

    /// Runs them after a check-in or when a retry is due, and returns when to be called again.
    pub async fn act(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        report: &IdentityStatus,
        every: Option<Duration>,
        has_checked_in: bool,
    ) -> Option<BootTime> {
        let Some(every) = every else {
            self.complaints.iter().for_each(|complaint| complaint.set(None));
            return None;
        };
        let has_next_key = report.recovery.as_ref().is_some_and(|recovery| recovery.next_key.is_some());
        let is_asked = !std::mem::replace(&mut self.had_next_key, has_next_key) && has_next_key;
        let due = self.retry.as_ref().map(ReportSchedule::due);
        if !has_checked_in && !is_asked && due.is_none_or(|due| due > self.dialer.clock.now().boot) {
            return due;
        }
        let means = (self.handle, self.dialer);
        let trust = Box::pin(self.follower.look(means, client, report, every)).await;
        let recovery = match self.follower.is_stock_cluster {
            true => Ok(()),
            false => Box::pin(recovery::provide(means, client, identity, report)).await,
        };
        let mut must_retry = false;
        for (result, (shown, (reason, doing))) in
            [trust, recovery].into_iter().zip(self.complaints.iter().zip([
                (Reason::TrustNotAdopted, "read the cluster's CAs"),
                (Reason::RecoveryUnavailable, "provide for recovery"),
            ]))
        {
            must_retry |= !matches!(result, Ok(()) | Err(Setback::Refused(_)));
            shown.set(match result {
                Ok(()) | Err(Setback::Again) => None,
                Err(Setback::Waiting(problem) | Setback::Refused(problem)) => Some(problem),
                Err(Setback::Api(error)) => complaint(self.handle, client, &error, reason, doing),
            });
        }
        self.retry = must_retry.then(|| {
            let mut pace =
                self.retry.take().unwrap_or_else(|| ReportSchedule::new(keylet_kube::clock::seed()));
            // Neither is urgent, so the pause grows to that of the check-ins.
            pace.failed(
                self.dialer.clock.now().boot,
                Failure::Network,
                every.max(limits::RETRY_FIRST),
                every,
            );
            pace
        });
        self.retry.as_ref().map(ReportSchedule::due)
    }
}

impl From<ApiError> for Setback {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

/// The agent could not store what was fetched.
impl From<Problem> for Setback {
    fn from(problem: Problem) -> Self {
        if problem.reason == Reason::Busy { Self::Again } else { Self::Waiting(problem) }
    }
}
