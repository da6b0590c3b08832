//! Waiting for conditions. A limit only turns a hang into a failure, so it is generous.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::clock;

/// The timeout of every wait. It is enough for any single step on a heavily loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `probe` gives a value or `limit` has passed. Polls thin out, to spare the CPU.
pub fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let last_try = start.elapsed() > limit;
        match probe() {
            None if !last_try => {}
            outcome => return outcome,
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(400)));
    }
}

/// Polls until `probe` gives a value, and returns it. Panics with `what` at the timeout.
#[track_caller]
pub fn some<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(TIMEOUT, probe) {
        Some(value) => value,
        None => panic!("waited {TIMEOUT:?} in vain for: {what}"),
    }
}

/// Polls until `condition` is true. Panics with `what` at the timeout.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    some(what, || condition().then_some(()));
}

/// Waits until a new timestamp is later than any that exists now. Kubernetes' have whole seconds, and a box's idea of
/// the cluster's time may be a second off.
pub fn for_a_later_timestamp() {
    let latest = clock::now() + 1;
    until("a later timestamp", || clock::now() > latest);
}

/// Asserts that `condition` stays true for `period`. A slow machine can only make this more lenient.
#[track_caller]
pub fn holds(what: &str, period: Duration, mut condition: impl FnMut() -> bool) {
    assert!(poll(period, || (!condition()).then_some(())).is_none(), "no longer true: {what}");
}
