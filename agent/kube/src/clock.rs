//! Time as one process sees it: the machine's clocks, timers, and what it has learned of the cluster's time.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use event_listener::Event;
use keylet_core::cluster_time::ClusterClock;
use keylet_core::time::{BootTime, ClusterTime, LocalTime, Now, WallTime};
use keylet_platform::clock::{Alarm, boot_millis, wall_millis};
use smol::Timer;
use smol::future::{self, BoxedLocal, FutureExt};

/// The machine's clocks and timers. The simulation supplies virtual ones.
pub trait TimeSource: Send + Sync {
    /// Reads the boot clock and the wall clock.
    fn now(&self) -> LocalTime;
    /// Waits for `span`. Time spent in suspend need not count.
    fn sleep(&self, span: Duration) -> BoxedLocal<()>;
    /// Waits until the boot clock reads `time`. Time spent in suspend counts.
    fn sleep_until(&self, time: BootTime) -> BoxedLocal<()>;
    /// A random number, for jitter and for names that must not repeat. It is not for keys.
    fn random(&self) -> u64;
}

/// A shared handle to the process's time.
/// Scheduling and TLS read the same one; the default is the real clock.
#[derive(Clone)]
pub struct Clock {
    source: Arc<dyn TimeSource>,
    cluster: Arc<Mutex<ClusterClock>>,
    jumps: Arc<Jumps>,
}

/// The counter behind [`Clock::jumps`], and those who wait for it to change.
#[derive(Default)]
struct Jumps {
    count: AtomicU32,
    event: Event,
}

impl Clock {
    /// A clock that knows nothing of the cluster's time yet.
    pub fn new(source: Arc<dyn TimeSource>) -> Self {
        Self { source, cluster: Arc::default(), jumps: Arc::default() }
    }

    /// The boot time, and the best estimate of the cluster's time.
    pub fn now(&self) -> Now {
        self.with(|clock, local| clock.now(local))
    }

    /// The machine's own two clocks.
    pub fn local(&self) -> LocalTime {
        self.source.now()
    }

    /// Reads or updates what is known of the cluster's time.
    pub fn with<T>(&self, act: impl FnOnce(&mut ClusterClock, LocalTime) -> T) -> T {
        act(&mut self.cluster.lock().unwrap_or_else(PoisonError::into_inner), self.local())
    }

    /// Learns the cluster's time from the `Date` of a verified server's reply, which may have been under way for `delay`.
    pub fn observe_date(&self, date: ClusterTime, delay: Duration) {
        let before = self.now();
        self.with(|clock, local| clock.observe_date(local, date, delay));
        if self.now().has_jumped_since(before) {
            self.jumps.count.fetch_add(1, Ordering::SeqCst);
            self.jumps.event.notify(usize::MAX);
        }
    }

    /// How often a reply has changed the cluster's time by so much that timers must be set again.
    pub fn jumps(&self) -> u32 {
        self.jumps.count.load(Ordering::SeqCst)
    }

    /// Waits until [`Self::jumps`] differs from `seen`, so that a jump just before the call is not missed.
    pub async fn jumped_since(&self, seen: u32) {
        let next = self.jumps.event.listen();
        if self.jumps() == seen {
            next.await;
        }
    }

    /// Waits for `span`.
    pub fn sleep(&self, span: Duration) -> BoxedLocal<()> {
        self.source.sleep(span)
    }

    /// Waits until `time`, suspend included, or for ever if there is none.
    pub async fn sleep_until(&self, time: Option<BootTime>) {
        match time {
            Some(time) => self.source.sleep_until(time).await,
            None => future::pending().await,
        }
    }

    /// The result of `work`, or `None` if it takes longer than `limit`.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let overrun = async {
            self.sleep(limit).await;
            None
        };
        async { Some(work.await) }.or(overrun).await
    }

    /// See [`TimeSource::random`].
    pub fn random(&self) -> u64 {
        self.source.random()
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::new(Arc::new(SystemClock))
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("<clock>")
    }
}

/// The kernel's clocks and timers.
struct SystemClock;

impl TimeSource for SystemClock {
    fn now(&self) -> LocalTime {
        LocalTime { boot: BootTime(boot_millis()), wall: WallTime(wall_millis()) }
    }

    fn sleep(&self, span: Duration) -> BoxedLocal<()> {
        Box::pin(async move {
            Timer::after(span).await;
        })
    }

    fn sleep_until(&self, time: BootTime) -> BoxedLocal<()> {
        Box::pin(async move {
            // An alarm takes a descriptor. Without one, a timer that misses suspend is better than none.
            if async { Alarm::new()?.until(Some(time.0)).await }.await.is_err() {
                Timer::after(time.since(Self.now().boot)).await;
            }
        })
    }

    /// The clock stands in if the kernel has no randomness to give.
    fn random(&self) -> u64 {
        let random = ring::rand::generate::<[u8; 8]>(&ring::rand::SystemRandom::new());
        random.map_or(boot_millis().unsigned_abs(), |bytes| u64::from_ne_bytes(bytes.expose()))
    }
}

/// [`Clock::local`] on the real clock, for code that has no [`Clock`] because it is never simulated.
pub fn local_time() -> LocalTime {
    SystemClock.now()
}

/// [`Clock::timeout`] on the real clock, for code that has no [`Clock`] because it is never simulated.
pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let overrun = async {
        Timer::after(limit).await;
        None
    };
    async { Some(work.await) }.or(overrun).await
}
