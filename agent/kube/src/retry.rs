//! When to try a failed operation again. Every retry loop outside the core's own schedules uses this.

use std::time::Duration;

use keylet_core::backoff::Backoff;
use keylet_core::limits;
use keylet_core::time::BootTime;

use crate::clock::Clock;

/// The retry timer of one operation: exponential back-off with jitter, which obeys a server's `Retry-After`.
pub struct Retry {
    clock: Clock,
    backoff: Backoff,
    max_delay: Duration,
    /// When the next attempt is due. `None` while none has failed.
    due: Option<BootTime>,
    /// The end of the pause that the server asked for.
    not_before: BootTime,
}

impl Retry {
    /// The delay starts at about `first_delay` and doubles up to `max_delay`.
    pub fn new(clock: &Clock, first_delay: Duration, max_delay: Duration) -> Self {
        let backoff = Backoff::new(first_delay, clock.random());
        Self { clock: clock.clone(), backoff, max_delay, due: None, not_before: BootTime(0) }
    }

    /// Changes the longest delay, from the next failure on.
    pub fn set_max_delay(&mut self, max_delay: Duration) {
        self.max_delay = max_delay;
    }

    /// Schedules the next attempt. `retry_after` is the pause that the server asked for, if it did.
    pub fn failed(&mut self, retry_after: Option<Duration>) {
        let now = self.clock.local().boot;
        self.not_before = now + retry_after.unwrap_or_default().min(limits::RETRY_AFTER_MAX);
        self.due = Some(self.not_before.max(now + self.backoff.next_delay(self.max_delay)));
    }

    /// Cancels any scheduled attempt, and starts the back-off over.
    pub fn succeeded(&mut self) {
        self.backoff.reset();
        (self.due, self.not_before) = (None, BootTime(0));
    }

    /// Brings a scheduled attempt forward to `delay` from now, but never into the server's pause.
    pub fn retry_within(&mut self, delay: Duration) {
        let soon = self.not_before.max(self.clock.local().boot + delay);
        self.due = self.due.map(|due| due.min(soon));
    }

    /// When the next attempt is due. `None` while none has failed.
    pub fn due(&self) -> Option<BootTime> {
        self.due
    }

    /// Waits until the next attempt is due, or for ever while none has failed.
    pub async fn wait(&self) {
        self.clock.sleep_until(self.due).await;
    }

    /// [`Retry::failed`] and then [`Retry::wait`], for a loop that has nothing else to wait for.
    pub async fn back_off(&mut self, retry_after: Option<Duration>) {
        self.failed(retry_after);
        self.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use keylet_core::time::{LocalTime, WallTime};
    use smol::future::{self, BoxedLocal};

    use super::*;
    use crate::clock::TimeSource;

    const SECOND: Duration = Duration::from_secs(1);

    /// A clock that stands at boot.
    struct Stopped;

    impl TimeSource for Stopped {
        fn now(&self) -> LocalTime {
            LocalTime { boot: BootTime(0), wall: WallTime(0) }
        }

        fn sleep(&self, _: Duration) -> BoxedLocal<()> {
            Box::pin(future::pending())
        }

        fn sleep_until(&self, _: BootTime) -> BoxedLocal<()> {
            Box::pin(future::pending())
        }

        fn random(&self) -> u64 {
            7
        }
    }

    fn retry() -> Retry {
        Retry::new(&Clock::new(Arc::new(Stopped)), SECOND, SECOND * 8)
    }

    fn delay(retry: &Retry) -> Option<Duration> {
        retry.due().map(|due| due.since(BootTime(0)))
    }

    #[test]
    fn the_delay_doubles_up_to_its_limit_and_a_success_ends_it() {
        let mut retry = retry();
        for most in [1, 2, 4, 8, 8] {
            retry.failed(None);
            assert!((SECOND * most / 2..=SECOND * most).contains(&delay(&retry).unwrap()));
        }
        retry.succeeded();
        retry.retry_within(SECOND);
        assert_eq!(delay(&retry), None);
        retry.failed(None);
        assert!(delay(&retry).unwrap() <= SECOND);
    }

    #[test]
    fn retry_after_outlasts_the_limit_and_any_hurry_but_is_itself_limited() {
        let mut retry = retry();
        retry.failed(Some(SECOND * 60));
        retry.retry_within(Duration::ZERO);
        assert_eq!(delay(&retry), Some(SECOND * 60));
        retry.failed(Some(Duration::MAX));
        assert_eq!(delay(&retry), Some(limits::RETRY_AFTER_MAX));
        retry.failed(None);
        retry.retry_within(Duration::ZERO);
        assert_eq!(delay(&retry), Some(Duration::ZERO));
    }
}
