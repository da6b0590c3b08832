//! Ten years of one box, all decided by a seed: storms, each followed by a calm in which it must recover.

mod cluster;
mod daemon;
mod judge;
mod weather;
mod world;

use std::time::Duration;

use fastrand::Rng;
use keylet_core::lifecycle::{Policy, Proof};
use keylet_core::limits;
use keylet_core::protocol::Action;
use keylet_core::schedule::RenewAfter;
use keylet_core::time::ClusterTime;

use self::cluster::Token;
pub use self::judge::Violation;
use self::judge::{Verdict, require};
use self::weather::{DAY, HOUR, Hazard, SECOND, Weather, YEAR, span};
use self::world::World;
use crate::disk::Fault;
use crate::fixtures::EPOCH;

/// How soon a box is valid after faults of network, server, power, disk or its own clock.
pub const RECOVERY: Duration = Duration::from_secs(30 * 60);
/// How soon after the cluster has denied requests, issued useless certificates or told the wrong time.
pub const RECOVERY_FROM_REFUSAL: Duration = Duration::from_secs(150 * 60);

const REFUSALS: [Hazard; 5] =
    [Hazard::Denial, Hazard::WrongSigner, Hazard::UnusableCertificates, Hazard::Rebuild, Hazard::WrongDate];

/// A mistake in the simulated daemon or disk, to show that a check can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    SkipsProof,
    DiskIgnoresSync,
    ForgetsPendingKey,
    RenewsInALoop,
    RenewsAtEveryStart,
    TrustsWallClock,
    NeverBacksOff,
    NeverSendsTheToken,
    HidesRejection,
}

/// What a run went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub storms: u64,
    pub starts: u64,
    pub power_cuts: u64,
    pub actions: u64,
    pub promotions: u64,
    /// Storms that ended with the box invalid, and with a way back.
    pub recoveries: u64,
    pub slowest_recovery: Duration,
    pub slowest_recovery_from_refusal: Duration,
}

impl Tally {
    pub fn and(self, other: Self) -> Self {
        Self {
            storms: self.storms + other.storms,
            starts: self.starts + other.starts,
            power_cuts: self.power_cuts + other.power_cuts,
            actions: self.actions + other.actions,
            promotions: self.promotions + other.promotions,
            recoveries: self.recoveries + other.recoveries,
            slowest_recovery: self.slowest_recovery.max(other.slowest_recovery),
            slowest_recovery_from_refusal: (self.slowest_recovery_from_refusal)
                .max(other.slowest_recovery_from_refusal),
        }
    }

    fn count(&mut self, action: Action) {
        self.actions += 1;
        self.promotions += u64::from(action == Action::Promote);
    }
}

/// With `traces` it prints every event.
pub fn run(seed: u64, bug: Option<Bug>, traces: bool) -> Result<Tally, Violation> {
    let mut random = Rng::with_seed(seed);
    let proof = if random.u8(..5) == 0 { Proof::Contents } else { Proof::Server };
    let policy = Policy {
        renew_after: RenewAfter::percent(random.choice([50, 50, 70, 90]).unwrap()).unwrap(),
        proof,
        renews_itself: proof == Proof::Server && random.u8(..5) > 0,
        retry_max: limits::RETRY_MAX,
    };
    let mut world = World::new(policy, span(YEAR * 2 / 3..YEAR * 3, &mut random), random);
    (world.bug, world.traces) = (bug, traces);
    if bug == Some(Bug::DiskIgnoresSync) {
        world.disk.ignore_sync();
    }
    // Otherwise the first needless renewal would end the run, before there is a rate to judge.
    world.judge.excuses_renewal = bug == Some(Bug::RenewsInALoop);
    world.trace(format_args!("{policy:?}"));
    world.supply_token();
    while world.now < EPOCH + YEAR * 10 {
        let was_refused = world.storm()?;
        world.recover(was_refused)?;
        world.rest()?;
    }
    Ok(world.tally)
}

impl World {
    /// Tells whether the cluster itself was at fault.
    fn storm(&mut self) -> Result<bool, Violation> {
        let mut weather = Weather::storm(self.now, self.cluster.lifetime, &mut self.random);
        if self.policy.proof == Proof::Contents {
            // The API server is no judge of such a certificate.
            let judgements = [Hazard::WrongSigner, Hazard::UnusableCertificates, Hazard::Rebuild];
            weather.hazards.retain(|hazard| !judgements.contains(hazard));
        }
        self.trace(format_args!("storm for {:?}: {:?}", weather.end.since(self.now), weather.hazards));
        self.tally.storms += 1;
        self.judge.excuses_renewal |= weather.has_any(&[Hazard::Unauthorized, Hazard::WrongDate]);
        self.crashes_left = if weather.has(Hazard::CrashLoop) { 20 } else { 0 };
        self.cluster.short_lives_left = 4;
        self.cluster.weather = weather.clone();
        for acts_left in (1..self.random.u32(2..6)).rev() {
            let end = self.now + weather.end.since(self.now) / acts_left;
            for hazard in &weather.hazards {
                self.strike(*hazard, end);
            }
            self.live_until(end)?;
        }
        self.trace(format_args!("calm"));
        (self.cluster.weather, self.crashes_left, self.power_is_failing) = (Weather::calm(), 0, false);
        self.disk.heal();
        // The clock may stay wrong, but not so far ahead that the server's certificate seems to have ended.
        if self.wall_error_millis > (DAY * 360).as_millis() as i64 {
            self.wall_error_millis = 0;
        }
        Ok(weather.has_any(&REFUSALS))
    }

    /// What a hazard does to the box at a stroke. None of it lasts beyond `end`.
    fn strike(&mut self, hazard: Hazard, end: ClusterTime) {
        match hazard {
            Hazard::PowerCuts if self.random.u8(..3) == 0 => self.cut_power(SECOND * 20),
            Hazard::PowerCuts => {
                self.power_is_failing = true;
                self.disk.fail_after(self.random.usize(..70), Fault::Dead);
            }
            Hazard::DiskFaults => {
                self.disk.fail_after(self.random.usize(..70), self.random.choice(Fault::ALL).unwrap());
            }
            Hazard::PoweredOff if self.random.u8(..4) > 0 => self.cut_power(end.since(self.now)),
            Hazard::Suspends if self.random.u8(..4) > 0 => self.suspend_until(end),
            Hazard::CrashLoop => self.kill(SECOND),
            Hazard::ClockSteps => {
                let step = span(DAY..YEAR * 50, &mut self.random).as_millis() as i64;
                self.wall_error_millis = self.random.choice([step, step, -step, -self.now.0]).unwrap();
            }
            Hazard::Reloads => self.reload(),
            Hazard::LinkFlaps => self.tell(|daemon, now| daemon.lifecycle.network_changed(now)),
            Hazard::Rotations => {
                self.judge.rotation_ordered();
                self.tell(|daemon, now| daemon.lifecycle.renew_now(now));
            }
            Hazard::Rebuild if self.random.bool() => {
                self.trace(format_args!("rebuilt"));
                self.cluster.rebuild();
                // A client of the proxy gets a 401. Without one, the next check-in would tell.
                self.tell(|daemon, now| daemon.lifecycle.request_check(now));
            }
            _ => {}
        }
    }

    fn recover(&mut self, was_refused: bool) -> Verdict {
        let bound = if was_refused { RECOVERY_FROM_REFUSAL } else { RECOVERY };
        let on_disk = crate::fixtures::store(&self.disk.fork()).load().unwrap().current;
        let outlasts = on_disk.is_some_and(|current| self.cluster.accepts(&current.pair, self.now + bound));
        if !(self.tokens.contains(&Token::Good) || (self.policy.renews_itself && outlasts)) {
            self.await_operator()?;
        }
        let start = self.now;
        self.tally.recoveries += u64::from(!self.is_valid());
        self.live_until(start + RECOVERY_FROM_REFUSAL + HOUR)?;
        let took = self.last_invalid.since(start);
        let Tally { slowest_recovery, slowest_recovery_from_refusal, .. } = &mut self.tally;
        let slowest = if was_refused { slowest_recovery_from_refusal } else { slowest_recovery };
        *slowest = took.max(*slowest);
        require(took <= bound, Violation::Stranded)
    }

    /// No way is certain. The box must own up to that, and take a token as soon as there is one.
    fn await_operator(&mut self) -> Verdict {
        let wait = span(RECOVERY_FROM_REFUSAL..DAY * 10, &mut self.random);
        self.live_until(self.now + wait)?;
        let has_lapsed =
            self.daemon.as_ref().and_then(|daemon| daemon.current.as_ref()).is_none_or(|current| {
                !self.cluster.accepts(&current.pair, self.now - RECOVERY) && self.last_invalid == self.now
            });
        let mut says_so = false;
        self.tell(|daemon, now| {
            says_so = !daemon.lifecycle.state(now).is_usable() && daemon.lifecycle.blocker(now).is_some();
        });
        require(says_so || !has_lapsed, Violation::FalseHealth)?;
        self.supply_token();
        Ok(())
    }

    /// Stays valid without a break until the next storm, which mostly comes with a renewal.
    fn rest(&mut self) -> Verdict {
        if self.policy.renews_itself && self.random.bool() {
            self.tokens = self.random.choice([vec![], vec![Token::Expired]]).unwrap();
            self.trace(format_args!("tokens {:?}", self.tokens));
            self.reload();
        }
        let current = self.daemon.as_ref().and_then(|daemon| daemon.current.as_ref());
        let due = current.map_or(self.now, |current| current.validity.renew_at(self.policy.renew_after));
        let next = match self.random.u8(..4) {
            0 => self.now + self.cluster.lifetime / 100 * self.random.u32(..100),
            1 => due + span(SECOND / 100..SECOND * 4, &mut self.random),
            _ => due - span(SECOND..SECOND * 30, &mut self.random),
        };
        let start = self.now;
        self.live_until(next)?;
        require(self.last_invalid < start, Violation::Stranded)
    }

    fn supply_token(&mut self) {
        let useless = self.random.choice([None, None, Some(Token::Expired), Some(Token::BreaksHandshake)]);
        self.tokens = useless.flatten().into_iter().chain([Token::Good]).collect();
        self.trace(format_args!("tokens {:?}", self.tokens));
        self.reload();
    }

    fn reload(&mut self) {
        let (policy, fallbacks) = (self.policy, self.tokens.len());
        self.tell(|daemon, now| daemon.lifecycle.reloaded(now, policy, fallbacks));
    }
}
