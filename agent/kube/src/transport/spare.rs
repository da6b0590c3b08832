//! The spare connection: one that a task has finished with, and that the next task is about to need.

use std::cell::RefCell;
use std::convert::Infallible;

use keylet_core::limits;

use super::{Connection, Endpoint};
use crate::clock::Clock;
use crate::observable::Observable;
use crate::pki::CertifiedKey;

/// Holds at most one open connection for a moment, so that the next client needs no handshake of its own.
#[derive(Default)]
pub struct SpareConnection {
    slot: RefCell<Option<Box<Spare>>>,
    filled: Observable<()>,
}

/// A connection, with what its server was verified as and the certificate that it was shown.
struct Spare {
    endpoint: Endpoint,
    pair: Option<CertifiedKey>,
    connection: Connection,
}

impl SpareConnection {
    /// Keeps `connection` in place of any other.
    pub fn put(&self, endpoint: Endpoint, pair: Option<CertifiedKey>, connection: Connection) {
        self.slot.replace(Some(Box::new(Spare { endpoint, pair, connection })));
        self.filled.notify();
    }

    /// Takes the connection, if it is just what dialling `endpoint` with `pair` would give.
    pub fn take(&self, endpoint: &Endpoint, pair: Option<&CertifiedKey>) -> Option<Connection> {
        let mut slot = self.slot.borrow_mut();
        Some(slot.take_if(|spare| spare.endpoint == *endpoint && spare.pair.as_ref() == pair)?.connection)
    }

    /// Runs for ever, and closes each connection that nobody takes.
    pub async fn close_unused(&self, clock: &Clock) -> Infallible {
        let mut seen = Some(0);
        loop {
            self.filled.changed(&mut seen).await;
            clock.sleep(limits::SPARE_CONNECTION).await;
            self.slot.take();
        }
    }
}
