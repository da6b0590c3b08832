//! Connecting over the real network: resolve the name, connect, tunnel through any proxy, and shake hands.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use async_io::{Async, Timer};
use keylet_core::limits;
use keylet_core::route::{self, Destination};
use smol::future::{self, FutureExt};

use super::dial::{Connecting, Connector, Dialer};
use super::error::DialError;
use super::http::Reader;
use super::route::route_to;
use super::tls::{self, HandshakeError, Peer, VerifyError};
use super::url::{Address, Host, ProxyKind, ProxyUrl};
use super::{Endpoint, Stream, Trust, tunnel};
use crate::clock::{Clock, with_timeout};
use crate::pki::CertifiedKey;

/// How long one address has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(2);

/// The proxy to go through, if any, and the CAs that verify it if it speaks TLS.
type Hop<'a> = Option<(&'a ProxyUrl, &'a Trust)>;

/// The real network: TCP and TLS, through a proxy where the route has one.
struct TlsConnector {
    clock: Clock,
    /// Which of a name's addresses goes first.
    first_address: Cell<usize>,
}

impl Default for Dialer {
    fn default() -> Self {
        let clock = Clock::default();
        Self::new(clock.clone(), Rc::new(TlsConnector { clock, first_address: Cell::new(0) }))
    }
}

impl Connector for TlsConnector {
    fn connect<'a>(
        &'a self,
        destination: Destination,
        endpoint: &'a Endpoint,
        pair: Option<&'a CertifiedKey>,
    ) -> Connecting<'a> {
        Box::pin(async move {
            self.dial_through(route_to(destination, endpoint)?.into_proxy(), endpoint, pair).await
        })
    }

    fn prefer_another_address(&self) {
        self.first_address.set(self.first_address.get().wrapping_add(1));
    }
}

/// Connects to a server on this box, without TLS. Any address that is not on loopback is passed over.
pub async fn dial_loopback(address: &Address) -> Result<Reader<Stream>, DialError> {
    let mut first = None;
    for own in resolve(address).await?.into_iter().filter(|own| own.ip().to_canonical().is_loopback()) {
        match connect(own).await {
            Ok(stream) => return Ok(Reader::new(stream)),
            Err(error) => first = first.or(Some(error)),
        }
    }
    let cause = first.unwrap_or_else(|| io::Error::other("it is not on loopback"));
    Err(DialError::Connect { address: address.clone(), cause })
}

impl TlsConnector {
    /// Connects through `proxy`, which is verified with the server's CAs, as kubectl does, and else with the
    /// system's.
    ///
    /// A proxy's own CA is seldom among the server's.
    async fn dial_through(
        &self,
        proxy: Option<ProxyUrl>,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<(Stream, Peer), DialError> {
        // Discovery does not verify the server, but it still verifies the proxy, which is sent a password.
        let mut trust = if endpoint.trust == Trust::SkipVerify { &Trust::System } else { &endpoint.trust };
        let mut earlier = None;
        loop {
            let result =
                Box::pin(self.dial_by(proxy.as_ref().map(|proxy| (proxy, trust)), endpoint, pair)).await;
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

    async fn dial_by(
        &self,
        hop: Hop<'_>,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<(Stream, Peer), DialError> {
        let first_hop = hop.map_or(&endpoint.server.address, |(proxy, _)| &proxy.address);
        let mut addresses =
            resolve(first_hop).await.map_err(|cause| wrap_proxy_error(endpoint, hop, cause))?;
        let first_address = self.first_address.get() % addresses.len();
        addresses.rotate_left(first_address);
        let attempt = |address| {
            let attempt = async move {
                let stream = connect(address)
                    .await
                    .map_err(|cause| DialError::Connect { address: first_hop.clone(), cause });
                self.establish(stream, hop, endpoint, pair).await
            };
            attempt.boxed_local()
        };
        first_success(addresses.into_iter().map(attempt).collect()).await
    }

    async fn establish(
        &self,
        stream: Result<Stream, DialError>,
        hop: Hop<'_>,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<(Stream, Peer), DialError> {
        let address = &endpoint.server.address;
        let stream = match (stream, hop) {
            (Ok(stream), Some((proxy, trust))) => self.tunnel(stream, proxy, trust, address).await,
            (stream, _) => stream,
        };
        let stream = stream.map_err(|cause| wrap_proxy_error(endpoint, hop, cause))?;
        let name = endpoint.tls_name.as_ref().unwrap_or(&address.host);
        self.secure(stream, address, name, &endpoint.trust, pair).await
    }

    async fn tunnel(
        &self,
        mut stream: Stream,
        proxy: &ProxyUrl,
        trust: &Trust,
        target: &Address,
    ) -> Result<Stream, DialError> {
        if proxy.kind == ProxyKind::Https {
            stream = self.secure(stream, &proxy.address, &proxy.address.host, trust, None).await?.0;
        }
        let opened = with_timeout(limits::HANDSHAKE_TIMEOUT, tunnel::open(stream, proxy, target)).await;
        opened.unwrap_or_else(|| Err(timed_out(limits::HANDSHAKE_TIMEOUT).into())).map_err(DialError::Tunnel)
    }

    async fn secure(
        &self,
        stream: Stream,
        address: &Address,
        name: &Host,
        trust: &Trust,
        pair: Option<&CertifiedKey>,
    ) -> Result<(Stream, Peer), DialError> {
        let handshake =
            with_timeout(limits::HANDSHAKE_TIMEOUT, tls::handshake(stream, name, trust, pair, &self.clock))
                .await;
        handshake.unwrap_or_else(|| Err(HandshakeError::Io(timed_out(limits::HANDSHAKE_TIMEOUT)))).map_err(
            |error| match error {
                HandshakeError::Untrusted(cause) => DialError::Untrusted { address: address.clone(), cause },
                HandshakeError::Io(cause) => DialError::Handshake { address: address.clone(), cause },
            },
        )
    }
}

fn wrap_proxy_error(endpoint: &Endpoint, hop: Hop, cause: DialError) -> DialError {
    let Some((proxy, _)) = hop else { return cause };
    DialError::Proxy {
        target: endpoint.server.address.clone(),
        proxy: Box::new(proxy.clone()),
        cause: Box::new(cause),
    }
}

/// Resolves a name to at least one address. Nothing is cached, since a name may move at any time.
async fn resolve(address: &Address) -> Result<Vec<SocketAddr>, DialError> {
    if let Some(ip) = address.host.ip() {
        return Ok(vec![SocketAddr::new(ip, address.port)]);
    }
    let name = (address.host.to_string(), address.port);
    // Where /etc/hosts lacks it, a resolver could send `localhost` anywhere.
    if route::is_loopback(&name.0) {
        let own = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        return Ok(own.map(|ip| SocketAddr::new(ip, address.port)).into());
    }
    let lookup =
        smol::unblock(move || Ok(name.to_socket_addrs()?.take(limits::ADDRESSES).collect::<Vec<_>>()));
    let found = with_timeout(limits::LOOKUP_TIMEOUT, lookup)
        .await
        .unwrap_or_else(|| Err(timed_out(limits::LOOKUP_TIMEOUT)));
    let found =
        found.and_then(|found| if found.is_empty() { Err(ErrorKind::NotFound.into()) } else { Ok(found) });
    found.map_err(|cause| DialError::Lookup { host: address.host.clone(), cause })
}

async fn connect(address: SocketAddr) -> io::Result<Stream> {
    let stream = with_timeout(limits::CONNECT_TIMEOUT, Async::<TcpStream>::connect(address)).await;
    let stream = stream.ok_or_else(|| timed_out(limits::CONNECT_TIMEOUT))??;
    keylet_platform::socket::set_tcp_options(stream.get_ref())?;
    Ok(Stream::new(stream))
}

/// Starts each attempt when the last has failed or had its head start. `attempts` is not empty.
async fn first_success(attempts: Vec<Connecting<'_>>) -> Result<(Stream, Peer), DialError> {
    let (mut waiting, mut running) = (attempts.into_iter(), Vec::new());
    let mut failure: Option<DialError> = None;
    loop {
        running.extend(waiting.next());
        let ended = future::poll_fn(|context| {
            let mut polled =
                running.iter_mut().map(|attempt: &mut Connecting| attempt.as_mut().poll(context)).enumerate();
            let ended =
                polled.find_map(
                    |(at, poll)| if let Poll::Ready(result) = poll { Some((at, result)) } else { None },
                );
            ended.map_or(Poll::Pending, |ended| Poll::Ready(Some(ended)))
        });
        let head_start = if waiting.len() > 0 { Timer::after(HEAD_START) } else { Timer::never() };
        let head_start = async {
            head_start.await;
            None
        };
        let Some((at, result)) = ended.or(head_start).await else { continue };
        drop(running.swap_remove(at));
        // A rejected certificate is a more useful error than an address that did not answer.
        let error = match (result, failure.take()) {
            (Ok(connection), _) => return Ok(connection),
            (Err(_), Some(earlier)) if earlier.is_untrusted() => earlier,
            (Err(error), _) => error,
        };
        if running.is_empty() && waiting.len() == 0 {
            return Err(error);
        }
        failure = Some(error);
    }
}

fn timed_out(limit: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("no answer within {} s", limit.as_secs()))
}
