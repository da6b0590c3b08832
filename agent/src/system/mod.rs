//! Everything outside the process that the daemon touches: network, clock, disk, keys and hardware.
//!
//! Each is behind a trait, so that the simulation can run the daemon over models of them.

mod notifier;

use std::net::IpAddr;
use std::sync::Arc;

use keylet_core::limits;
use keylet_kube::clock::Clock;
use keylet_kube::pki::{FileKeys, KeyProvider, PkiError, PrivateKey};
use keylet_kube::transport::Dialer;
use keylet_platform::disk::{Disk, RealDisk};
use keylet_platform::machine::{self, Description, Serial};

pub use self::notifier::{KernelNotifier, Notification, Notifier};

/// Handles to the network, clock, disk, keys and hardware. It is cheap to clone; the default is the real ones.
#[derive(Clone)]
pub struct System {
    /// The network, and with it the clock.
    pub dialer: Dialer,
    pub disk: Arc<dyn Disk>,
    pub keys: Arc<dyn KeyProvider>,
    pub machine: Arc<dyn Machine>,
    pub blocking: BlockingMode,
}

/// The facts that keylet reads about the box itself.
pub trait Machine: Send + Sync {
    /// The hardware's serial numbers, the most reliable first.
    fn serials(&self) -> Vec<Serial>;
    /// What a Node's status says of the box.
    fn describe(&self) -> Description;
    /// The addresses of the interfaces that have a default route.
    fn addresses(&self) -> Vec<IpAddr>;
}

/// Where calls that block, such as a sync to an SD card, are run.
#[derive(Clone, Copy)]
pub enum BlockingMode {
    /// On a short-lived thread, so that the event loop goes on.
    Threads,
    /// On the event loop itself, so that a simulation is repeatable.
    Inline,
}

impl System {
    pub fn clock(&self) -> &Clock {
        &self.dialer.clock
    }

    /// Runs `work`, which may block, without holding up the event loop.
    pub fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> {
        // Boxed, so that the thread pool's code is compiled once for each `T` and not for each closure.
        self.blocking.run(Box::new(work))
    }

    /// Makes a private key, off the event loop.
    pub async fn generate_key(&self) -> Result<PrivateKey, PkiError> {
        let keys = self.keys.clone();
        self.unblock(move || keys.generate()).await
    }

    /// The addresses that the box goes by: those that are `configured`, else those that it has.
    pub fn node_addresses(&self, configured: &[IpAddr]) -> Vec<IpAddr> {
        if !configured.is_empty() {
            return configured.to_vec();
        }
        let mut addresses = self.machine.addresses();
        // A serving certificate also has room for two DNS names.
        addresses.truncate(limits::ALT_NAMES - 2);
        addresses
    }
}

impl Default for System {
    fn default() -> Self {
        Self {
            dialer: Dialer::default(),
            disk: Arc::new(RealDisk),
            keys: Arc::new(FileKeys),
            machine: Arc::new(RealMachine),
            blocking: BlockingMode::Threads,
        }
    }
}

impl BlockingMode {
    async fn run<T: Send + 'static>(self, work: Box<dyn FnOnce() -> T + Send>) -> T {
        match self {
            Self::Threads => smol::unblock(work).await,
            Self::Inline => work(),
        }
    }
}

struct RealMachine;

impl Machine for RealMachine {
    fn serials(&self) -> Vec<Serial> {
        machine::serials()
    }

    fn describe(&self) -> Description {
        machine::describe()
    }

    fn addresses(&self) -> Vec<IpAddr> {
        keylet_platform::addresses::stable_global().unwrap_or_default()
    }
}
