//! The network between the box and the model API servers. It stands in for TCP and TLS, and carries real HTTP.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::ClusterTime;
use keylet_kube::clock::Clock;
use keylet_kube::pki::Certificate;
use keylet_kube::transport::{Connecting, Connector, DialError, Peer, Stream, Target, VerifyError};
use smol::future::FutureExt;
use smol::io::{AsyncRead, AsyncWrite};

use super::api_server;
use super::cluster::Cluster;
use super::incident::Hazard;
use super::time::{Timer, VirtualTime};

/// What a TLS handshake with RSA certificates takes, both ways.
const HANDSHAKE_BYTES: usize = 4000;

/// Connects one run of the daemon to the model cluster.
pub struct ModelNetwork {
    pub cluster: Rc<RefCell<Cluster>>,
    pub time: VirtualTime,
    /// The daemon's clock, by which it judges the dates of the server's certificate.
    pub clock: Clock,
}

/// One open connection. Each write is one or more whole requests, and each reply arrives in pieces at set times.
struct ModelStream {
    cluster: Rc<RefCell<Cluster>>,
    time: VirtualTime,
    server: String,
    client_certificate: Option<Certificate>,
    /// [`Cluster::link_resets`] when it was opened.
    link_resets: u64,
    /// What is on its way to the box. `None` resets the connection.
    incoming: VecDeque<(Timer, Option<Vec<u8>>)>,
}

impl Connector for ModelNetwork {
    fn connect<'a>(&'a self, target: Target<'a>) -> Connecting<'a> {
        let (delay, result) = self.handshake(target);
        Box::pin(async move {
            self.clock.sleep(delay).await;
            result
        })
    }

    fn prefer_another_address(&self) {}
}

impl ModelNetwork {
    /// How long the handshake takes, and how it ends.
    fn handshake(
        &self,
        Target { endpoint, pair, verifies_server, .. }: Target,
    ) -> (Duration, Result<(Stream, Peer), DialError>) {
        let (mut cluster, address) = (self.cluster.borrow_mut(), endpoint.server.address.clone());
        let (server, latency) = (address.host.to_string(), cluster.latency());
        // TCP and TLS take a round trip each.
        let latency = latency + cluster.slow_link_delay(HANDSHAKE_BYTES) + cluster.slow_link_delay(0);
        let dates = Cluster::server_certificate_dates(self.time.truth());
        let judged_at = self.clock.with(|clock, local| clock.verification_time(local, dates.start));
        let error = if !cluster.is_reachable(&server) {
            let delay = if cluster.random.bool() { latency } else { limits::CONNECT_TIMEOUT };
            cluster.attempts += 1;
            return (delay, Err(DialError::Connect { address, cause: ErrorKind::TimedOut.into() }));
        } else if verifies_server && !cluster.is_verified_by(&endpoint.trust) {
            DialError::Untrusted { address, cause: VerifyError::UnknownCa }
        } else if verifies_server && judged_at >= dates.end {
            let cause =
                VerifyError::EndedByOurClock { ended: dates.end.seconds(), clock: judged_at.seconds() };
            DialError::Untrusted { address, cause }
        } else if pair.is_some_and(|pair| cluster.breaks_handshake(pair.leaf())) {
            DialError::Handshake { address, cause: ErrorKind::ConnectionReset.into() }
        } else {
            let stream = Stream::new(ModelStream {
                cluster: self.cluster.clone(),
                time: self.time.clone(),
                server,
                client_certificate: pair.map(|pair| pair.leaf().clone()),
                link_resets: cluster.link_resets,
                incoming: VecDeque::new(),
            });
            let links = cluster.links.iter().filter(|_| cluster.has_links_in_chain);
            let chain =
                [&cluster.ca.server_certificate].into_iter().chain(links).filter(|_| !verifies_server);
            let peer = Peer {
                verified_until: verifies_server.then_some(dates.end),
                client_ca_names: Vec::new(),
                unverified_chain: chain.cloned().collect(),
            };
            return (latency, Ok((stream, peer)));
        };
        cluster.attempts += 1;
        (latency, Err(error))
    }
}

impl ModelStream {
    /// The pieces of the reply to `request`, each with the time at which it is sent. A lost one may have none.
    fn exchange(&self, request: &[u8], cluster: &mut Cluster) -> Vec<(ClusterTime, Option<Vec<u8>>)> {
        let now = self.time.truth();
        cluster.attempts += 1;
        let line = String::from_utf8_lossy(request.split(|&byte| byte == b'\r').next().unwrap_or_default());
        cluster.node_updates +=
            usize::from(["/nodes", "/events", "/version"].iter().any(|it| line.contains(it)));
        if !cluster.is_reachable(&self.server) || cluster.hits(Hazard::LostRequests) {
            return if cluster.random.bool() { vec![(now, None)] } else { Vec::new() };
        }
        let reply = api_server::serve(cluster, now, request, self.client_certificate.as_ref());
        if cluster.hits(Hazard::LostReplies) { Vec::new() } else { reply }
    }

    fn is_reset(&self) -> bool {
        self.link_resets != self.cluster.borrow().link_resets
    }
}

/// The length of the first request in `bytes`, or 0 if there is none.
fn request_length(bytes: &[u8]) -> usize {
    let Some((head, _)) = str::from_utf8(bytes).unwrap().split_once("\r\n\r\n") else { return 0 };
    let body = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
    head.len() + "\r\n\r\n".len() + body.map_or(0, |length| length.parse().unwrap())
}

impl AsyncWrite for ModelStream {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context, written: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_reset() {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        let cluster = self.cluster.clone();
        let mut cluster = cluster.borrow_mut();
        let latency = cluster.latency();
        let mut rest = written;
        while let Some(request) = rest.split_off(..request_length(rest)).filter(|request| !request.is_empty())
        {
            let reply = self.exchange(request, &mut cluster);
            // TCP delivers in order, so nothing gets past what was lost.
            if reply.is_empty() {
                break;
            }
            for (sent, piece) in reply {
                let bytes = request.len() + piece.as_ref().map_or(0, Vec::len);
                let arrival = self.time.timer(sent + latency + cluster.slow_link_delay(bytes));
                self.incoming.push_back((arrival, piece));
            }
        }
        Poll::Ready(Ok(written.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for ModelStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let is_reset = self.is_reset();
        let Some((arrival, _)) = self.incoming.front_mut() else { return Poll::Pending };
        ready!(arrival.poll(context));
        let piece = self.incoming.pop_front().and_then(|(_, piece)| piece).filter(|_| !is_reset);
        let piece = piece.ok_or(ErrorKind::ConnectionReset)?;
        buffer[..piece.len()].copy_from_slice(&piece);
        Poll::Ready(Ok(piece.len()))
    }
}
