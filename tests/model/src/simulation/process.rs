//! One run of the shipped daemon, on the model disk, network, clock and hardware. No decision is made here.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use fastrand::Rng;
use keylet::daemon::Daemon;
use keylet::manager::{ExtraCertificateManager, NodeFlags, Options, Senders};
use keylet::settings::Settings;
use keylet::status::{IdentityStatus, SharedStatus, StatusPublisher};
use keylet::system::{BlockingMode, Machine, Notification, Notifier, System};
use keylet_core::limits;
use keylet_kube::clock::Clock;
use keylet_kube::observable::Observable;
use keylet_kube::pki::{FileKeys, KeyProvider, PkiError, PrivateKey};
use keylet_kube::transport::Dialer;
use keylet_platform::machine::{Description, Serial};
use smol::channel::{self, Receiver, Sender};
use smol::future::{self, BoxedLocal, FutureExt};

use super::cluster::Cluster;
use super::files::{self, BoxConfig};
use super::incident::Hazard;
use super::network::ModelNetwork;
use crate::disk::{Entry, ModelDisk};
use crate::fixtures;

/// A running keylet. Dropping it is a kill.
pub struct Process {
    pub senders: Senders,
    status: SharedStatus,
    extras: SharedStatus,
    future: Pin<Box<dyn Future<Output = Infallible>>>,
    is_woken: Arc<WakeFlag>,
    notifications: Sender<Notification>,
    disk: Arc<ModelDisk>,
    /// The files that the daemon follows, each as it was when last looked at.
    followed: Followed,
    disk_writes: usize,
}

type Followed = Rc<RefCell<Vec<(PathBuf, Option<Entry>)>>>;

struct WakeFlag(AtomicBool);

struct ModelNotifier {
    notifications: Receiver<Notification>,
    disk: Arc<ModelDisk>,
    followed: Followed,
}

struct ModelMachine {
    boot_id: String,
}

/// Makes P-256 keys that follow from a seed, so that a run can be repeated exactly.
struct SeededKeys(Mutex<Rng>);

impl Process {
    /// `boots` is how often the box has been powered up.
    pub fn start(
        cluster: &Rc<RefCell<Cluster>>,
        disk: &Arc<ModelDisk>,
        config: &BoxConfig,
        boots: u64,
        random: Rng,
    ) -> Self {
        let time = cluster.borrow().time.clone();
        let clock = Clock::new(Arc::new(time.clone()));
        let stuck = cluster.clone();
        let system = System {
            max_lifetime: Default::default(),
            dialer: Dialer::new(
                clock.clone(),
                Rc::new(ModelNetwork { cluster: cluster.clone(), time, clock }),
            ),
            disk: disk.clone(),
            keys: Arc::new(SeededKeys(Mutex::new(random))),
            machine: Arc::new(ModelMachine { boot_id: boots.to_string() }),
            blocking: BlockingMode::Inline(Rc::new(move || wait_for_disk(&stuck.borrow()))),
            stall_warning: None,
        };
        let options = Options {
            config: Some(files::CONFIG.into()),
            node_name: None,
            bootstrap_kubeconfig: None,
            credentials: Some(files::CREDENTIALS_DIR.into()),
            node: NodeFlags::default(),
            retry_max: limits::RETRY_MAX,
        };
        let ((notifications, received), followed) = (channel::unbounded(), Followed::default());
        let notifier =
            ModelNotifier { notifications: received, disk: disk.clone(), followed: followed.clone() };
        let store = Arc::new(fixtures::store(disk));
        let daemon = Daemon::new(store, system.clone(), Box::new(notifier), options, parse(&config.text()));
        let (status, senders, extras) = (daemon.status(), daemon.senders(), StatusPublisher::default());
        let extra = keep_extra_certificate(
            config.extra_certificate,
            system,
            status.clone(),
            daemon.senders(),
            extras.clone(),
        );
        Self {
            senders,
            status,
            extras: extras.reader(),
            future: Box::pin(daemon.run().or(extra)),
            is_woken: Arc::new(WakeFlag(AtomicBool::new(true))),
            notifications,
            disk: disk.clone(),
            followed,
            disk_writes: disk.writes(),
        }
    }

    /// Runs the daemon until it waits, if anything has woken it. Returns whether anything had.
    pub fn poll(&mut self) -> bool {
        if !self.is_woken.0.swap(false, Ordering::Relaxed) {
            return false;
        }
        let waker = Waker::from(self.is_woken.clone());
        let _ = self.future.poll(&mut Context::from_waker(&waker));
        // inotify reports the daemon's own writes too.
        if std::mem::replace(&mut self.disk_writes, self.disk.writes()) != self.disk_writes {
            self.notify_changed_files();
        }
        true
    }

    pub fn identity(&self) -> Option<Rc<IdentityStatus>> {
        self.status.identity()
    }

    /// Whether the daemon says that its renewal is held up.
    pub fn shows_stall(&self) -> bool {
        self.status.stall().is_some()
    }

    pub fn extra_identity(&self) -> Option<IdentityStatus> {
        self.extras.extras().first().map(|extra| extra.status.clone())
    }

    pub fn notify(&self, notification: Notification) {
        self.notifications.try_send(notification).unwrap();
    }

    /// Tells the daemon if a file that it follows has changed.
    pub fn notify_changed_files(&self) {
        let mut has_changed = false;
        for (path, seen) in self.followed.borrow_mut().iter_mut() {
            has_changed |= std::mem::replace(seen, self.disk.entry(path)) != *seen;
        }
        if has_changed {
            self.notify(Notification::Files);
        }
    }

    /// Asks for a renewal, as `keylet rotate` does.
    pub fn rotate(&self) {
        future::block_on(future::poll_once(self.senders.commands.renew()));
    }
}

/// Runs the shipped manager of one extra certificate, as the daemon does but without its output directory.
async fn keep_extra_certificate(
    entry: Option<&str>,
    system: System,
    status: SharedStatus,
    senders: Senders,
    publisher: StatusPublisher,
) -> Infallible {
    let Some(entry) = entry else { return future::pending().await };
    let entry = parse(&format!("certificates: [{entry}]")).certificates.remove(0);
    let (state_dir, warning) = (Path::new(fixtures::STATE_DIR), publisher.warnings().register());
    let manager = ExtraCertificateManager::start(&entry, state_dir, &system, &status, warning).await;
    manager.run(&status, &senders, publisher.extra(&entry.output.dir), &Observable::default()).await
}

/// Holds a call to the disk up for as long as that is stuck.
fn wait_for_disk(cluster: &Cluster) -> BoxedLocal<()> {
    if !cluster.incident.has(Hazard::StuckDisk) {
        return Box::pin(async {});
    }
    Box::pin(cluster.time.timer(cluster.incident.end))
}

fn parse(settings: &str) -> Settings {
    Settings::parse(settings.as_bytes(), Path::new(files::CONFIG)).unwrap()
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Notifier for ModelNotifier {
    fn follow(&mut self, paths: &[PathBuf]) {
        *self.followed.borrow_mut() =
            paths.iter().map(|path| (path.clone(), self.disk.entry(path))).collect();
    }

    fn is_mid_write(&mut self) -> bool {
        false
    }

    fn next(&mut self) -> Pin<Box<dyn Future<Output = Notification> + '_>> {
        Box::pin(async { self.notifications.recv().await.unwrap() })
    }
}

impl Machine for ModelMachine {
    fn serials(&self) -> Vec<Serial> {
        vec![Serial { source: "devicetree".to_owned(), value: "0001".to_owned() }]
    }

    fn describe(&self) -> Description {
        Description {
            architecture: "arm",
            kernel: String::new(),
            system: String::new(),
            machine_id: String::new(),
            boot_id: self.boot_id.clone(),
            processors: 1,
            memory_bytes: 64 << 20,
        }
    }

    fn addresses(&self) -> Vec<IpAddr> {
        vec![IpAddr::from([192, 0, 2, 1])]
    }
}

impl KeyProvider for SeededKeys {
    fn generate(&self) -> Result<PrivateKey, PkiError> {
        Ok(fixtures::p256_key(self.0.lock().unwrap().u64(..)))
    }

    fn signing_key(&self, stored: &[u8]) -> Result<Arc<dyn rustls::sign::SigningKey>, PkiError> {
        FileKeys.signing_key(stored)
    }
}
