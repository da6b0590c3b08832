//! Notifications from the kernel: a followed file, the network or the clock has changed.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;

use keylet_core::limits;
use keylet_platform::clock::ClockSteps;
use keylet_platform::netlink::NetworkChanges;
use keylet_platform::watch::Watcher;
use smol::future::{self, FutureExt};

/// A hint that something outside the process has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notification {
    /// One of the followed files may have changed.
    Files,
    /// A request that failed may work now: a link or route came up, the box resumed, or its clock was set.
    Network,
}

/// A source of [`Notification`]s.
pub trait Notifier {
    /// Sets the files whose changes are reported, in place of the earlier ones.
    fn follow(&mut self, paths: &[PathBuf]);
    /// Whether another program is in the middle of writing a followed file.
    fn is_mid_write(&mut self) -> bool;
    /// Waits for the next notification. Dropping the future loses none.
    fn next(&mut self) -> Pin<Box<dyn Future<Output = Notification> + '_>>;
}

/// Notifications from inotify, netlink and a timerfd.
pub struct KernelNotifier {
    files: Watcher,
    network: Option<NetworkChanges>,
    clock_steps: Option<ClockSteps>,
}

impl KernelNotifier {
    /// Starts listening. Where the kernel refuses a source, keylet is only slower to notice.
    pub fn start() -> Self {
        Self {
            files: Watcher::new(limits::POLL_INTERVAL, limits::WRITE_SETTLE),
            network: or_warn("changes of the network", NetworkChanges::new()),
            clock_steps: or_warn("steps of the clock", ClockSteps::new()),
        }
    }
}

impl Notifier for KernelNotifier {
    fn follow(&mut self, paths: &[PathBuf]) {
        self.files.follow(paths);
    }

    fn is_mid_write(&mut self) -> bool {
        self.files.is_mid_write()
    }

    fn next(&mut self) -> Pin<Box<dyn Future<Output = Notification> + '_>> {
        let files = async {
            self.files.changed().await;
            Notification::Files
        };
        let network = async {
            match &self.network {
                Some(changes) if changes.next().await.is_ok() => Notification::Network,
                _ => future::pending().await,
            }
        };
        // A step may be the resume from a suspend, or the end of a wrong time that made TLS fail.
        let clock_step = async {
            match &self.clock_steps {
                Some(steps) if steps.next().await.is_ok() => Notification::Network,
                _ => future::pending().await,
            }
        };
        Box::pin(files.or(network).or(clock_step))
    }
}

fn or_warn<T>(what: &str, source: io::Result<T>) -> Option<T> {
    source.inspect_err(|error| log::warn!("cannot listen for {what}: {error}")).ok()
}
