//! Keeping the API server's addresses across restarts, for when its name does not resolve.

use std::rc::Rc;

use keylet_kube::observable::Observable;
use keylet_kube::transport::KnownAddresses;

use crate::renewal::AsyncStore;
use crate::system::System;

/// Keeps the dialer's [`KnownAddresses`] and their file in step.
pub(super) struct AddressKeeper {
    store: AsyncStore,
    known: Rc<Observable<KnownAddresses>>,
    /// What the file holds, or what last failed to be written to it.
    stored: KnownAddresses,
    seen: Option<u64>,
}

impl AddressKeeper {
    pub fn new(store: AsyncStore, system: &System) -> Self {
        Self {
            store,
            known: system.dialer.known_addresses.clone(),
            stored: KnownAddresses::default(),
            seen: None,
        }
    }

    /// Reads the file. What this process has learned already, as `join` has by discovery, is newer and stays.
    pub async fn load(&mut self) {
        self.stored = self.store.read(|store| store.load_addresses()).await;
        if self.known.get() == KnownAddresses::default() {
            self.known.set(self.stored.clone());
        }
    }

    /// Waits until there may be something to save.
    pub async fn changed(&mut self) {
        self.known.changed(&mut self.seen).await;
    }

    /// Writes the file if the addresses have changed. A disk that refuses is reported by the next renewal.
    pub async fn save(&mut self) {
        let known = self.known.get();
        if std::mem::replace(&mut self.stored, known.clone()) != known {
            let _ = self.store.write(move |store| store.save_addresses(&known)).await;
        }
    }
}
