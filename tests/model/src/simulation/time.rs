//! Virtual time. It stands still while the daemon runs, and then jumps to the next timer.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use keylet_core::time::{BootTime, ClusterTime, LocalTime, WallTime};
use keylet_kube::clock::TimeSource;
use smol::future::BoxedLocal;

use crate::fixtures::EPOCH;

/// The true time, the box's two clocks, and the timers that are waiting. Clones share them.
#[derive(Clone)]
pub struct VirtualTime(Arc<Mutex<State>>);

struct State {
    now: ClusterTime,
    booted_at: ClusterTime,
    /// The box's wall clock, less the true time.
    wall_error_millis: i64,
    /// By deadline, and then by the order in which they were made.
    timers: BTreeMap<(ClusterTime, u64), Waker>,
    timers_made: u64,
    random: Rng,
}

/// A future that ends at a true time.
pub struct Timer {
    time: VirtualTime,
    key: (ClusterTime, u64),
}

impl VirtualTime {
    pub fn new(random: Rng) -> Self {
        let (now, booted_at, timers) = (EPOCH, EPOCH, BTreeMap::new());
        Self(Arc::new(Mutex::new(State {
            now,
            booted_at,
            wall_error_millis: 0,
            timers,
            timers_made: 0,
            random,
        })))
    }

    /// The true time, which is also the cluster's.
    pub fn truth(&self) -> ClusterTime {
        self.state().now
    }

    pub fn next_deadline(&self) -> Option<ClusterTime> {
        self.state().timers.first_key_value().map(|((deadline, _), _)| *deadline)
    }

    /// Moves on to `time`, and wakes the timers that have ended.
    pub fn advance_to(&self, time: ClusterTime) {
        let ended = {
            let mut state = self.state();
            state.now = state.now.max(time);
            let first_later = (state.now, u64::MAX);
            let later = state.timers.split_off(&first_later);
            std::mem::replace(&mut state.timers, later)
        };
        ended.into_values().for_each(Waker::wake);
    }

    pub fn timer(&self, deadline: ClusterTime) -> Timer {
        let mut state = self.state();
        state.timers_made += 1;
        Timer { time: self.clone(), key: (deadline, state.timers_made) }
    }

    /// Starts the boot clock again from zero at `time`.
    pub fn boot_at(&self, time: ClusterTime) {
        self.state().booted_at = time;
    }

    pub fn wall_error_millis(&self) -> i64 {
        self.state().wall_error_millis
    }

    pub fn set_wall_error_millis(&self, error: i64) {
        self.state().wall_error_millis = error;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl TimeSource for VirtualTime {
    fn now(&self) -> LocalTime {
        let state = self.state();
        LocalTime {
            boot: BootTime(0) + state.now.since(state.booted_at),
            wall: WallTime(state.now.0 + state.wall_error_millis),
        }
    }

    fn sleep(&self, span: Duration) -> BoxedLocal<()> {
        Box::pin(self.timer(self.truth() + span))
    }

    fn sleep_until(&self, time: BootTime) -> BoxedLocal<()> {
        self.sleep(time.since(self.now().boot))
    }

    fn random(&self) -> u64 {
        self.state().random.u64(..)
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        let mut state = self.time.state();
        if state.now >= self.key.0 {
            return Poll::Ready(());
        }
        let replaced = state.timers.insert(self.key, context.waker().clone());
        // Dropping a waker can drop a task, whose own timers need the lock.
        drop(state);
        drop(replaced);
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let waker = self.time.state().timers.remove(&self.key);
        drop(waker);
    }
}
