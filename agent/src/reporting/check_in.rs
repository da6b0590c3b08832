//! Reporting through the box's Lease, and hearing there of a request to renew.

use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::reporting::ReportSchedule;
use keylet_core::time::BootTime;
use keylet_kube::api::lease::{self, CheckIn, Rotation};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::identity::Identity;
use keylet_kube::problem::Reason;
use keylet_kube::warnings::WarningSlot;

use super::{complaint, reportable};
use crate::daemon::Handle;
use crate::daemon::report::IdentityStatus;
use crate::store::StoredCertificate;

pub struct Reporter<'a> {
    handle: &'a Handle,
    pace: ReportSchedule,
    /// What was last said or tried, without its time, and of which certificates.
    last: Option<(CheckIn, String)>,
    is_failing: bool,
    was_cut_off: bool,
    /// Whether the server has answered a check-in, if only to refuse it. The reader clears it.
    pub was_answered: bool,
    /// The request that has been heard, and when to act on it if that is still to come.
    rotation: Option<(Rotation, Option<BootTime>)>,
    /// The certificate that the box had when it last acted on one.
    renewed_from: Option<StoredCertificate>,
    complaint: Rc<WarningSlot>,
}

impl<'a> Reporter<'a> {
    pub fn new(handle: &'a Handle) -> Self {
        let (pace, complaint) =
            (ReportSchedule::new(keylet_kube::clock::seed()), handle.board.complaints.register());
        Self {
            handle,
            pace,
            last: None,
            is_failing: false,
            was_cut_off: false,
            was_answered: false,
            rotation: None,
            renewed_from: None,
            complaint,
        }
    }

    pub fn network_changed(&mut self) {
        if self.is_failing {
            self.pace.hurry();
        }
    }

    /// The request to renew that has been heard already.
    pub fn known_rotation(&self) -> Option<Rotation> {
        self.rotation.map(|(rotation, _)| rotation)
    }

    /// The Lease has been seen to hold another request than that.
    pub fn rotation_seen(&mut self) {
        self.pace.hurry();
    }

    /// The Lease has been made anew, and has lost the last check-in.
    pub fn lease_lost(&mut self) {
        self.pace.hurry();
    }

    /// Reports if that is due, and returns when to be called again.
    pub async fn act(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        report: &IdentityStatus,
        every: Option<Duration>,
    ) -> Option<BootTime> {
        let clock = &self.handle.board.clock;
        let (Some(every), Some(current)) = (every, &report.current) else {
            (self.last, self.rotation) = (None, None);
            self.complaint.set(None);
            return None;
        };
        let extras = self.handle.board.extras.get().into_iter().filter_map(|(_, extra)| extra.current);
        let serials = extras.chain([current.clone()]).map(|held| held.pair.leaf().serial.clone()).collect();
        let news = Some((self.news(report, current, every), serials));
        // Until the agent has been answered, the time is a guess; and while it is not, it tries for both.
        let is_cut_off = report.last_contact.is_none()
            || report
                .problem
                .as_ref()
                .is_some_and(|problem| self.is_failing && problem.reason == Reason::ServerUnreachable);
        // Once the agent has reached the server again, so can this.
        let is_back = std::mem::replace(&mut self.was_cut_off, is_cut_off) && !is_cut_off;
        if std::mem::replace(&mut self.last, news) != self.last || is_back {
            self.pace.hurry();
        }
        if is_cut_off {
            return None;
        }
        if self.pace.due() <= clock.now().boot {
            let result = self.send(client, identity, report, current).await;
            self.is_failing = result.as_ref().is_err_and(|error| error.failure().is_worth_another_server());
            self.was_answered = !self.is_failing;
            match &result {
                Ok(()) => {
                    self.pace.succeeded(clock.now().boot, every);
                    self.handle.board.last_heard.set(Some(clock.now().boot));
                }
                Err(error) => {
                    self.pace.failed(clock.now().boot, error.failure(), limits::RETRY_MAX.min(every), every)
                }
            }
            let failed = |error| complaint(self.handle, client, &error, Reason::CheckInFailed, "check in");
            self.complaint.set(result.err().and_then(failed));
        }
        if self.rotation.as_mut().and_then(|(_, at)| at.take_if(|at| *at <= clock.now().boot)).is_some() {
            log::info!("renewing, as the cluster's administrator has asked");
            self.renewed_from = Some(current.clone());
            self.handle.renew().await;
        }
        self.rotation.and_then(|(_, at)| at).into_iter().chain([self.pace.due()]).min()
    }

    fn news(&self, report: &IdentityStatus, current: &StoredCertificate, every: Duration) -> CheckIn {
        let others = report.warnings.iter().cloned().chain(self.handle.board.other_problems());
        let mut problems =
            reportable(report).into_iter().chain(others.filter(|other| other.reason.is_worth_reporting()));
        let problem =
            problems.next().map(|problem| format!("{}: {}", problem.reason.name(), problem.message));
        let cas = report.active_endpoint.as_ref().and_then(|active_endpoint| active_endpoint.trust.roots());
        CheckIn {
            at: 0,
            every_seconds: i64::try_from(every.as_secs()).unwrap_or(i64::MAX),
            not_after: current.validity.not_after.seconds(),
            renew_at: report.renew_at.map_or(0, |time| time.seconds()),
            way_back: report.way_back,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            trusts: cas.iter().flat_map(|cas| cas.certificates()).map(|ca| ca.pin.short()).collect(),
            issuer: None,
            other_issuers: Vec::new(),
            recovery_token: report.registration().map(|held| held.token.id().to_owned()),
            problem: problem.map(|text| text.chars().take(limits::MESSAGE_BYTES).collect()),
        }
    }

    async fn send(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        report: &IdentityStatus,
        current: &StoredCertificate,
    ) -> Result<(), ApiError> {
        let (clock, Some((news, _))) = (&self.handle.board.clock, self.last.clone()) else { return Ok(()) };
        // Not part of the news, which is worked out at every heartbeat: this takes a signature check.
        let mut other_issuers = Vec::new();
        for (_, extra) in self.handle.board.extras.get() {
            let pin = extra.other_issuer(report).map(|pin| pin.short());
            other_issuers.extend(pin.filter(|pin| !other_issuers.contains(pin)));
        }
        let issuer = report.issuer().map(|pin| pin.short());
        let news = CheckIn { at: clock.now().cluster.seconds(), issuer, other_issuers, ..news };
        let name = &identity.name;
        let lease = lease::check_in(client, lease::Namespace::of(&identity.kind), name, &news).await?;
        // On a slow link the box's idea of the time lags, so the dates alone could call for a second renewal.
        let has_renewed =
            self.handle.board.report.get().is_some_and(|latest| latest.current != self.renewed_from);
        match lease.rotation {
            Some(rotation)
                if rotation.asked_at <= current.validity.issued_at
                    || (has_renewed && self.rotation == Some((rotation, None))) =>
            {
                self.rotation = None;
                lease::clear_rotation(client, name, &lease).await?;
            }
            // While the renewal that it caused is under way or has been refused, it causes no other.
            Some(rotation)
                if self
                    .rotation
                    .is_some_and(|(known, at)| known == rotation && (at.is_some() || self.has_trouble())) => {
            }
            Some(rotation) => {
                let now = clock.now();
                let wait = rotation.spread / 65536 * u32::from(current.validity.spread);
                self.rotation = Some((rotation, Some(now.when(rotation.asked_at) + wait)));
            }
            None => self.rotation = None,
        }
        Ok(())
    }

    fn has_trouble(&self) -> bool {
        self.handle
            .board
            .report
            .get()
            .is_some_and(|report| report.problem.is_some() || report.pending_request.is_some())
    }
}
