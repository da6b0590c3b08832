//! The one way to open a connection to a server.

use std::pin::Pin;
use std::rc::Rc;

use keylet_core::route::Destination;
use keylet_platform::reserve::Priority;

use super::error::DialError;
use super::http::Reader;
use super::spare::SpareConnection;
use super::tls::Peer;
use super::{Connection, Endpoint, KnownAddresses, Stream};
use crate::clock::Clock;
use crate::observable::Observable;
use crate::pki::{Certificate, CertifiedKey};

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
    /// If not, the CAs of `endpoint` verify only a proxy on the way.
    pub verifies_server: bool,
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
    pub spare: Rc<SpareConnection>,
    connector: Rc<dyn Connector>,
}

impl Dialer {
    pub fn new(clock: Clock, connector: Rc<dyn Connector>) -> Self {
        Self {
            clock,
            priority: Priority::Task,
            known_addresses: Rc::default(),
            spare: Rc::default(),
            connector,
        }
    }

    /// Connects to an API server, presenting `pair` if it asks for a certificate.
    pub async fn dial(
        &self,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Connection, DialError> {
        let (stream, peer) = self.connect(self.target(Destination::ApiServer, endpoint, pair)).await?;
        Ok(Connection::new(&self.clock, stream, peer))
    }

    /// Connects to an API server without verifying it or presenting a certificate. Also returns the chain that it sent.
    pub async fn dial_unverified(
        &self,
        endpoint: &Endpoint,
    ) -> Result<(Connection, Vec<Certificate>), DialError> {
        let target = Target { verifies_server: false, ..self.target(Destination::ApiServer, endpoint, None) };
        let (stream, mut peer) = self.connect(target).await?;
        let chain = std::mem::take(&mut peer.unverified_chain);
        Ok((Connection::new(&self.clock, stream, peer), chain))
    }

    /// Connects to a server that has no say in the cluster's time.
    /// The endpoint's proxy is the Service tunnel.
    pub async fn dial_other(
        &self,
        destination: Destination,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Reader<Stream>, DialError> {
        Ok(Reader::new(self.connect(self.target(destination, endpoint, pair)).await?.0))
    }

    /// See [`Connector::prefer_another_address`].
    pub fn prefer_another_address(&self) {
        self.connector.prefer_another_address();
    }

    fn target<'a>(
        &self,
        destination: Destination,
        endpoint: &'a Endpoint,
        pair: Option<&'a CertifiedKey>,
    ) -> Target<'a> {
        Target { destination, endpoint, pair, priority: self.priority, verifies_server: true }
    }

    async fn connect(&self, target: Target<'_>) -> Result<(Stream, Peer), DialError> {
        let started = self.clock.local().boot;
        let (stream, peer) = self.connector.connect(target).await?;
        stream.meter.allow_for(self.clock.local().boot.since(started));
        Ok((stream, peer))
    }
}
