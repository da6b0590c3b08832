//! Everything outside the process that the daemon touches: network, clock, disk, keys and hardware.
//!
//! Each is behind a trait, so that the simulation can run the daemon over models of them.

mod executor;
mod notifier;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use executor::run_tasks;
use keylet_core::limits;
use keylet_core::max_lifetime::MaxLifetime;
use keylet_kube::clock::Clock;
use keylet_kube::observable::Observable;
use keylet_kube::pki::{FileKeys, KeyProvider, KeyStore, PkiError, PrivateKey, TpmKeys};
use keylet_kube::problem::Problem;
use keylet_kube::transport::Dialer;
use keylet_kube::warnings::WarningSlot;
use keylet_platform::deadline_disk::DeadlineDisk;
use keylet_platform::disk::Disk;
use keylet_platform::machine::{self, Description, Serial};
use keylet_platform::reserve::Priority;
use keylet_platform::thread::{self, Job};
use smol::future::{self, BoxedLocal, FutureExt};

pub use self::notifier::{KernelNotifier, Notification, Notifier};

/// Handles to the network, clock, disk, keys and hardware. It is cheap to clone; the default is the real ones.
#[derive(Clone)]
pub struct System {
    /// The network, and with it the clock.
    pub dialer: Dialer,
    /// The cluster's limit on certificates. Like the cluster's time, it is learned from whichever reply has it.
    pub max_lifetime: Rc<Observable<MaxLifetime>>,
    pub disk: Arc<dyn Disk>,
    /// Makes the keys that are stored as files.
    pub keys: Arc<dyn KeyProvider>,
    pub machine: Arc<dyn Machine>,
    pub blocking: BlockingMode,
    /// Where a blocking call that does not return is shown, and as what.
    pub stall_warning: Option<(Rc<WarningSlot>, Rc<Problem>)>,
}

/// The facts that keylet reads about the box itself.
pub trait Machine: Send + Sync {
    /// The hardware's serial numbers, the most reliable first.
    fn serials(&self) -> Vec<Serial>;
    /// What a Node's status says of the box. This may block.
    fn describe(&self) -> Description;
    /// The addresses of the interfaces that have a default route.
    fn addresses(&self) -> Vec<IpAddr>;
}

/// Where calls that block, such as a sync to an SD card, are run.
#[derive(Clone)]
pub enum BlockingMode {
    /// On a short-lived thread, so that the event loop goes on.
    Threads,
    /// On the event loop itself, so that a simulation is repeatable. Each call first waits for the future that
    /// this makes.
    Inline(Rc<dyn Fn() -> BoxedLocal<()>>),
}

impl System {
    pub fn clock(&self) -> &Clock {
        &self.dialer.clock
    }

    /// The same system for work of another priority.
    pub fn with_priority(&self, priority: Priority) -> Self {
        let mut system = self.clone();
        system.dialer.priority = priority;
        system
    }

    /// The same system, but `slot` holds `problem` while one of its blocking calls is stuck.
    pub fn showing_stalls(&self, slot: Rc<WarningSlot>, problem: Problem) -> Self {
        Self { stall_warning: Some((slot, Rc::new(problem))), ..self.clone() }
    }

    /// Runs `work`, which may block, without holding up the event loop.
    pub fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> {
        let (job, result) = thread::job(work);
        self.result_of(job, result)
    }

    /// Apart from [`Self::unblock`], so that it is compiled once for each `T` and not for each closure.
    async fn result_of<T>(&self, job: Job, result: thread::JobResult<T>) -> T {
        Box::pin(self.run(job)).await;
        result.take()
    }

    async fn run(&self, job: Job) {
        let run = async {
            match &self.blocking {
                BlockingMode::Threads => thread::run(self.dialer.priority, job).await,
                BlockingMode::Inline(delay) => {
                    delay().await;
                    job();
                }
            }
        };
        let Some((slot, problem)) = &self.stall_warning else { return run.await };
        let show_stall = async {
            self.clock().sleep(limits::STALL).await;
            slot.set(Some(Problem::clone(problem)));
            future::pending().await
        };
        run.or(show_stall).await;
        slot.set(None);
    }

    /// Makes a private key, off the event loop.
    pub async fn generate_key(&self, store: KeyStore) -> Result<PrivateKey, PkiError> {
        // A slow TPM is not to be shown as a stuck disk.
        let (system, keys): (_, Arc<dyn KeyProvider>) = match store {
            KeyStore::File => (self, self.keys.clone()),
            KeyStore::Tpm => (&Self { stall_warning: None, ..self.clone() }, Arc::new(TpmKeys)),
        };
        system.unblock(move || keys.generate()).await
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
            max_lifetime: Rc::default(),
            disk: Arc::new(DeadlineDisk::default()),
            keys: Arc::new(FileKeys),
            machine: Arc::new(RealMachine),
            blocking: BlockingMode::Threads,
            stall_warning: None,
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
