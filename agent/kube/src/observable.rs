//! A value that one task sets and others wait on.

use std::cell::{Cell, RefCell};

use event_listener::Event;

/// A value that one task sets and others wait on, like a watch channel on a single thread.
#[derive(Default)]
pub struct Observable<T> {
    value: RefCell<T>,
    version: Cell<u64>,
    changed: Event,
}

impl<T: Clone + PartialEq> Observable<T> {
    pub fn get(&self) -> T {
        self.value.borrow().clone()
    }

    /// Replaces the value, and wakes the waiting tasks if it differs from the old one.
    pub fn set(&self, value: T) {
        if *self.value.borrow() != value {
            self.value.replace(value);
            self.notify();
        }
    }

    /// Wakes the waiting tasks as if the value had changed.
    pub fn notify(&self) {
        self.version.set(self.version.get() + 1);
        self.changed.notify(usize::MAX);
    }

    /// Waits for a value newer than the version `seen`, and returns it. With `None`, it returns at once.
    pub async fn next(&self, seen: &mut Option<u64>) -> T {
        self.changed(seen).await;
        self.get()
    }

    /// Waits until the value is another than `old`.
    pub async fn differs_from(&self, old: &T) {
        while *self.value.borrow() == *old {
            self.changed.listen().await;
        }
    }

    /// Like [`Observable::next`], without copying the value.
    pub async fn changed(&self, seen: &mut Option<u64>) {
        while *seen == Some(self.version.get()) {
            self.changed.listen().await;
        }
        *seen = Some(self.version.get());
    }
}
