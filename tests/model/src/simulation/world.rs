//! A box and its cluster in virtual time: running the daemon, stopping it, and noting when something was wrong.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keylet::status::IdentityStatus;
use keylet::store::StoredState;
use keylet::system::Notification;
use keylet_core::time::ClusterTime;
use keylet_kube::jwt::Claims;

use super::cluster::Cluster;
use super::files::{self, Bootstrap, BoxConfig};
use super::incident::{HOUR, Hazard, SECOND, random_span};
use super::invariants::{Checked, InvariantChecker, Violation, require};
use super::process::Process;
use super::time::VirtualTime;
use super::{Bug, Stats};
use crate::disk::ModelDisk;
use crate::fixtures::{self, EPOCH};

/// More polls than this, with time standing still, are a daemon that spins.
const POLLS_AN_INSTANT: u32 = 200;

/// Everything in one simulation.
pub struct World {
    pub time: VirtualTime,
    pub random: Rng,
    pub cluster: Rc<RefCell<Cluster>>,
    pub disk: Arc<ModelDisk>,
    pub config: BoxConfig,
    /// The credentials in the bootstrap kubeconfigs.
    pub bootstraps: Vec<Bootstrap>,
    pub process: Option<Process>,
    pub checker: InvariantChecker,
    /// How many more times this incident may kill the process.
    pub crashes_left: u32,
    pub last_wrong: LastWrong,
    pub stats: Stats,
    pub bug: Option<Bug>,
    has_clock_battery: bool,
    /// When the process starts again, while it is not running.
    starts_at: ClusterTime,
}

/// The last moment at which each thing that the box keeps up was seen not to be in order.
#[derive(Clone, Copy, Debug)]
pub struct LastWrong {
    /// It had no certificate that works, or did not know that it had.
    pub identity: ClusterTime,
    pub extra_certificate: ClusterTime,
    pub check_in: ClusterTime,
    pub node: ClusterTime,
    pub token: ClusterTime,
}

impl World {
    pub fn new(lifetime: Duration, bug: Option<Bug>, mut random: Rng) -> Self {
        let time = VirtualTime::new(random.fork());
        let cluster = Cluster { bug, ..Cluster::new(&time, lifetime, random.fork()) };
        Self {
            time,
            cluster: Rc::new(RefCell::new(cluster)),
            disk: ModelDisk::new(),
            config: BoxConfig::random(&mut random),
            bootstraps: Vec::new(),
            process: None,
            checker: InvariantChecker::default(),
            crashes_left: 0,
            last_wrong: LastWrong {
                identity: EPOCH,
                extra_certificate: EPOCH,
                check_in: EPOCH,
                node: EPOCH,
                token: EPOCH,
            },
            stats: Stats::default(),
            bug,
            has_clock_battery: random.bool(),
            starts_at: EPOCH,
            random,
        }
    }

    pub fn now(&self) -> ClusterTime {
        self.time.truth()
    }

    pub fn run_until(&mut self, end: ClusterTime) -> Checked {
        self.run_for_at_most(u64::MAX, end)
    }

    /// Runs until `end`, or until the daemon has been woken `wake_ups` times.
    pub fn run_for_at_most(&mut self, wake_ups: u64, end: ClusterTime) -> Checked {
        for _ in 0..wake_ups {
            self.note_what_is_wrong();
            if self.now() >= end {
                break;
            }
            self.run_instant()?;
            self.note_what_is_wrong();
            let next = if self.process.is_some() { self.time.next_deadline() } else { Some(self.starts_at) };
            self.time.advance_to(next.map_or(end, |next| next.min(end)));
        }
        Ok(())
    }

    /// Whether the daemon runs, has a certificate that the cluster accepts, and knows it.
    pub fn is_valid(&self) -> bool {
        self.identity().is_some_and(|status| {
            status.state.is_usable()
                && status.leaf().is_some_and(|leaf| self.cluster.borrow().accepts(leaf, self.now()))
        })
    }

    pub fn identity(&self) -> Option<Rc<IdentityStatus>> {
        self.process.as_ref()?.identity()
    }

    /// What a start would find on the disk, were the disk sound.
    pub fn stored(&self) -> StoredState {
        let disk = self.disk.fork();
        disk.heal();
        fixtures::store(&disk).load().unwrap()
    }

    /// Writes the configuration and the bootstrap kubeconfigs as they now are.
    pub fn write_files(&mut self) {
        log::info!("{:?}, {:?}", self.config, self.bootstraps);
        self.disk.put(Path::new(files::CONFIG), self.config.text());
        self.config.write_bootstraps(&self.disk, &self.bootstraps, &self.cluster.borrow().ca);
        self.with_process(Process::notify_changed_files);
    }

    pub fn with_process(&self, act: impl FnOnce(&Process)) {
        if let Some(process) = &self.process {
            act(process);
        }
    }

    /// Kills the process, which starts again after `down`.
    pub fn kill(&mut self, down: Duration) {
        log::info!("stopped for {down:?}");
        (self.process, self.starts_at) = (None, self.now() + down);
    }

    pub fn cut_power(&mut self, down: Duration) {
        log::info!("power cut");
        self.kill(down);
        self.disk.cut_power(&mut |fates| self.random.usize(..fates));
        self.cluster.borrow_mut().failing_disk = None;
        self.time.boot_at(self.starts_at);
        if !self.has_clock_battery {
            self.time.set_wall_error_millis(-self.starts_at.0);
        }
        self.stats.power_cuts += 1;
    }

    /// Lets time pass while the process does not run. Its connections do not survive that.
    pub fn suspend_until(&mut self, end: ClusterTime) {
        if end > self.now() {
            log::info!("suspended for {:?}", end.since(self.now()));
            self.cluster.borrow_mut().link_resets += 1;
            self.time.advance_to(end);
            // The kernel reports a resume as a step of the clock.
            self.with_process(|process| process.notify(Notification::Network));
        }
    }

    /// Runs the daemon until it has nothing more to do at this instant, checking the invariants at each step.
    fn run_instant(&mut self) -> Checked {
        let now = self.now();
        if self.process.is_none() && now >= self.starts_at {
            self.start()?;
        }
        for _ in 0..POLLS_AN_INSTANT {
            let writes = self.disk.writes();
            let Some(process) = self.process.as_mut() else { return Ok(()) };
            if !process.poll() {
                return Ok(());
            }
            let mut cluster = self.cluster.borrow_mut();
            let attempts = cluster.attempts;
            self.stats.attempts += attempts as u64;
            self.checker.check_requests(&mut cluster, now)?;
            if let Some(status) = process.identity()
                && self.checker.check_status(&status, &cluster, self.config.renew_after(), now)?
            {
                self.stats.promotions += 1;
                if self.bug == Some(Bug::RenewsInALoop) {
                    process.rotate();
                }
            }
            if self.bug == Some(Bug::NeverBacksOff) && attempts > 0 {
                process.notify(Notification::Network);
            }
            drop(cluster);
            self.maybe_crash(attempts > 0 || self.disk.writes() > writes);
        }
        require(false, Violation::Spinning)
    }

    fn start(&mut self) -> Checked {
        log::info!("start, wall clock off by {} ms", self.time.wall_error_millis());
        let on_disk = self.stored().current;
        self.checker.started(on_disk.as_ref().map(|current| current.pair.leaf()), &self.cluster.borrow())?;
        if self.bug == Some(Bug::ForgetsPendingKey) {
            self.disk.set(&fixtures::layout().pending(), None);
        }
        let process = Process::start(
            &self.cluster,
            &self.disk,
            &self.config,
            self.stats.power_cuts,
            self.random.fork(),
        );
        if self.bug == Some(Bug::RenewsAtEveryStart) {
            process.rotate();
        }
        self.process = Some(process);
        self.stats.starts += 1;
        Ok(())
    }

    fn maybe_crash(&mut self, has_acted: bool) {
        let loses_power = self.cluster.borrow().failing_disk.is_some() && self.disk.has_failed();
        if loses_power || (has_acted && self.crashes_left > 0 && self.random.u8(..4) == 0) {
            self.crashes_left = self.crashes_left.saturating_sub(1);
            let down = random_span(SECOND / 10..SECOND * 30, &mut self.random);
            let is_power_cut = loses_power || self.cluster.borrow_mut().hits(Hazard::PowerCuts);
            if is_power_cut { self.cut_power(down) } else { self.kill(down) }
        }
    }

    fn note_what_is_wrong(&mut self) {
        let (now, cluster, config) = (self.now(), self.cluster.borrow(), &self.config);
        // It may be for another server than the cluster's, so only its dates are judged.
        let has_extra = || {
            let extra = self.process.as_ref().and_then(Process::extra_identity);
            extra.is_some_and(|extra| {
                extra.state.is_usable() && extra.leaf().is_some_and(|leaf| now < leaf.not_after)
            })
        };
        let checked_in = cluster.lease.as_ref().and_then(|lease| lease.check_in.as_ref()).map(|(_, at)| *at);
        let token_end = || Claims::of(self.disk.text(Path::new(files::TOKEN_FILE))?.as_bytes())?.expires_at;
        let mut last = self.last_wrong;
        for (last_wrong, is_right) in [
            (&mut last.identity, self.is_valid()),
            (&mut last.extra_certificate, config.extra_certificate.is_none() || has_extra()),
            (&mut last.check_in, checked_in.is_some_and(|at| now < at + self.longest_check_in_gap())),
            (
                &mut last.node,
                !config.keeps_node() || cluster.node.as_ref().is_some_and(|node| node.is_ready(now)),
            ),
            (&mut last.token, !config.keeps_token() || token_end() > Some(now.seconds())),
        ] {
            if !is_right {
                *last_wrong = now;
            }
        }
        self.last_wrong = last;
    }

    /// The interval, its jitter, and time to fail over.
    pub fn longest_check_in_gap(&self) -> Duration {
        self.config.check_in + self.config.check_in / 10 + HOUR
    }
}
