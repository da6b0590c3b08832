//! The HTTP server of `--listen`, which has `/healthz`, `/readyz` and `/metrics`.

use std::cell::RefCell;
use std::convert::Infallible;
use std::fmt::{self, Display};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::rc::{Rc, Weak};
use std::str::FromStr;

use keylet_core::limits::{self, controller};
use keylet_core::time::BootTime;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Stream;
use keylet_kube::transport::http::{Reader, RequestLine};
use smol::Async;

use super::metrics::Metrics;
use crate::reconciler::{ControllerRunner, LocalBoxFuture, run_all};

/// The value of `--listen`: `ADDRESS:PORT`, or `:PORT` for every address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    Every { port: u16 },
    One(SocketAddr),
}

/// The socket of `--listen`.
pub struct Listener(Async<TcpListener>);

struct Server<'a> {
    runner: &'a ControllerRunner,
    metrics: &'a Metrics<'a>,
    /// The last scrape, for as long as a client is reading it. Slow clients share it, and so cost little memory.
    last_scrape: RefCell<(Weak<String>, BootTime)>,
}

impl ListenAddress {
    /// Its port.
    pub fn port(self) -> u16 {
        match self {
            Self::Every { port } => port,
            Self::One(address) => address.port(),
        }
    }

    /// Starts to listen.
    pub fn bind(self) -> Result<Listener, Problem> {
        let candidates: &[SocketAddr] = match self {
            // The first takes IPv4 too. The second is for a kernel without IPv6.
            Self::Every { port } => {
                &[(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
            Self::One(address) => &[address],
        };
        TcpListener::bind(candidates).and_then(Async::new).map(Listener).map_err(|error| {
            let cause = format_args!("cannot listen on {self}: {error}");
            Problem::new(
                Reason::SystemError,
                cause,
                "give --listen a free port, on an address of this machine",
            )
        })
    }
}

impl Listener {
    /// Answers one request on each connection, for ever.
    pub(super) async fn serve(&self, runner: &ControllerRunner, metrics: &Metrics<'_>) -> Infallible {
        let (server, clock) =
            (&Server { runner, metrics, last_scrape: RefCell::default() }, &runner.dialer.clock);
        let worker = |_| -> LocalBoxFuture<'_, Infallible> {
            Box::pin(async move {
                loop {
                    match self.0.accept().await {
                        Ok((socket, _)) => {
                            _ = clock
                                .timeout(controller::HTTP_TIMEOUT, server.answer(Stream::new(socket)))
                                .await
                        }
                        Err(_) => clock.sleep(limits::RETRY_MIN).await,
                    }
                }
            })
        };
        run_all((0..controller::HTTP_CLIENTS).map(worker)).await
    }
}

impl Server<'_> {
    /// `None` if the client has gone, or does not speak HTTP.
    async fn answer(&self, stream: Stream) -> Option<()> {
        let mut client = Reader::new(stream);
        let RequestLine { method, target } = client.request().await.ok()?.start;
        let text = |status, text: &str| (status, Rc::new(text.to_owned()));
        let (status, body) = match target.split('?').next().unwrap_or_default() {
            _ if method != "GET" && method != "HEAD" => text("405 Method Not Allowed", "use GET\n"),
            "/healthz" => text("200 OK", "ok\n"),
            "/readyz" if self.runner.is_in_sync() => text("200 OK", "ok\n"),
            "/readyz" => {
                text("503 Service Unavailable", "a watch is not in sync; see the controller's log\n")
            }
            "/metrics" => ("200 OK", self.scrape()),
            _ => text("404 Not Found", "there are /healthz, /readyz and /metrics\n"),
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        for part in [head.as_str(), if method == "HEAD" { "" } else { &body }] {
            client.stream.send(part.as_bytes()).await.ok()?;
        }
        Some(())
    }

    fn scrape(&self) -> Rc<String> {
        let (now, (last, made)) =
            (self.runner.dialer.clock.local().boot, &mut *self.last_scrape.borrow_mut());
        last.upgrade().filter(|_| now < *made + controller::HTTP_TIMEOUT).unwrap_or_else(|| {
            let text = Rc::new(self.metrics.render());
            (*last, *made) = (Rc::downgrade(&text), now);
            text
        })
    }
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(|port| Self::Every { port }),
            None => text.parse().ok().map(Self::One),
        };
        parsed.ok_or("expected an IP address and a port, such as 127.0.0.1:8080, or :8080 for every address")
    }
}

impl Display for ListenAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Every { port } => write!(out, ":{port}"),
            Self::One(address) => address.fmt(out),
        }
    }
}
