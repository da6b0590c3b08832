//! Connecting over the real network: resolve the name, connect, tunnel through any proxy, and shake hands.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use async_io::Async;
use keylet_core::limits;
use keylet_core::route::Destination;
use keylet_core::time::BootTime;
use keylet_platform::reserve::{self, Priority};
use smol::future::FutureExt;

use super::dial::{Connecting, Connector, Dialer, Target};
use super::error::{DialError, timed_out};
use super::http::Reader;
use super::lookup::{Resolver, first_to_end};
use super::route::route_to;
use super::tls::{self, HandshakeError, Peer};
use super::url::{Address, Host, ProxyKind, ProxyUrl};
use super::{Endpoint, KnownAddresses, Stream, Trust, VerifyError, tunnel};
use crate::clock::{Clock, with_timeout};
use crate::observable::Observable;
use crate::pki::CertifiedKey;

/// The proxy to go through, if any, and the CAs that verify it if it speaks TLS.
type Hop<'a> = Option<(&'a ProxyUrl, &'a Trust)>;

/// The real network: TCP and TLS, through a proxy where the route has one.
#[derive(Default)]
struct TlsConnector {
    clock: Clock,
    resolver: Resolver,
    known: Rc<Observable<KnownAddresses>>,
    /// Whether the last lookup failed and a known address was used, so that this is logged once.
    is_without_names: Cell<bool>,
    /// Which of a name's addresses goes first.
    first_address: Cell<usize>,
    /// How long the last connection took to set up.
    last_setup: Cell<Duration>,
}

impl Default for Dialer {
    fn default() -> Self {
        let connector = Rc::new(TlsConnector::default());
        let (clock, known) = (connector.clock.clone(), connector.known.clone());
        let mut dialer = Self::new(clock, connector);
        dialer.known_addresses = known;
        dialer
    }
}

impl Connector for TlsConnector {
    fn connect<'a>(&'a self, target: Target<'a>) -> Connecting<'a> {
        Box::pin(async move {
            self.dial_through(route_to(target.destination, target.endpoint)?.into_proxy(), target).await
        })
    }

    fn prefer_another_address(&self) {
        self.first_address.set(self.first_address.get().wrapping_add(1));
    }
}

/// Connects to a server on this box, without TLS. Any address that is not on loopback is passed over.
pub async fn dial_loopback(address: &Address) -> Result<Reader<Stream>, DialError> {
    let (mut lookup, mut first) = (Resolver::default().start(&address.host, Priority::Task), None);
    let mut is_resolved = false;
    while let Some(found) = lookup.next().await {
        is_resolved = true;
        for own in found.into_iter().filter(|own| own.to_canonical().is_loopback()) {
            match connect(SocketAddr::new(own, address.port), Priority::Task).await {
                Ok(stream) => return Ok(Reader::new(stream)),
                Err(error) => first = first.or(Some(error)),
            }
        }
    }
    let cause = first.unwrap_or_else(|| io::Error::other("it is not on loopback"));
    Err(if is_resolved {
        DialError::Connect { address: address.clone(), cause }
    } else {
        lookup.into_error()
    })
}

impl TlsConnector {
    /// Connects through `proxy`, which is verified with the server's CAs, as kubectl does, and else with the
    /// system's.
    ///
    /// A proxy's own CA is seldom among the server's.
    async fn dial_through(
        &self,
        proxy: Option<ProxyUrl>,
        target: Target<'_>,
    ) -> Result<(Stream, Peer), DialError> {
        let endpoint = target.endpoint;
        // Discovery does not verify the server, but it still verifies the proxy, which is sent a password.
        let mut trust = if endpoint.trust == Trust::SkipVerify { &Trust::System } else { &endpoint.trust };
        let mut earlier = None;
        loop {
            let result = Box::pin(self.dial_by(proxy.as_ref().map(|proxy| (proxy, trust)), target)).await;
            let Some(verify_error) = result.as_ref().err().and_then(DialError::proxy_verify_error) else {
                return result;
            };
            if *trust == Trust::System {
                return earlier.unwrap_or(result);
            }
            // If the server's CAs did sign the proxy's certificate, their error is the more useful one.
            earlier = (*verify_error != VerifyError::UnknownCa).then_some(result);
            trust = &Trust::System;
        }
    }

    /// Tries the addresses of the first hop as they are found. If none is, it tries those that have worked before.
    async fn dial_by(&self, hop: Hop<'_>, target: Target<'_>) -> Result<(Stream, Peer), DialError> {
        let host = &first_hop(hop, target.endpoint).host;
        let (mut lookup, mut failure) = (self.resolver.start(host, target.priority), None);
        while let Some(found) = lookup.next().await {
            self.is_without_names.set(false);
            if let Some(connection) = self.first_success(found, hop, target, &mut failure).await {
                return Ok(connection);
            }
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        let unresolved = lookup.into_error();
        let known = if may_use_known_address(target) { self.known.get().of(host) } else { Vec::new() };
        let Some(connection) = self.first_success(known, hop, target, &mut None).await else {
            return Err(wrap_proxy_error(target.endpoint, hop, unresolved));
        };
        if !self.is_without_names.replace(true) {
            log::warn!("{unresolved}; using the address that last worked");
        }
        Ok(connection)
    }

    /// Tries each address when the last has failed or had its head start. `failure` keeps the most useful error.
    async fn first_success(
        &self,
        mut addresses: Vec<IpAddr>,
        hop: Hop<'_>,
        target: Target<'_>,
        failure: &mut Option<DialError>,
    ) -> Option<(Stream, Peer)> {
        let first = self.first_address.get().checked_rem(addresses.len())?;
        addresses.rotate_left(first);
        let (mut waiting, mut running) = (addresses.into_iter(), Vec::new());
        while waiting.len() + running.len() > 0 {
            running.extend(waiting.next().map(|address| self.attempt(address, hop, target).boxed_local()));
            // On a slow link, handshakes side by side would only take each other's bandwidth.
            let head_start = limits::HEAD_START + self.last_setup.get() * 2;
            let head_start = if waiting.len() > 0 { head_start } else { Duration::MAX };
            match with_timeout(head_start, first_to_end(&mut running)).await {
                Some(Ok(connection)) => return Some(connection),
                // A rejected certificate is a more useful error than an address that did not answer.
                Some(Err(error)) if !failure.as_ref().is_some_and(DialError::is_untrusted) => {
                    *failure = Some(error)
                }
                _ => {}
            }
        }
        None
    }

    /// Connects to one address of the first hop, and goes on from there to a verified server.
    async fn attempt(
        &self,
        ip: IpAddr,
        hop: Hop<'_>,
        target: Target<'_>,
    ) -> Result<(Stream, Peer), DialError> {
        let Target { endpoint, pair, priority, .. } = target;
        let (address, first_hop) = (&endpoint.server.address, first_hop(hop, endpoint));
        let started = self.clock.local().boot;
        let reached = async {
            let connected = connect(SocketAddr::new(ip, first_hop.port), priority).await;
            let stream =
                connected.map_err(|cause| DialError::Connect { address: first_hop.clone(), cause })?;
            match hop {
                Some((proxy, trust)) => self.tunnel(stream, (proxy, trust), address, started).await,
                None => Ok(stream),
            }
        };
        let stream = reached.await.map_err(|cause| wrap_proxy_error(endpoint, hop, cause))?;
        let name = endpoint.tls_name.as_ref().unwrap_or(&address.host);
        let trust = if target.verifies_server { &endpoint.trust } else { &Trust::SkipVerify };
        let connection = self.secure(stream, (address, name), trust, pair, started).await?;
        self.last_setup.set(self.clock.local().boot.since(started).min(limits::CONNECT_TIMEOUT));
        if may_use_known_address(target) && target.verifies_server && first_hop.host.ip().is_none() {
            self.known.set(self.known.get().with(&first_hop.host, ip));
        }
        Ok(connection)
    }

    async fn tunnel(
        &self,
        mut stream: Stream,
        (proxy, trust): (&ProxyUrl, &Trust),
        target: &Address,
        started: BootTime,
    ) -> Result<Stream, DialError> {
        if proxy.kind == ProxyKind::Https {
            stream =
                self.secure(stream, (&proxy.address, &proxy.address.host), trust, None, started).await?.0;
        }
        let meter = stream.meter.clone();
        meter.allow_for(self.clock.local().boot.since(started));
        let opened = tunnel::open(stream, proxy, target);
        let opened = meter.unless_stalled(&self.clock, limits::HANDSHAKE_TIMEOUT, opened).await;
        opened.unwrap_or_else(|waited| Err(timed_out(waited).into())).map_err(DialError::Tunnel)
    }

    async fn secure(
        &self,
        stream: Stream,
        (address, name): (&Address, &Host),
        trust: &Trust,
        pair: Option<&CertifiedKey>,
        started: BootTime,
    ) -> Result<(Stream, Peer), DialError> {
        let meter = stream.meter.clone();
        meter.allow_for(self.clock.local().boot.since(started));
        let handshake = tls::handshake(stream, name, trust, pair, &self.clock);
        let handshake = meter.unless_stalled(&self.clock, limits::HANDSHAKE_TIMEOUT, handshake).await;
        handshake.unwrap_or_else(|waited| Err(HandshakeError::Io(timed_out(waited)))).map_err(|error| {
            match error {
                HandshakeError::Untrusted(cause) => DialError::Untrusted { address: address.clone(), cause },
                HandshakeError::Tpm(cause) => DialError::Tpm(cause),
                HandshakeError::Io(cause) => DialError::Handshake { address: address.clone(), cause },
            }
        })
    }
}

fn first_hop<'a>(hop: Hop<'a>, endpoint: &'a Endpoint) -> &'a Address {
    hop.map_or(&endpoint.server.address, |(proxy, _)| &proxy.address)
}

/// An old address may be somebody else's by now, so it is used only where the box has CAs that judge what it gets.
fn may_use_known_address(target: Target) -> bool {
    target.destination == Destination::ApiServer && target.endpoint.trust != Trust::SkipVerify
}

fn wrap_proxy_error(endpoint: &Endpoint, hop: Hop, cause: DialError) -> DialError {
    let Some((proxy, _)) = hop else { return cause };
    DialError::Proxy {
        target: endpoint.server.address.clone(),
        proxy: Box::new(proxy.clone()),
        cause: Box::new(cause),
    }
}

async fn connect(address: SocketAddr, priority: Priority) -> io::Result<Stream> {
    reserve::check_descriptors(priority)?;
    let stream = with_timeout(limits::CONNECT_TIMEOUT, Async::<TcpStream>::connect(address)).await;
    let stream = stream.ok_or_else(|| timed_out(limits::CONNECT_TIMEOUT))??;
    keylet_platform::socket::set_tcp_options(stream.get_ref())?;
    Ok(Stream::new(stream))
}
