//! The one way to open a connection to a server, and the connection that it gives.

use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::route::Destination;
use keylet_core::time::{BootTime, ClusterTime};
use keylet_platform::reserve::Priority;
use smol::future;

use super::error::DialError;
use super::http::{Head, Reader, StatusLine};
use super::tls::Peer;
use super::{Endpoint, KnownAddresses, Stream};
use crate::clock::Clock;
use crate::observable::Observable;
use crate::pki::CertifiedKey;

/// A connection attempt. It gives the stream, and what the TLS handshake showed of the server.
pub type Connecting<'a> = Pin<Box<dyn Future<Output = Result<(Stream, Peer), DialError>> + 'a>>;

/// What to connect to.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub destination: Destination,
    pub endpoint: &'a Endpoint,
    /// The client certificate, for a server that asks for one.
    pub pair: Option<&'a CertifiedKey>,
    pub priority: Priority,
}

/// The network, as far as a finished TLS handshake. The simulation supplies one that leads to a model server.
pub trait Connector {
    /// Connects to a server and verifies it.
    fn connect<'a>(&'a self, target: Target<'a>) -> Connecting<'a>;

    /// Starts the next attempt at another of the name's addresses, since this one accepted and then failed.
    fn prefer_another_address(&self);
}

/// Opens connections. It is cheap to clone, and the default uses the real network and clock.
#[derive(Clone)]
pub struct Dialer {
    /// Learns the cluster's time from the replies on these connections.
    pub clock: Clock,
    /// Decides who gets a connection when descriptors or threads are short.
    pub priority: Priority,
    /// Each verified connection adds to these. The daemon keeps them across restarts.
    pub known_addresses: Rc<Observable<KnownAddresses>>,
    connector: Rc<dyn Connector>,
}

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

impl Dialer {
    pub fn new(clock: Clock, connector: Rc<dyn Connector>) -> Self {
        Self { clock, priority: Priority::Task, known_addresses: Rc::default(), connector }
    }

    /// Connects to an API server, presenting `pair` if it asks for a certificate.
    pub async fn dial(
        &self,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Connection, DialError> {
        let (stream, Peer { verified_until, client_ca_names }) =
            self.connect(Destination::ApiServer, endpoint, pair).await?;
        Ok(Connection {
            reader: Reader::new(stream),
            clock: self.clock.clone(),
            verified_until,
            client_ca_names,
            last_used: self.clock.local().boot,
        })
    }

    /// Connects to a server that has no say in the cluster's time.
    /// The endpoint's proxy is the Service tunnel.
    pub async fn dial_other(
        &self,
        destination: Destination,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Reader<Stream>, DialError> {
        Ok(Reader::new(self.connect(destination, endpoint, pair).await?.0))
    }

    /// See [`Connector::prefer_another_address`].
    pub fn prefer_another_address(&self) {
        self.connector.prefer_another_address();
    }

    async fn connect(
        &self,
        destination: Destination,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<(Stream, Peer), DialError> {
        let started = self.clock.local().boot;
        let (stream, peer) =
            self.connector.connect(Target { destination, endpoint, pair, priority: self.priority }).await?;
        stream.meter.allow_for(self.clock.local().boot.since(started));
        Ok((stream, peer))
    }
}

impl Connection {
    /// Learns the cluster's time from a reply. A server cannot vouch for a time past its own certificate.
    pub fn note_reply(&mut self, head: &Head<StatusLine>) {
        self.last_used = self.clock.local().boot;
        let date = head.fields.get("date").and_then(crate::calendar::parse_http_date);
        if let Some(date) = date.filter(|date| Some(*date) <= self.verified_until) {
            self.clock.observe_date(date);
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
