//! A value that one task sets and others wait on.

use std::cell::{Cell, RefCell};

use event_listener::Event;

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

    /// An unchanged value wakes nobody.
    pub fn set(&self, value: T) {
        if *self.value.borrow() != value {
            self.value.replace(value);
            self.touch();
        }
    }

    /// Wakes everybody as if the value had changed.
    pub fn touch(&self) {
        self.version.set(self.version.get() + 1);
        self.changed.notify(usize::MAX);
    }

    /// The value, once it is newer than `seen`. Start with `None` to have it at once.
    pub async fn next(&self, seen: &mut Option<u64>) -> T {
        self.changed(seen).await;
        self.get()
    }

    pub async fn changed(&self, seen: &mut Option<u64>) {
        while *seen == Some(self.version.get()) {
            self.changed.listen().await;
        }
        *seen = Some(self.version.get());
    }
}
