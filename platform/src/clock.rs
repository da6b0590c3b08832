//! The boot clock and the wall clock, and timers on them.
//!
//! The standard library's wall clock panics on 32-bit musl from 2038, and its monotonic clock stops during
//! suspend, so this module asks the kernel directly.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use async_io::Async;
use rustix::io::Errno;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Returns the milliseconds since boot, suspend included.
pub fn boot_millis() -> i64 {
    millis(clock_gettime(ClockId::Boottime))
}

/// Returns the milliseconds since 1970 by this machine's clock.
pub fn wall_millis() -> i64 {
    millis(clock_gettime(ClockId::Realtime))
}

/// A timer on the boot clock, which keeps counting while the machine is suspended.
pub struct Alarm(Async<OwnedFd>);

impl Alarm {
    /// Creates a timer that is not set.
    pub fn new() -> io::Result<Self> {
        crate::reserve::check_descriptors(crate::reserve::Priority::Task)?;
        timer(TimerfdClockId::Boottime).map(Self)
    }

    /// Waits until [`boot_millis`] reaches `deadline`. With `None` it waits for ever.
    pub async fn until(&self, deadline: Option<i64>) -> io::Result<()> {
        // Zero disarms the timer.
        let millis = deadline.map_or(0, |deadline| deadline.max(1));
        let it_value = Timespec { tv_sec: millis / 1000, tv_nsec: (millis % 1000 * 1_000_000) as _ };
        timerfd_settime(&self.0, TimerfdTimerFlags::ABSTIME, &Itimerspec { it_interval: ZERO, it_value })?;
        expiry(&self.0).await
    }
}

/// Notifies when the wall clock is set or the machine resumes from suspend, without polling.
pub struct ClockSteps(Async<OwnedFd>);

impl ClockSteps {
    /// Starts listening for steps of the clock.
    pub fn new() -> io::Result<Self> {
        let steps = Self(timer(TimerfdClockId::Realtime)?);
        steps.arm()?;
        Ok(steps)
    }

    /// Waits for the next step of the clock.
    pub async fn next(&self) -> io::Result<()> {
        match expiry(&self.0).await {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::CANCELED) => Err(error),
            _ => self.arm(),
        }
    }

    /// Sets a distant timer for the kernel to cancel at the next step.
    fn arm(&self) -> io::Result<()> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let it_value = Timespec { tv_sec: wall_millis() / 1000 + YEAR.as_secs() as i64, tv_nsec: 0 };
        let flags = TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET;
        match timerfd_settime(&self.0, flags, &Itimerspec { it_interval: ZERO, it_value }) {
            // Another step came in between. The timer is armed all the same.
            Ok(_) | Err(Errno::CANCELED) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

fn timer(clock: TimerfdClockId) -> io::Result<Async<OwnedFd>> {
    Async::new_nonblocking(timerfd_create(clock, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?)
}

async fn expiry(timer: &Async<OwnedFd>) -> io::Result<()> {
    timer.read_with(|fd| Ok(rustix::io::read(fd, &mut [0; 8])?)).await.map(drop)
}

fn millis(time: Timespec) -> i64 {
    time.tv_sec.saturating_mul(1000).saturating_add(i64::from(time.tv_nsec as i32) / 1_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alarm_rings_at_its_deadline_and_at_once_for_a_past_one() {
        let alarm = Alarm::new().unwrap();
        let deadline = boot_millis() + 20;
        async_io::block_on(alarm.until(Some(deadline))).unwrap();
        assert!(boot_millis() >= deadline);
        async_io::block_on(alarm.until(Some(0))).unwrap();
    }
}
