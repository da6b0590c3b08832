//! A TCP proxy that injects network faults. TLS passes through it untouched.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::listener::Listener;

/// The network fault that a [`Relay`] injects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NetworkFault {
    None,
    /// Reset each connection as soon as it is accepted.
    Reset,
    /// Reset each connection once the server has sent this many bytes.
    ResetAfter(usize),
    /// Keep connections open and pass nothing, like a balancer that has forgotten them.
    Silence,
    /// Pass one byte a segment.
    Trickle,
}

/// A TCP proxy to one server that counts traffic, and can reset, stall or slow its connections.
pub struct Relay {
    listener: Listener,
    shared: Arc<Shared>,
}

struct Shared {
    upstream: Mutex<SocketAddr>,
    fault: Mutex<NetworkFault>,
    bytes: AtomicUsize,
}

impl Relay {
    pub fn start(upstream: SocketAddr) -> Relay {
        let shared =
            Arc::new(Shared { upstream: upstream.into(), fault: NetworkFault::None.into(), bytes: 0.into() });
        let serving = shared.clone();
        Relay { listener: Listener::start(move |client, _| serving.serve(client)), shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address())
    }

    /// Applies to open connections as well as to new ones.
    pub fn set(&self, fault: NetworkFault) {
        *self.shared.fault.lock().unwrap() = fault;
        if fault == NetworkFault::Reset {
            self.listener.cut();
        }
    }

    /// Puts another server behind the same address.
    pub fn redirect(&self, upstream: SocketAddr) {
        *self.shared.upstream.lock().unwrap() = upstream;
        self.listener.cut();
    }

    /// Connections accepted so far, whatever became of them.
    pub fn connections(&self) -> usize {
        self.listener.connections()
    }

    /// Bytes passed so far, both ways together.
    pub fn bytes(&self) -> usize {
        self.shared.bytes.load(Ordering::Relaxed)
    }
}

/// Copies both ways until both directions have ended.
pub fn splice(one: &TcpStream, other: &TcpStream) {
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(one, other));
        copy(other, one);
    });
}

impl Shared {
    fn fault(&self) -> NetworkFault {
        *self.fault.lock().unwrap()
    }

    fn serve(&self, mut client: &TcpStream) {
        let upstream = *self.upstream.lock().unwrap();
        match self.fault() {
            NetworkFault::Reset => reset_on_close(client),
            NetworkFault::Silence => drop(io::copy(&mut client, &mut io::sink())),
            _ => {
                let Ok(server) = TcpStream::connect(upstream) else { return reset_on_close(client) };
                let _ = server.set_nodelay(true);
                thread::scope(|scope| {
                    scope.spawn(|| {
                        let _ = self.pump(client, &server, false);
                        let _ = server.shutdown(Shutdown::Both);
                    });
                    match self.pump(&server, client, true) {
                        Ok(()) if self.fault() == NetworkFault::Silence => {}
                        Ok(()) => drop(client.shutdown(Shutdown::Write)),
                        Err(_) => reset_on_close(client),
                    }
                });
            }
        }
    }

    fn pump(&self, mut from: &TcpStream, mut to: &TcpStream, from_server: bool) -> io::Result<()> {
        let mut buffer = [0; 16 * 1024];
        let mut passed = 0;
        // A stream with a hole in it is of no use, so silence is for good.
        let mut silenced = false;
        loop {
            let length = from.read(&mut buffer)?;
            let bytes = &buffer[..length];
            silenced |= self.fault() == NetworkFault::Silence;
            match self.fault() {
                _ if length == 0 => return Ok(()),
                _ if silenced => continue,
                NetworkFault::ResetAfter(limit) if from_server && passed + length > limit => {
                    to.write_all(&bytes[..limit.saturating_sub(passed)])?;
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
                NetworkFault::Trickle => {
                    for byte in bytes {
                        to.write_all(&[*byte])?;
                        // Without a pause the receiver would find the bytes joined up again.
                        thread::sleep(Duration::from_micros(20));
                    }
                }
                _ => to.write_all(bytes)?,
            }
            passed += length;
            self.bytes.fetch_add(length, Ordering::Relaxed);
        }
    }
}

/// Wakes whoever reads `stream`, and makes its close send RST rather than FIN.
fn reset_on_close(stream: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
    let _ = stream.shutdown(Shutdown::Read);
}
