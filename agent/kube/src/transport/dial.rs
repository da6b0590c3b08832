//! The one way out of the box: choose the route, resolve, connect, tunnel, verify.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use async_io::{Async, Timer};
use keylet_core::limits;
use keylet_core::route::{self, Destination, Proxies, Route};
use keylet_core::time::{BootTime, ClusterTime};
use smol::future::{self, FutureExt};

use super::http::{Head, Reader, StatusLine};
use super::tls::{self, HandshakeError, Peer, VerifyError};
use super::tunnel::{self, TunnelError};
use super::url::{Address, Host, ProxyKind, ProxyUrl, UrlError};
use super::{Endpoint, ProxyVariables, Stream, Trust};
use crate::clock::{Clock, local_time, with_timeout};
use crate::pki::CertifiedKey;
use crate::problem::{Problem, Reason};

/// How long one address has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Dialer {
    pub clock: Clock,
    /// Which of a name's addresses goes first.
    turn: Rc<Cell<usize>>,
}

pub struct Connection {
    pub reader: Reader<Stream>,
    /// As in [`Peer`].
    pub client_ca_names: Vec<Vec<u8>>,
    clock: Clock,
    /// The end of the server's certificate; `None` if the server is not verified.
    verified_until: Option<ClusterTime>,
    last_used: BootTime,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("HTTPS_PROXY cannot be used: {0}")]
    ProxyVariable(UrlError),
    #[error("cannot resolve {host}: {cause}")]
    Lookup { host: Host, cause: io::Error },
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: Address, cause: io::Error },
    #[error("the TLS handshake with {address} failed: {cause}")]
    Handshake { address: Address, cause: io::Error },
    #[error("{address} is not trusted: {cause}")]
    Untrusted { address: Address, cause: VerifyError },
    #[error("{0}")]
    Tunnel(TunnelError),
    #[error("cannot reach {target} through the proxy {proxy}: {cause}")]
    Proxy { target: Address, proxy: Box<ProxyUrl>, cause: Box<DialError> },
}

/// How far a connection got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Lookup,
    Route,
    Tcp,
    Tls,
}

/// The route that [`route::choose`] gives.
pub enum ResolvedRoute {
    Direct,
    Through(ProxyUrl),
    AsApiServer,
}

/// A proxy, and what vouches for it if it speaks TLS.
type Hop<'a> = Option<(&'a ProxyUrl, &'a Trust)>;

impl Dialer {
    /// Connects to an API server, presenting `pair` if it asks for a certificate.
    pub async fn dial(
        &self,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Connection, DialError> {
        self.dial_through(proxy_for(endpoint)?, endpoint, pair).await
    }

    /// Connects to a server that has no say in the cluster's time. The endpoint's proxy is the Service tunnel.
    pub async fn dial_other(
        &self,
        destination: Destination,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Reader<Stream>, DialError> {
        let proxy = way_to(destination, endpoint)?.into_proxy();
        Ok(self.dial_through(proxy, endpoint, pair).await?.reader)
    }

    /// Connects without TLS, and so to nothing but this box.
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

    /// kubectl verifies a proxy with the server's CAs, but a proxy's own is seldom among them.
    async fn dial_through(
        &self,
        proxy: Option<ProxyUrl>,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Connection, DialError> {
        // Discovery verifies no server, but has the proxy's password to protect.
        let mut trust = if endpoint.trust == Trust::SkipVerify { &Trust::System } else { &endpoint.trust };
        let mut earlier = None;
        loop {
            let result =
                Box::pin(self.dial_by(proxy.as_ref().map(|proxy| (proxy, trust)), endpoint, pair)).await;
            let Some(distrust) = result.as_ref().err().and_then(DialError::proxy_verify_error) else {
                return result;
            };
            if *trust == Trust::System {
                return earlier.unwrap_or(result);
            }
            // CAs that know the certificate have the better explanation.
            earlier = (*distrust != VerifyError::UnknownCa).then_some(result);
            trust = &Trust::System;
        }
    }

    async fn dial_by(
        &self,
        hop: Hop<'_>,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Connection, DialError> {
        let first_hop = hop.map_or(&endpoint.server.address, |(proxy, _)| &proxy.address);
        let mut addresses = resolve(first_hop).await.map_err(|cause| blame_proxy(endpoint, hop, cause))?;
        let turn = self.turn.get() % addresses.len();
        addresses.rotate_left(turn);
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

    /// A server took the connection and then let us down. Another address of its name may do better.
    pub fn prefer_another_address(&self) {
        self.turn.set(self.turn.get().wrapping_add(1));
    }

    async fn establish(
        &self,
        stream: Result<Stream, DialError>,
        hop: Hop<'_>,
        endpoint: &Endpoint,
        pair: Option<&CertifiedKey>,
    ) -> Result<Connection, DialError> {
        let address = &endpoint.server.address;
        let stream = match (stream, hop) {
            (Ok(stream), Some((proxy, trust))) => self.tunnel(stream, proxy, trust, address).await,
            (stream, _) => stream,
        };
        let stream = stream.map_err(|cause| blame_proxy(endpoint, hop, cause))?;
        let name = endpoint.tls_name.as_ref().unwrap_or(&address.host);
        let (stream, Peer { verified_until, client_ca_names }) =
            self.secure(stream, address, name, &endpoint.trust, pair).await?;
        Ok(Connection {
            reader: Reader::new(stream),
            clock: self.clock.clone(),
            verified_until,
            client_ca_names,
            last_used: local_time().boot,
        })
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
        opened.unwrap_or_else(|| Err(silence(limits::HANDSHAKE_TIMEOUT).into())).map_err(DialError::Tunnel)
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
        handshake.unwrap_or_else(|| Err(HandshakeError::Io(silence(limits::HANDSHAKE_TIMEOUT)))).map_err(
            |error| match error {
                HandshakeError::Untrusted(cause) => DialError::Untrusted { address: address.clone(), cause },
                HandshakeError::Io(cause) => DialError::Handshake { address: address.clone(), cause },
            },
        )
    }
}

impl Connection {
    /// Learns the cluster's time from a reply. A server cannot vouch for a time past its own certificate.
    pub fn note_reply(&mut self, head: &Head<StatusLine>) {
        self.last_used = local_time().boot;
        let date = head.fields.get("date").and_then(crate::calendar::parse_http_date);
        if let Some(date) = date.filter(|date| Some(*date) <= self.verified_until) {
            self.clock.with(|clock, local| clock.observe_date(local, date));
        }
    }

    /// Whether another request can go over it, as far as can be told without sending one.
    pub async fn is_reusable(&mut self) -> bool {
        self.is_fresh() && self.reader.is_idle() && future::poll_once(self.reader.fill()).await.is_none()
    }

    pub fn is_fresh(&self) -> bool {
        local_time().boot.since(self.last_used) < limits::CONNECTION_IDLE
    }
}

impl DialError {
    pub fn is_untrusted(&self) -> bool {
        matches!(self, Self::Untrusted { .. })
    }

    pub fn proxy_verify_error(&self) -> Option<&VerifyError> {
        let Self::Proxy { cause, .. } = self else { return None };
        if let Self::Untrusted { cause, .. } = &**cause { Some(cause) } else { None }
    }

    pub fn stage(&self) -> Stage {
        match self {
            Self::Lookup { .. } => Stage::Lookup,
            Self::ProxyVariable(_) | Self::Proxy { .. } | Self::Tunnel(_) => Stage::Route,
            Self::Connect { .. } => Stage::Tcp,
            Self::Handshake { .. } | Self::Untrusted { .. } => Stage::Tls,
        }
    }

    pub fn to_problem(&self) -> Problem {
        let (reason, remedy) = match self {
            Self::Lookup { host, .. } if host.to_string().trim_end_matches('.').ends_with(".local") => (
                Reason::ServerUnreachable,
                "keylet's static builds cannot resolve .local names, which are mDNS: use the server's address, and give \
                 the name with --tls-server-name",
            ),
            Self::Lookup { .. } => {
                (Reason::ServerUnreachable, "check the name, and this box's link and DNS settings")
            }
            Self::Connect { .. } | Self::Handshake { .. } => (
                Reason::ServerUnreachable,
                "check the address and port, that the API server is up, and this box's link and any firewall between",
            ),
            Self::ProxyVariable(_) | Self::Proxy { .. } | Self::Tunnel(_) => (
                Reason::ServerUnreachable,
                "check the proxy, and its URL in --proxy-url, `proxy-url` or HTTPS_PROXY",
            ),
            Self::Untrusted { cause, .. } => match cause {
                VerifyError::EndedByOurClock { .. } => (
                    Reason::ClockWrong,
                    "if the clock is ahead, set it or check time sync; if it is right, renew the server's certificate",
                ),
                VerifyError::Ended { .. } => (Reason::ServerUntrusted, "renew the server's certificate"),
                VerifyError::WrongName(_) => (
                    Reason::ServerUntrusted,
                    "use a name that the certificate has, or give one with --tls-server-name or `tls-server-name`",
                ),
                VerifyError::Node => {
                    (Reason::ServerUntrusted, "check the address, and who controls the way to it")
                }
                VerifyError::UnknownCa | VerifyError::Other(_) => (
                    Reason::ServerUntrusted,
                    "check the address and the CA; if the cluster's CA has changed, put the new one in the bootstrap \
                     kubeconfig or in ca.crt, or join again",
                ),
            },
        };
        Problem::new(reason, self, remedy)
    }
}

impl ResolvedRoute {
    fn into_proxy(self) -> Option<ProxyUrl> {
        if let Self::Through(proxy) = self { Some(proxy) } else { None }
    }
}

/// The proxy that an API server is reached through, if any.
pub fn proxy_for(endpoint: &Endpoint) -> Result<Option<ProxyUrl>, DialError> {
    way_to(Destination::ApiServer, endpoint).map(ResolvedRoute::into_proxy)
}

pub fn way_to(destination: Destination, endpoint: &Endpoint) -> Result<ResolvedRoute, DialError> {
    let ProxyVariables { https_proxy, no_proxy } = ProxyVariables::get();
    let configured = endpoint.proxy.as_ref().map(ProxyUrl::with_password);
    let proxies = Proxies {
        configured: configured.as_ref().map(|url| url.expose()),
        https_proxy: https_proxy.as_deref(),
        no_proxy: no_proxy.as_deref().unwrap_or_default(),
    };
    let Address { host, port } = &endpoint.server.address;
    match route::choose(destination, &host.to_string(), *port, proxies) {
        Route::Direct => Ok(ResolvedRoute::Direct),
        Route::AsApiServer => Ok(ResolvedRoute::AsApiServer),
        Route::Proxy(url) => url.parse().map(ResolvedRoute::Through).map_err(DialError::ProxyVariable),
    }
}

fn blame_proxy(endpoint: &Endpoint, hop: Hop, cause: DialError) -> DialError {
    let Some((proxy, _)) = hop else { return cause };
    DialError::Proxy {
        target: endpoint.server.address.clone(),
        proxy: Box::new(proxy.clone()),
        cause: Box::new(cause),
    }
}

/// At least one address. Nothing is cached: a name may move at any time.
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
    let lookup = crate::blocking::unblock(move || {
        Ok(name.to_socket_addrs()?.take(limits::ADDRESSES).collect::<Vec<_>>())
    });
    let found = with_timeout(limits::LOOKUP_TIMEOUT, lookup)
        .await
        .unwrap_or_else(|| Err(silence(limits::LOOKUP_TIMEOUT)));
    let found =
        found.and_then(|found| if found.is_empty() { Err(ErrorKind::NotFound.into()) } else { Ok(found) });
    found.map_err(|cause| DialError::Lookup { host: address.host.clone(), cause })
}

async fn connect(address: SocketAddr) -> io::Result<Stream> {
    let stream = with_timeout(limits::CONNECT_TIMEOUT, Async::<TcpStream>::connect(address)).await;
    let stream = stream.ok_or_else(|| silence(limits::CONNECT_TIMEOUT))??;
    keylet_platform::socket::tune(stream.get_ref())?;
    Ok(Stream::new(stream))
}

type Attempt<'a> = std::pin::Pin<Box<dyn Future<Output = Result<Connection, DialError>> + 'a>>;

/// Starts each attempt when the last has failed or had its head start. `attempts` is not empty.
async fn first_success(attempts: Vec<Attempt<'_>>) -> Result<Connection, DialError> {
    let (mut waiting, mut running) = (attempts.into_iter(), Vec::new());
    let mut failure: Option<DialError> = None;
    loop {
        running.extend(waiting.next());
        let ended = future::poll_fn(|context| {
            let mut polled =
                running.iter_mut().map(|attempt: &mut Attempt| attempt.as_mut().poll(context)).enumerate();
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
        // A server that answered says more than one that did not.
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

fn silence(limit: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("no answer within {} s", limit.as_secs()))
}
