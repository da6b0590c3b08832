//! The check-in: the box writes its status on its Lease, and reads there any request to renew.

use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::reporting::ReportSchedule;
use keylet_core::time::BootTime;
use keylet_kube::api::lease::{self, CheckIn, Rotation, VolumeReport};
use keylet_kube::api::record::{self, RecordState};
use keylet_kube::api::{ApiError, Client, endpoints};
use keylet_kube::clock::Clock;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::warnings::{WarningSlot, Warnings};

use super::errors::{reportable_problem, request_failed};
use super::rotation::RotationFollower;
use crate::manager::{CommandSender, Trigger};
use crate::renewal::problems;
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
    rotation: RotationFollower,
    /// While the cluster has no record of the box: the earliest time at which it may again ask to be taken back.
    lacks_record: Option<BootTime>,
}

/// What came of one call to [`CheckInReporter::send_due`].
#[derive(Default)]
pub(super) struct CheckInOutcome {
    /// Whether the server answered a check-in, if only to refuse it.
    pub was_answered: bool,
    /// Whether a check-in was sent and did not succeed.
    pub has_failed: bool,
    /// Whether the cluster has no record of the box.
    pub lacks_record: bool,
    pub next_due: Option<BootTime>,
}

/// The parts of a check-in that are cheap to work out, which is done at every heartbeat.
#[derive(PartialEq)]
struct Contents {
    /// Without its time and its issuers.
    check_in: CheckIn,
    /// Those of all the box's certificates. A new one may have another issuer.
    serials: Vec<String>,
    volumes: Vec<VolumeReport>,
}

impl CheckInReporter {
    pub fn new(
        clock: &Clock,
        status: SharedStatus,
        (warnings, contact): (&Warnings, ContactRecorder),
        (commands, check): (CommandSender, Trigger),
    ) -> Self {
        Self {
            rotation: RotationFollower::new(clock, status.clone(), commands.clone()),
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
            lacks_record: None,
        }
    }

    pub fn network_changed(&mut self) {
        if self.is_failing {
            self.schedule.make_due();
        }
    }

    /// The request to renew that has been read already.
    pub fn known_rotation(&self) -> Option<&Rotation> {
        self.rotation.known()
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
            self.last = None;
            self.rotation.read(None);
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
        let mut has_failed = false;
        if is_due {
            let result = self.send(client, identity, check_in, own).await;
            has_failed = result.is_err();
            let is_refused = result.as_ref().is_err_and(|error| error.is_status(403) || error.is_status(404));
            let state =
                if is_refused { self.record_state(client, identity).await } else { RecordState::Enrolled };
            let cause = match state {
                RecordState::Missing => Some(problems::no_record(&identity.name)),
                RecordState::Retired => Some(problems::retired(Reason::CheckInFailed, "check in")),
                RecordState::Enrolled => None,
            };
            let lacks_record = state == RecordState::Missing;
            self.lacks_record.take_if(|_| result.is_ok() || (is_refused && !lacks_record));
            self.record(result, client, interval, own, cause);
            if lacks_record {
                self.ask_to_be_taken_back(own, interval).await;
            }
        }
        let next_due = self.rotation.start_due().await.into_iter().chain([self.schedule.due()]).min();
        CheckInOutcome {
            was_answered: is_due && !self.is_failing,
            has_failed,
            lacks_record: self.lacks_record.is_some(),
            next_due,
        }
    }

    /// The state of the box's record, or the last known one if it cannot be read. A node needs no record.
    async fn record_state(&self, client: &mut Client, identity: &Identity) -> RecordState {
        if identity.kind == IdentityKind::Node {
            return RecordState::Enrolled;
        }
        let last_known =
            if self.lacks_record.is_some() { RecordState::Missing } else { RecordState::Enrolled };
        Box::pin(record::state(client, &identity.name)).await.unwrap_or(last_known)
    }

    /// Starts a renewal. Its CSR shows the box in `fleet list`, and waits until the name is on the inventory.
    ///
    /// A controller of 0.1 answers the CSR at once and changes nothing, so this is done once an interval at most.
    async fn ask_to_be_taken_back(&mut self, own: &IdentityStatus, interval: Duration) {
        let now = self.clock.now().boot;
        let earliest = self.lacks_record.get_or_insert(now);
        if *earliest <= now && own.pending_request.is_none() {
            *earliest = now + interval.max(limits::CSR_REPLACE_FIRST);
            self.commands.renew().await;
        }
    }

    fn contents(&self, own: &IdentityStatus, current: &StoredCertificate, interval: Duration) -> Contents {
        let warnings = own.warnings.iter().cloned().chain(self.status.other_problems());
        let mut problems = (self.status.stall().into_iter())
            .chain(reportable_problem(own))
            .chain(warnings.filter(|warning| warning.reason.is_worth_reporting()));
        let problem =
            problems.next().map(|problem| format!("{}: {}", problem.reason.name(), problem.message));
        let volumes = self.status.volumes();
        let check_in = CheckIn {
            has_volumes: !volumes.is_empty(),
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
            endpoints: reported_endpoints(own),
            problem: problem.map(|text| text.chars().take(limits::MESSAGE_BYTES).collect()),
            warnings: problems
                .take(limits::REPORTED_WARNINGS)
                .map(|it| it.reason.name().to_owned())
                .collect(),
        };
        let extras = self.status.extras();
        let leaves = extras.iter().map(|extra| &extra.status).chain([own]).filter_map(IdentityStatus::leaf);
        Contents { check_in, volumes, serials: leaves.map(|leaf| leaf.serial.clone()).collect() }
    }

    async fn send(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        mut check_in: CheckIn,
        own: &IdentityStatus,
    ) -> Result<(), ApiError> {
        check_in.at = self.clock.now().cluster.seconds();
        check_in.issuer = own.issuer().map(|pin| pin.short());
        for pin in self.status.extras().iter().filter_map(|extra| extra.status.other_issuer(own)) {
            if !check_in.other_issuers.contains(&pin.short()) {
                check_in.other_issuers.push(pin.short());
            }
        }
        let lease = lease::check_in(
            client,
            lease::Namespace::of(&identity.kind),
            &identity.name,
            &check_in,
            &self.status.volumes(),
        )
        .await?;
        if self.rotation.read(lease.rotation.as_ref()) {
            lease::clear_rotation(client, &identity.name, &lease).await?;
        }
        Ok(())
    }

    /// Schedules the next check-in by the result of this one. `cause` explains a failure, where that is known.
    fn record(
        &mut self,
        result: Result<(), ApiError>,
        client: &Client,
        interval: Duration,
        own: &IdentityStatus,
        cause: Option<Problem>,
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
                let task = (Reason::CheckInFailed, "check in");
                self.warning
                    .set(cause.or_else(|| request_failed(&error, client, &self.check, task, is_unexplained)));
            }
        }
    }
}

/// [`CheckIn::endpoints`].
fn reported_endpoints(own: &IdentityStatus) -> Vec<String> {
    let Some(active) = own.active_endpoint.as_ref().filter(|_| !own.known_servers.is_empty()) else {
        return Vec::new();
    };
    let others = own.known_servers.iter().filter(|server| server.is_proven && server.url != active.server);
    let others = others.take(limits::rollout::ENDPOINTS).map(|server| &server.url);
    [&active.server].into_iter().chain(others).map(endpoints::short_id).collect()
}
