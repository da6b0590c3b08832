//! What a volume's task shares with the check-in: its report one way, and the check-in's connection the other.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use keylet_kube::api::Client;
use keylet_kube::api::lease::VolumeReport;
use keylet_kube::observable::Observable;
use smol::lock::Mutex;

/// The client with which the box has just checked in. Its connection closes once every volume has had its turn.
pub type CheckInClient = Rc<Mutex<Client>>;

/// All the volumes that have a task.
#[derive(Default)]
pub(super) struct Volumes {
    slots: RefCell<Vec<Weak<Slot>>>,
    /// Notified when a report has changed.
    pub changes: Rc<Observable<()>>,
}

struct Slot {
    report: RefCell<VolumeReport>,
    follows_check_ins: bool,
    client: RefCell<Option<CheckInClient>>,
    checked_in: Observable<()>,
}

/// Publishes the report of one volume, and withdraws it when dropped.
pub struct VolumePublisher {
    slot: Rc<Slot>,
    changes: Rc<Observable<()>>,
}

impl Volumes {
    pub fn register(&self, report: VolumeReport, follows_check_ins: bool) -> VolumePublisher {
        let (client, checked_in) = Default::default();
        let slot = Rc::new(Slot { report: report.into(), follows_check_ins, client, checked_in });
        let mut slots = self.slots.borrow_mut();
        slots.retain(|slot| slot.strong_count() > 0);
        slots.push(Rc::downgrade(&slot));
        self.changes.notify();
        VolumePublisher { slot, changes: self.changes.clone() }
    }

    pub fn reports(&self) -> Vec<VolumeReport> {
        self.slots.borrow().iter().filter_map(|slot| Some(slot.upgrade()?.report.borrow().clone())).collect()
    }

    /// Takes `client` and gives it to the volumes that are refreshed at a check-in, if there are any.
    pub fn offer(&self, client: &mut Option<Client>) {
        let mut shared = None;
        for slot in self.slots.borrow().iter().filter_map(Weak::upgrade).filter(|slot| slot.follows_check_ins)
        {
            shared = shared.or_else(|| Some(Rc::new(Mutex::new(client.take()?))));
            slot.client.replace(shared.clone());
            slot.checked_in.notify();
        }
    }
}

impl VolumePublisher {
    /// An unchanged report wakes nobody.
    pub fn update(&self, change: &dyn Fn(&mut VolumeReport)) {
        let mut report = self.slot.report.borrow_mut();
        let before = report.clone();
        change(&mut report);
        if *report != before {
            self.changes.notify();
        }
    }

    /// Whether the box has checked in since the client was last taken.
    pub fn has_check_in_client(&self) -> bool {
        self.slot.client.borrow().is_some()
    }

    pub fn take_check_in_client(&self) -> Option<CheckInClient> {
        self.slot.client.take()
    }

    /// Waits until [`Self::has_check_in_client`].
    pub async fn check_in(&self) {
        let mut seen = None;
        while !self.has_check_in_client() {
            self.slot.checked_in.changed(&mut seen).await;
        }
    }
}

impl Drop for VolumePublisher {
    fn drop(&mut self) {
        self.changes.notify();
    }
}
