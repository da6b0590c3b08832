//! Deadlines that measure a connection's progress, so that a slow link is not taken for a dead one.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use smol::future::FutureExt;

use crate::clock::Clock;

/// Counts the bytes that a connection receives, below TLS, and knows how slow its link is. Clones share both.
#[derive(Clone, Default)]
pub struct Meter(Rc<Readings>);

#[derive(Default)]
struct Readings {
    received: Cell<usize>,
    /// What is added to each timeout.
    allowance: Cell<Duration>,
}

impl Meter {
    pub(super) fn count(&self, bytes: usize) {
        self.0.received.set(self.0.received.get().wrapping_add(bytes));
    }

    /// Lengthens every later timeout in proportion to `setup`, the time that connecting has taken so far.
    pub(super) fn allow_for(&self, setup: Duration) {
        self.0.allowance.set(setup.saturating_mul(limits::SLOW_LINK_FACTOR).min(limits::SLOW_LINK_MAX));
    }

    /// The result of `work`, or how long it had taken when it [`stalled`](Self::stalled).
    pub async fn unless_stalled<T>(
        &self,
        clock: &Clock,
        timeout: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, Duration> {
        async { Ok(work.await) }.or(async { Err(self.stalled(clock, timeout).await) }).await
    }

    /// Waits for a period of `timeout` in which next to nothing arrives, or for [`limits::TRANSFER_MAX`].
    /// Returns how long it has waited.
    pub async fn stalled(&self, clock: &Clock, timeout: Duration) -> Duration {
        let (allowance, mut waited) = (self.0.allowance.get(), Duration::ZERO);
        loop {
            let before = self.0.received.get();
            // A cancelled timer may still wake the process once. In two parts, that is never later than `timeout`.
            clock.sleep(timeout).await;
            clock.sleep(allowance).await;
            waited += timeout + allowance;
            let arrived = self.0.received.get().wrapping_sub(before);
            if arrived < limits::PROGRESS_BYTES || waited >= limits::TRANSFER_MAX {
                return waited;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use keylet_core::time::{BootTime, LocalTime, WallTime};
    use smol::future::{self, BoxedLocal};

    use super::*;
    use crate::clock::TimeSource;

    /// Each sleep ends at the next poll, and its length is added up.
    #[derive(Default)]
    struct Sleeps(Mutex<Duration>);

    impl TimeSource for Sleeps {
        fn now(&self) -> LocalTime {
            LocalTime { boot: BootTime(0), wall: WallTime(0) }
        }

        fn sleep(&self, span: Duration) -> BoxedLocal<()> {
            *self.0.lock().unwrap() += span;
            future::yield_now().boxed_local()
        }

        fn sleep_until(&self, _: BootTime) -> BoxedLocal<()> {
            future::pending().boxed_local()
        }

        fn random(&self) -> u64 {
            0
        }
    }

    #[test]
    fn a_reply_is_given_up_when_it_stops_or_drips_or_never_ends() {
        for (case, setup_seconds, bytes_a_second, given_up_after) in [
            ("silence on a fast link", 0, 0, 30),
            ("silence on a slow link", 8, 0, 70),
            ("silence after a very slow start", 100, 0, 90),
            ("a drip", 0, 10, 30),
            ("a steady reply without end", 0, 2000, 900),
        ] {
            let (meter, sleeps) = (Meter::default(), Arc::new(Sleeps::default()));
            meter.allow_for(Duration::from_secs(setup_seconds));
            let receive = async {
                loop {
                    meter.count(
                        std::mem::take(&mut *sleeps.0.lock().unwrap()).as_secs() as usize * bytes_a_second,
                    );
                    future::yield_now().await;
                }
            };
            let clock = Clock::new(sleeps.clone());
            let waited = future::block_on(meter.stalled(&clock, limits::REQUEST_TIMEOUT).or(receive));
            assert_eq!(waited.as_secs(), given_up_after, "{case}");
        }
    }
}
