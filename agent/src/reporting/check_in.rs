//! The check-in: the box writes its status on its Lease, and reads there any request to renew.

use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::reporting::ReportSchedule;
use keylet_core::time::BootTime;
use keylet_kube::api::lease::{self, CheckIn, Lease, Rotation};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::clock::Clock;
use keylet_kube::identity::Identity;
use keylet_kube::problem::Reason;
use keylet_kube::warnings::{WarningSlot, Warnings};

use super::errors::{reportable_problem, request_failed};
use crate::manager::{CommandSender, Trigger};
use crate::status::{ContactRecorder, IdentityStatus, SharedStatus};
use crate::store::StoredCertificate;

/// Checks in at the configured interval and after each change, and starts the renewals that `fleet rotate` asks for.
pub(super) struct CheckInReporter {
    clock: Clock,
    status: SharedStatus,
    warning: Rc<WarningSlot>,
    contact: ContactRecorder,
    commands: CommandSender,
    check: Trigger,
    schedule: ReportSchedule,
    /// What was last sent or attempted. Any difference from it brings the next check-in forward.
    last: Option<Contents>,
    /// Whether the last check-in failed in a way that suggests an outage.
    is_failing: bool,
    /// Whether the last call held the check-in back until the manager reaches the server.
    was_held_back: bool,
    rotation: Option<RotationRequest>,
    /// The certificate that the box had when it last acted on a request to renew.
    renewed_from: Option<StoredCertificate>,
}

/// What came of one call to [`CheckInReporter::send_due`].
#[derive(Default)]
pub(super) struct CheckInOutcome {
    /// Whether the server answered a check-in, if only to refuse it.
    pub was_answered: bool,
    pub next_due: Option<BootTime>,
}

/// The parts of a check-in that are cheap to work out, which is done at every heartbeat.
#[derive(PartialEq)]
struct Contents {
    /// Without its time and its issuers.
    check_in: CheckIn,
    /// Those of all the box's certificates. A new one may have another issuer.
    serials: Vec<String>,
}

/// An administrator's request to renew that the box has read.
#[derive(Clone, Copy)]
struct RotationRequest {
    rotation: Rotation,
    /// When to start the renewal. `None` once it has been started.
    start_at: Option<BootTime>,
}

impl CheckInReporter {
    pub fn new(
        clock: &Clock,
        status: SharedStatus,
        (warnings, contact): (&Warnings, ContactRecorder),
        (commands, check): (CommandSender, Trigger),
    ) -> Self {
        Self {
            clock: clock.clone(),
            status,
            warning: warnings.register(),
            contact,
            commands,
            check,
            schedule: ReportSchedule::new(clock.random()),
            last: None,
            is_failing: false,
            was_held_back: false,
            rotation: None,
            renewed_from: None,
        }
    }

    pub fn network_changed(&mut self) {
        if self.is_failing {
            self.schedule.make_due();
        }
    }

    /// The request to renew that has been read already.
    pub fn known_rotation(&self) -> Option<Rotation> {
        self.rotation.map(|request| request.rotation)
    }

    /// Brings the next check-in forward: the Lease holds a new request to renew, or has lost the last check-in.
    pub fn check_in_soon(&mut self) {
        self.schedule.make_due();
    }

    /// Checks in if that is due. `interval` is `None` where check-ins are off.
    pub async fn send_due(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        own: &IdentityStatus,
        interval: Option<Duration>,
    ) -> CheckInOutcome {
        let (Some(interval), Some(current)) = (interval, &own.current) else {
            (self.last, self.rotation) = (None, None);
            self.warning.set(None);
            return CheckInOutcome::default();
        };
        // Until the manager has had an answer, the cluster's time is a guess. During an outage its retries are enough.
        let is_unreachable =
            own.problem.as_ref().is_some_and(|problem| problem.reason == Reason::ServerUnreachable);
        let is_held_back = own.last_contact.is_none() || (self.is_failing && is_unreachable);
        let is_released = std::mem::replace(&mut self.was_held_back, is_held_back) && !is_held_back;
        let contents = self.contents(own, current, interval);
        // While the server fails, each attempt changes the box's problem, which must not cut the back-off short.
        let is_same = |last: &Contents| {
            if self.is_failing { last.serials == contents.serials } else { *last == contents }
        };
        if !self.last.as_ref().is_some_and(is_same) || is_released {
            self.schedule.make_due();
        }
        let check_in = self.last.insert(contents).check_in.clone();
        if is_held_back {
            return CheckInOutcome::default();
        }
        let is_due = self.schedule.due() <= self.clock.now().boot;
        if is_due {
            let result = self.send(client, identity, check_in, own, current).await;
            self.record(result, client, interval, own);
        }
        let now = self.clock.now().boot;
        if self.rotation.as_mut().and_then(|request| request.start_at.take_if(|at| *at <= now)).is_some() {
            log::info!("renewing, as the cluster's administrator has asked");
            self.renewed_from = Some(current.clone());
            self.commands.renew().await;
        }
        let next_due =
            self.rotation.and_then(|request| request.start_at).into_iter().chain([self.schedule.due()]).min();
        CheckInOutcome { was_answered: is_due && !self.is_failing, next_due }
    }

    fn contents(&self, own: &IdentityStatus, current: &StoredCertificate, interval: Duration) -> Contents {
        let warnings = own.warnings.iter().cloned().chain(self.status.other_problems());
        let mut problems = (self.status.stall().into_iter())
            .chain(reportable_problem(own))
            .chain(warnings.filter(|warning| warning.reason.is_worth_reporting()));
        let problem =
            problems.next().map(|problem| format!("{}: {}", problem.reason.name(), problem.message));
        let check_in = CheckIn {
            at: 0,
            every_seconds: i64::try_from(interval.as_secs()).unwrap_or(i64::MAX),
            not_after: current.validity.not_after.seconds(),
            renew_at: own.renew_at.map_or(0, |time| time.seconds()),
            way_back: own.has_fallback,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            trusts: own.cas().iter().flat_map(|cas| cas.certificates()).map(|ca| ca.pin.short()).collect(),
            issuer: None,
            other_issuers: Vec::new(),
            recovery_token: own.registration().map(|registration| registration.token.id().to_owned()),
            problem: problem.map(|text| text.chars().take(limits::MESSAGE_BYTES).collect()),
            warnings: problems
                .take(limits::REPORTED_WARNINGS)
                .map(|it| it.reason.name().to_owned())
                .collect(),
        };
        let extras = self.status.extras();
        let leaves = extras.iter().map(|extra| &extra.status).chain([own]).filter_map(IdentityStatus::leaf);
        Contents { check_in, serials: leaves.map(|leaf| leaf.serial.clone()).collect() }
    }

    async fn send(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        mut check_in: CheckIn,
        own: &IdentityStatus,
        current: &StoredCertificate,
    ) -> Result<(), ApiError> {
        check_in.at = self.clock.now().cluster.seconds();
        check_in.issuer = own.issuer().map(|pin| pin.short());
        for pin in self.status.extras().iter().filter_map(|extra| extra.status.other_issuer(own)) {
            if !check_in.other_issuers.contains(&pin.short()) {
                check_in.other_issuers.push(pin.short());
            }
        }
        let lease =
            lease::check_in(client, lease::Namespace::of(&identity.kind), &identity.name, &check_in).await?;
        if self.read_rotation(&lease, current) {
            lease::clear_rotation(client, &identity.name, &lease).await?;
        }
        Ok(())
    }

    /// Schedules the renewal that `lease` asks for. Returns whether the request has been met, and can be removed.
    fn read_rotation(&mut self, lease: &Lease, current: &StoredCertificate) -> bool {
        let Some(rotation) = lease.rotation else {
            self.rotation = None;
            return false;
        };
        let (known, latest) =
            (self.rotation.filter(|known| known.rotation == rotation), self.status.identity());
        // On a slow link the box's idea of the time lags, so the dates alone could call for a second renewal.
        let has_renewed_for_it = known.is_some_and(|known| known.start_at.is_none())
            && latest.as_ref().is_some_and(|latest| latest.current != self.renewed_from);
        if rotation.asked_at <= current.validity.issued_at || has_renewed_for_it {
            self.rotation = None;
            return true;
        }
        // While the renewal that a request caused is under way or has been refused, the request causes no other.
        let is_renewing =
            latest.is_some_and(|latest| latest.problem.is_some() || latest.pending_request.is_some());
        if !known.is_some_and(|known| known.start_at.is_some() || is_renewing) {
            let wait = rotation.spread / 65536 * u32::from(current.validity.spread);
            let start_at = Some(self.clock.now().when(rotation.asked_at) + wait);
            self.rotation = Some(RotationRequest { rotation, start_at });
        }
        false
    }

    /// Schedules the next check-in by the result of this one.
    fn record(
        &mut self,
        result: Result<(), ApiError>,
        client: &Client,
        interval: Duration,
        own: &IdentityStatus,
    ) {
        let (now, is_unexplained) = (self.clock.now().boot, self.is_failing && own.problem.is_none());
        self.is_failing = result.as_ref().is_err_and(|error| error.failure().is_worth_another_server());
        match result {
            Ok(()) => {
                self.schedule.succeeded(now, interval);
                self.contact.record(now);
                self.warning.set(None);
            }
            Err(error) => {
                self.schedule.failed(now, error.failure(), limits::RETRY_MAX.min(interval), interval);
                self.warning.set(request_failed(
                    &error,
                    client,
                    &self.check,
                    (Reason::CheckInFailed, "check in"),
                    is_unexplained,
                ));
            }
        }
    }
}
