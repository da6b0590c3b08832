//! Using a store from the event loop.

use std::io::ErrorKind;
use std::sync::Arc;

use crate::store::{self, Store, StoreError};
use crate::system::System;

/// A [`Store`] whose calls run off the event loop, since a sync on an SD card can take seconds.
#[derive(Clone)]
pub struct AsyncStore {
    store: Arc<Store>,
    system: System,
}

type Write = Box<dyn FnOnce(&Store) -> Result<(), StoreError> + Send>;

impl AsyncStore {
    pub fn new(store: Arc<Store>, system: &System) -> Self {
        Self { store, system: system.clone() }
    }

    /// Runs `read` on the store.
    pub async fn read<T: Send + 'static>(&self, read: impl FnOnce(&Store) -> T + Send + 'static) -> T {
        let store = self.store.clone();
        self.system.unblock(move || read(&store)).await
    }

    /// Runs `write` on the store, unless the disk is full or read-only: retrying there would only wear it.
    pub fn write(
        &self,
        write: impl FnOnce(&Store) -> Result<(), StoreError> + Send + 'static,
    ) -> impl Future<Output = Result<(), StoreError>> {
        self.write_boxed(Box::new(write))
    }

    async fn write_boxed(&self, write: Write) -> Result<(), StoreError> {
        let disk = self.system.disk.clone();
        self.read(move |store| {
            let dir = &store.layout().state_dir;
            match disk.check_writable(dir) {
                // A directory that has gone is made again.
                Err(error) if error.kind() != ErrorKind::NotFound => Err(store::cannot_write(dir)(error)),
                _ => write(store),
            }
        })
        .await
    }
}
