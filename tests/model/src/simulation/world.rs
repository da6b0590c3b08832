//! A box and its cluster in virtual time, which jumps from one event to the next.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keylet::store::Store;
use keylet_core::lifecycle::Policy;
use keylet_core::time::{BootTime, ClusterTime, LocalTime, Now, WallTime};

use super::cluster::{Cluster, Reply, Token};
use super::daemon::{Daemon, Surroundings};
use super::judge::{Judge, Verdict, Violation, require};
use super::weather::{Hazard, MINUTE, SECOND, span};
use super::{Bug, Tally};
use crate::disk::ModelDisk;
use crate::fixtures::{self, EPOCH};

/// More turns of the loop than this, with time standing still, are a machine that spins.
const TURNS_AN_INSTANT: u32 = 10;

pub struct World {
    pub now: ClusterTime,
    pub random: Rng,
    pub cluster: Cluster,
    pub judge: Judge,
    pub policy: Policy,
    pub tokens: Vec<Token>,
    pub disk: Arc<ModelDisk>,
    pub daemon: Option<Daemon>,
    /// The wall clock, less the true time.
    pub wall_error_millis: i64,
    pub has_clock_battery: bool,
    /// Whether the disk's fault stands for the power going.
    pub power_is_failing: bool,
    /// How many more times this storm may stop the process.
    pub crashes_left: u32,
    /// The last moment at which the box had no identity that works, or did not know that it had.
    pub last_invalid: ClusterTime,
    pub tally: Tally,
    pub bug: Option<Bug>,
    pub traces: bool,
    store: Store,
    booted_at: ClusterTime,
    starts_at: ClusterTime,
}

impl World {
    pub fn new(policy: Policy, lifetime: Duration, mut random: Rng) -> Self {
        let disk = ModelDisk::new();
        Self {
            now: EPOCH,
            cluster: Cluster::new(lifetime, random.fork()),
            judge: Judge::default(),
            policy,
            tokens: Vec::new(),
            store: fixtures::store(&disk),
            disk,
            daemon: None,
            wall_error_millis: 0,
            has_clock_battery: random.bool(),
            power_is_failing: false,
            crashes_left: 0,
            last_invalid: EPOCH,
            tally: Tally::default(),
            bug: None,
            traces: false,
            booted_at: EPOCH,
            starts_at: EPOCH,
            random,
        }
    }

    pub fn live_until(&mut self, end: ClusterTime) -> Verdict {
        let mut turns = 0;
        loop {
            if !self.is_valid() {
                self.last_invalid = self.now;
            }
            if self.now >= end {
                return Ok(());
            }
            let next = self.turn()?.map_or(end, |next| next.clamp(self.now, end));
            turns = if next == self.now { turns + 1 } else { 0 };
            require(turns <= TURNS_AN_INSTANT, Violation::Spinning)?;
            self.now = next;
        }
    }

    pub fn is_valid(&self) -> bool {
        let Some(daemon) = &self.daemon else { return false };
        daemon.current.as_ref().is_some_and(|current| self.cluster.accepts(&current.pair, self.now))
            && daemon.lifecycle.state(daemon.clock.now(self.local())).is_usable()
    }

    /// Lets `event` reach the lifecycle, if the process runs.
    pub fn tell(&mut self, event: impl FnOnce(&mut Daemon, Now)) {
        let local = self.local();
        if let Some(daemon) = &mut self.daemon {
            event(daemon, daemon.clock.now(local));
        }
    }

    pub fn kill(&mut self, down: Duration) {
        self.trace(format_args!("stopped for {down:?}"));
        (self.daemon, self.starts_at) = (None, self.now + down);
    }

    pub fn cut_power(&mut self, down: Duration) {
        self.trace(format_args!("power cut"));
        self.kill(down);
        self.disk.cut_power(&mut |fates| self.random.usize(..fates));
        (self.booted_at, self.power_is_failing) = (self.starts_at, false);
        if !self.has_clock_battery {
            self.wall_error_millis = -self.booted_at.0;
        }
        self.tally.power_cuts += 1;
    }

    /// Time passes and the process does not run. Its connections do not survive that.
    pub fn suspend_until(&mut self, end: ClusterTime) {
        self.tell(|daemon, _| {
            let from_network = daemon.replies.iter_mut().filter(|(_, reply)| reply.date.is_some());
            from_network.for_each(|(_, reply)| *reply = Reply::lost(end));
        });
        self.now = end;
    }

    pub fn trace(&self, event: std::fmt::Arguments) {
        if self.traces {
            println!("{} {event}", keylet_kube::calendar::timestamp(self.now.seconds()));
        }
    }

    fn local(&self) -> LocalTime {
        let boot = BootTime(0) + self.now.since(self.booted_at);
        LocalTime { boot, wall: WallTime(self.now.0 + self.wall_error_millis) }
    }

    /// Does one thing that is due, and tells when the next is.
    fn turn(&mut self) -> Result<Option<ClusterTime>, Violation> {
        let (local, truth) = (self.local(), self.now);
        let Some(daemon) = &mut self.daemon else { return self.start().map(Some) };
        if let Some(position) = daemon.replies.iter().position(|(_, reply)| reply.arrives <= truth) {
            let (id, reply) = daemon.replies.swap_remove(position);
            daemon.receive(local, id, reply);
        }
        let now = daemon.clock.now(local);
        if let Some((id, action)) = daemon.lifecycle.next_action(now) {
            self.judge.before(action, truth, (daemon, &self.cluster), &self.policy)?;
            let (store, tokens) = (&self.store, &self.tokens[..]);
            let reply = daemon
                .perform(action, Surroundings { store, cluster: &mut self.cluster, tokens, local, truth });
            self.judge.after(action, truth, (daemon, &self.cluster))?;
            self.tally.count(action);
            let event =
                self.traces.then(|| format!("{:?} {action:?} {reply:?}", daemon.lifecycle.state(now)));
            daemon.replies.push((id, reply));
            event.inspect(|event| self.trace(format_args!("{event:.160}")));
            self.maybe_crash(action.writes());
        }
        let Some(daemon) = &self.daemon else { return Ok(Some(self.starts_at)) };
        let wake = daemon.lifecycle.wake_at(now).map(|at| truth + at.since(local.boot));
        Ok(daemon.replies.iter().map(|(_, reply)| reply.arrives).chain(wake).min())
    }

    fn start(&mut self) -> Result<ClusterTime, Violation> {
        if self.now < self.starts_at {
            return Ok(self.starts_at);
        }
        let (store, tokens, local) = (&self.store, &self.tokens[..], self.local());
        let around = Surroundings { store, cluster: &mut self.cluster, tokens, local, truth: self.now };
        self.daemon = Daemon::start(around, self.policy, self.random.u64(..), self.bug).ok();
        match &self.daemon {
            Some(daemon) => self.judge.started(daemon.current.as_ref())?,
            None => self.starts_at = self.now + MINUTE * 5,
        }
        self.tally.starts += 1;
        self.trace(format_args!("start, wall clock off by {} ms", self.wall_error_millis));
        self.maybe_crash(true);
        Ok(self.starts_at)
    }

    fn maybe_crash(&mut self, used_disk: bool) {
        let loses_power = used_disk && self.power_is_failing && self.disk.has_failed();
        let crashes = self.crashes_left > 0 && self.random.u8(..4) == 0;
        if loses_power || crashes {
            self.crashes_left = self.crashes_left.saturating_sub(1);
            let down = span(SECOND / 10..SECOND * 30, &mut self.random);
            let is_power = loses_power || self.cluster.weather.strikes(Hazard::PowerCuts, &mut self.random);
            if is_power { self.cut_power(down) } else { self.kill(down) }
        }
    }
}
