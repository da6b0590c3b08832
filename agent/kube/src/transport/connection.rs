//! An open connection to an API server, and whether it is still fit to use.

use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::{BootTime, ClusterTime};
use smol::future;

use super::Stream;
use super::http::{Head, Reader, StatusLine};
use super::tls::Peer;
use crate::clock::Clock;

/// An open HTTP/1.1 connection to an API server.
pub struct Connection {
    pub reader: Reader<Stream>,
    /// See [`Peer::client_ca_names`].
    pub client_ca_names: Vec<Vec<u8>>,
    clock: Clock,
    /// The end of the server's certificate; `None` if the server is not verified.
    verified_until: Option<ClusterTime>,
    last_used: BootTime,
}

impl Connection {
    pub(super) fn new(
        clock: &Clock,
        stream: Stream,
        Peer { verified_until, client_ca_names, .. }: Peer,
    ) -> Self {
        let (clock, last_used) = (clock.clone(), clock.local().boot);
        Self { reader: Reader::new(stream), clock, verified_until, client_ca_names, last_used }
    }

    /// Learns the cluster's time from a reply. A server cannot vouch for a time past its own certificate.
    pub fn note_reply(&mut self, head: &Head<StatusLine>) {
        let now = self.clock.local().boot;
        let delay = now.since(std::mem::replace(&mut self.last_used, now));
        let date = head.fields.get("date").and_then(crate::calendar::parse_http_date);
        if let Some(date) = date.filter(|date| Some(*date) <= self.verified_until) {
            self.clock.observe_date(date, delay);
        }
    }

    /// Whether another request can go over it, as far as can be told without sending one.
    pub async fn is_reusable(&mut self) -> bool {
        self.is_fresh() && self.reader.is_idle() && future::poll_once(self.reader.fill()).await.is_none()
    }

    /// See [`Meter::stalled`](super::Meter::stalled).
    pub fn stalled(&self, timeout: Duration) -> impl Future<Output = Duration> + use<> {
        let (meter, clock) = (self.reader.stream.meter.clone(), self.clock.clone());
        async move { meter.stalled(&clock, timeout).await }
    }

    /// Whether it has been unused for long enough that a NAT may have forgotten it.
    pub fn has_been_idle(&self) -> bool {
        self.clock.local().boot.since(self.last_used) >= limits::CONNECTION_BUSY
    }

    /// Whether it was used so lately that no server or balancer will have closed it for idleness.
    pub fn is_fresh(&self) -> bool {
        self.clock.local().boot.since(self.last_used) < limits::CONNECTION_IDLE
    }
}
