//! The process's one view of time, shared by scheduling and TLS.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use keylet_core::cluster_time::ClusterClock;
use keylet_core::time::{BootTime, LocalTime, Now, WallTime};
use keylet_platform::clock::{boot_millis, wall_millis};
use smol::Timer;
use smol::future::FutureExt;

#[derive(Clone, Debug, Default)]
pub struct Clock(Arc<Mutex<ClusterClock>>);

impl Clock {
    pub fn now(&self) -> Now {
        self.with(|clock, local| clock.now(local))
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut ClusterClock, LocalTime) -> T) -> T {
        act(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), local_time())
    }
}

pub fn local_time() -> LocalTime {
    LocalTime { boot: BootTime(boot_millis()), wall: WallTime(wall_millis()) }
}

/// The result of `work`, or `None` if it takes longer than `limit`.
pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let overrun = async {
        Timer::after(limit).await;
        None
    };
    async { Some(work.await) }.or(overrun).await
}

/// For jitter. The clock stands in if the kernel has no randomness to give.
pub fn seed() -> u64 {
    let random = ring::rand::generate::<[u8; 8]>(&ring::rand::SystemRandom::new());
    random.map_or(boot_millis().unsigned_abs(), |bytes| u64::from_ne_bytes(bytes.expose()))
}

/// Waits until `time`, suspend included, or for ever if there is none.
pub async fn sleep_until(time: Option<BootTime>) {
    let Some(time) = time else { return smol::future::pending().await };
    let slept = async { keylet_platform::clock::Alarm::new()?.until(Some(time.0)).await };
    if slept.await.is_err() {
        smol::Timer::after(time.since(local_time().boot)).await;
    }
}
