//! What happens to the box: an incident, a recovery that must be quick, and a calm period in which nothing may lapse.

use std::time::Duration;

use keylet::system::Notification;
use keylet_core::time::ClusterTime;

use super::cluster::SERVERS;
use super::files::Bootstrap;
use super::incident::{DAY, HOUR, Hazard, Incident, MINUTE, SECOND, YEAR, random_span};
use super::invariants::{Checked, Violation, require};
use super::process::Process;
use super::world::World;
use super::{FOLLOW_UP, RECOVERY, RECOVERY_FROM_REFUSAL};
use crate::disk::Fault;

/// After these the box waits longer before it asks again, since the cluster itself has refused or misled it.
const REFUSALS: [Hazard; 5] =
    [Hazard::Denial, Hazard::WrongSigner, Hazard::UnusableCertificates, Hazard::Rebuild, Hazard::WrongDate];
/// A box that retries all through an outage of months shows nothing new. After this many wake-ups in one phase of an
/// incident, it is suspended until shortly before the phase ends.
const WAKE_UPS_A_PHASE: u64 = 120;

impl World {
    /// Runs one incident. Returns whether the cluster refused or misled the box in it.
    pub fn incident(&mut self) -> Result<bool, Violation> {
        let lifetime = self.cluster.borrow().lifetime;
        let incident = Incident::random(self.now(), lifetime, &mut self.random);
        log::info!("incident for {:?}: {:?}", incident.end.since(self.now()), incident.hazards);
        self.stats.incidents += 1;
        self.checker.excuses_renewal |= incident.has_any(&[Hazard::Unauthorized, Hazard::WrongDate]);
        self.crashes_left = if incident.has(Hazard::CrashLoop) { 20 } else { 0 };
        let mut cluster = self.cluster.borrow_mut();
        (cluster.incident, cluster.short_lives_left, cluster.server_down) = (incident.clone(), 4, None);
        drop(cluster);
        for phases_left in (1..self.random.u32(2..6)).rev() {
            let end = self.now() + incident.end.since(self.now()) / phases_left;
            for hazard in &incident.hazards {
                self.inject(*hazard, end);
            }
            self.run_for_at_most(WAKE_UPS_A_PHASE, end)?;
            self.suspend_until(end - if self.config.is_busy { MINUTE } else { MINUTE * 20 });
            self.run_until(end)?;
        }
        log::info!("the incident is over");
        let mut cluster = self.cluster.borrow_mut();
        (cluster.incident, cluster.failing_disk, self.crashes_left) = (Incident::none(), None, 0);
        self.disk.heal();
        // The clock may stay wrong, but not so far ahead that the server's certificate seems to have ended.
        if self.time.wall_error_millis() > (DAY * 360).as_millis() as i64 {
            self.time.set_wall_error_millis(0);
            self.with_process(|process| process.notify(Notification::Network));
        }
        Ok(incident.has_any(&REFUSALS))
    }

    /// Runs `hazards` alone for `length`, without any suspend.
    fn endure(&mut self, hazards: &[Hazard], length: Duration) -> Checked {
        log::info!("only {hazards:?}, for {length:?}");
        let end = self.now() + length;
        self.cluster.borrow_mut().incident = Incident { hazards: hazards.to_vec(), end: end + SECOND };
        self.run_until(end)
    }

    /// Ends what [`World::endure`] began, and requires a recovery.
    fn relieve(&mut self) -> Checked {
        self.cluster.borrow_mut().incident = Incident::none();
        self.recover(false)
    }

    /// After an outage the link is slow. The box must renew over it, check in, and get its Node back.
    pub fn return_on_a_slow_link(&mut self) -> Checked {
        self.set_busy(true);
        self.endure(&[Hazard::Outage], MINUTE * 3)?;
        let before = self.stats.promotions;
        self.checker.rotation_ordered();
        self.with_process(Process::rotate);
        self.endure(&[Hazard::SlowLink], MINUTE * 10)?;
        // A retransmission can still make one heartbeat late.
        let mut is_ready = false;
        for _ in 0..30 {
            self.endure(&[Hazard::SlowLink], SECOND * 10)?;
            is_ready |= self.cluster.borrow().node.as_ref().is_some_and(|node| node.is_ready(self.now()));
        }
        let current = self.identity().and_then(|status| status.current.clone());
        let has_reported =
            current.is_some_and(|current| self.reported("end") == current.validity.not_after.seconds());
        require(self.stats.promotions > before && has_reported, Violation::TooImpatient)?;
        require(is_ready || !self.config.keeps_node(), Violation::TooImpatient)?;
        self.set_busy(false);
        self.relieve()
    }

    /// The disk gets stuck as a renewal is asked for. The box must say so.
    pub fn renew_on_a_stuck_disk(&mut self) -> Checked {
        self.checker.rotation_ordered();
        self.with_process(Process::rotate);
        self.endure(&[Hazard::StuckDisk], MINUTE)?;
        require(self.process.as_ref().is_some_and(Process::shows_stall), Violation::HiddenStall)?;
        self.relieve()
    }

    /// Runs a day in which the link is up and `hazard` makes the server useless. Returns the attempts made in it.
    pub fn fail_for_a_day(&mut self, hazard: Hazard) -> Result<u64, Violation> {
        self.set_busy(true);
        self.run_until(self.now() + MINUTE)?;
        self.checker.rotation_ordered();
        self.with_process(Process::rotate);
        let before = self.stats.attempts;
        self.endure(&[hazard], DAY)?;
        let attempts = self.stats.attempts - before;
        self.relieve().map(|()| attempts)
    }

    /// The box renews and checks in while some replies carry a wrong `Date`. None of them may have a lasting effect.
    pub fn renew_under_wrong_dates(&mut self) -> Checked {
        self.checker.rotation_ordered();
        self.with_process(Process::rotate);
        self.endure(&[Hazard::WrongDate], MINUTE)?;
        self.cluster.borrow_mut().incident = Incident::none();
        self.recover(true)
    }

    /// Does what `hazard` does at one stroke. Only a server that is down lasts beyond `end`.
    fn inject(&mut self, hazard: Hazard, end: ClusterTime) {
        match hazard {
            Hazard::PowerCuts if self.random.u8(..3) == 0 => self.cut_power(SECOND * 20),
            Hazard::PowerCuts => {
                self.cluster.borrow_mut().failing_disk = Some(self.disk.clone());
                self.disk.fail_after(self.random.usize(..200), Fault::Dead);
            }
            Hazard::DiskFaults => {
                self.disk.fail_after(self.random.usize(..200), self.random.choice(Fault::ALL).unwrap());
            }
            Hazard::PoweredOff if self.random.u8(..4) > 0 => self.cut_power(end.since(self.now())),
            Hazard::Suspends if self.random.u8(..4) > 0 => self.suspend_until(end),
            // A box that is off has no process to kill, and must not start before it has booted.
            Hazard::CrashLoop if self.process.is_some() => self.kill(SECOND),
            Hazard::ClockSteps => {
                let step = random_span(DAY..YEAR * 50, &mut self.random).as_millis() as i64;
                self.time
                    .set_wall_error_millis(self.random.choice([step, step, -step, -self.now().0]).unwrap());
                self.with_process(|process| process.notify(Notification::Network));
            }
            Hazard::Reloads => {
                self.config.expiration_seconds += 1;
                self.write_files();
                self.with_process(|process| process.senders.reload.fire());
            }
            Hazard::LinkFlaps => self.with_process(|process| process.notify(Notification::Network)),
            Hazard::Rotations => {
                self.checker.rotation_ordered();
                self.with_process(Process::rotate);
            }
            Hazard::ServerDown if self.config.has_two_servers => {
                self.cluster.borrow_mut().server_down = self.random.choice(SERVERS);
            }
            Hazard::Rebuild if self.random.bool() => {
                log::info!("rebuilt");
                self.cluster.borrow_mut().rebuild();
                // A client of the proxy gets a 401. Without one, the next check-in would tell.
                self.with_process(|process| process.senders.check.fire());
            }
            _ => {}
        }
    }

    /// Requires the box to be valid soon after an incident, and all that depends on that soon afterwards.
    pub fn recover(&mut self, was_refused: bool) -> Checked {
        let (bound, stored) = (if was_refused { RECOVERY_FROM_REFUSAL } else { RECOVERY }, self.stored());
        let outlasts = |current: keylet::store::StoredCertificate| {
            self.cluster.borrow().accepts(current.pair.leaf(), self.now() + bound)
        };
        let has_recovery_key = stored.recovery.is_some_and(|recovery| recovery.registration.is_some());
        let has_token = self.bootstraps.contains(&Bootstrap::GoodToken);
        if !(has_token || has_recovery_key || stored.current.is_some_and(outlasts)) {
            self.wait_for_operator()?;
        }
        let start = self.now();
        self.stats.recoveries += u64::from(!self.is_valid());
        self.stats.recoveries_by_key += u64::from(!self.is_valid() && has_recovery_key && !has_token);
        self.run_until(start + bound + HOUR)?;
        let (last, stats) = (self.last_wrong, &mut self.stats);
        let slowest =
            if was_refused { &mut stats.slowest_recovery_from_refusal } else { &mut stats.slowest_recovery };
        *slowest = last.identity.since(start).max(*slowest);
        require(last.identity <= start + bound, Violation::Stranded)?;
        let valid_since = last.identity.max(start);
        require(last.extra_certificate <= valid_since + bound, Violation::ExtraCertificateInvalid)?;
        require(last.check_in <= valid_since + FOLLOW_UP, Violation::MissedCheckIn)?;
        require(last.node <= valid_since + FOLLOW_UP, Violation::NodeNotReady)?;
        require(last.token <= valid_since + FOLLOW_UP, Violation::TokenExpired)
    }

    /// The box may have no way to a certificate. It must then say so, and take a token as soon as there is one.
    fn wait_for_operator(&mut self) -> Checked {
        self.set_busy(false);
        let wait = random_span(SECOND..DAY * 10, &mut self.random);
        self.suspend_until(self.now() + wait);
        self.run_until(self.now() + RECOVERY_FROM_REFUSAL)?;
        let status = self.identity();
        let has_lapsed = status.as_ref().and_then(|status| status.leaf()).is_none_or(|leaf| {
            !self.cluster.borrow().accepts(leaf, self.now() - RECOVERY)
                && self.last_wrong.identity == self.now()
        });
        let says_so = status.is_some_and(|status| !status.state.is_usable() && status.problem.is_some());
        require(says_so || !has_lapsed, Violation::FalseHealth)?;
        self.supply_token();
        Ok(())
    }

    /// Runs without a fault until the next incident, which mostly comes close to a renewal. The cluster may change meanwhile.
    pub fn calm(&mut self) -> Checked {
        self.set_busy(false);
        if self.random.bool() {
            self.bootstraps = self.random.choice([vec![], vec![Bootstrap::ExpiredToken]]).unwrap();
            self.write_files();
        }
        match self.random.u8(..32) {
            0..4 => self.change_ca()?,
            4 | 5 if !self.config.has_two_servers => self.move_server()?,
            6 => self.restore_backup_without_the_box()?,
            7 => return self.restore_backup_with_the_former_token(),
            8 | 9 => {
                self.sleep_through_ca_changes();
                return Ok(());
            }
            _ => {}
        }
        let due = self.identity().and_then(|status| status.renew_at).unwrap_or(self.now());
        let next = match self.random.u8(..4) {
            0 => self.now() + self.cluster.borrow().lifetime / 100 * self.random.u32(..100),
            1 => due + random_span(SECOND / 100..SECOND * 4, &mut self.random),
            _ => due - random_span(SECOND..SECOND * 30, &mut self.random),
        };
        self.run_without_lapse(next - MINUTE * 2)?;
        let is_busy = self.random.u8(..4) == 0;
        self.set_busy(is_busy);
        self.run_without_lapse(next)
    }

    /// Runs until `end`, and requires that the box stays valid and checks in all along.
    pub fn run_without_lapse(&mut self, end: ClusterTime) -> Checked {
        let start = self.now();
        self.run_until(end)?;
        require(self.last_wrong.identity < start, Violation::Stranded)?;
        require(self.last_wrong.extra_certificate < start, Violation::ExtraCertificateInvalid)?;
        require(self.last_wrong.check_in < start, Violation::MissedCheckIn)?;
        // What follows a renewal is given a moment.
        let current = self.identity().and_then(|status| status.current.clone());
        let Some(current) = current.filter(|current| current.validity.issued_at + FOLLOW_UP < self.now())
        else {
            return Ok(());
        };
        require(self.reported("end") == current.validity.not_after.seconds(), Violation::MissedCheckIn)?;
        let has_recovery = !self.cluster.borrow().offers_recovery || self.reported("rt").is_string();
        require(has_recovery, Violation::RecoveryNotSetUp)
    }

    /// A member of the box's last check-in.
    pub fn reported(&self, member: &str) -> serde_json::Value {
        let cluster = self.cluster.borrow();
        let check_in = cluster.lease.as_ref().and_then(|lease| lease.check_in.as_ref());
        check_in.map(|(check_in, _)| check_in[member].clone()).unwrap_or_default()
    }

    /// Gives the box a token that works, sometimes behind a credential that does not.
    pub fn supply_token(&mut self) {
        let useless =
            self.random.choice([None, None, Some(Bootstrap::ExpiredToken), Some(Bootstrap::BreaksHandshake)]);
        self.bootstraps = useless.flatten().into_iter().chain([Bootstrap::GoodToken]).collect();
        self.write_files();
    }

    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.config.is_busy, is_busy) != is_busy {
            self.stats.busy_incidents += u64::from(is_busy);
            self.write_files();
        }
    }
}
