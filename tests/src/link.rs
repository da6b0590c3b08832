//! A real IP link with delay, a rate and loss, between two network namespaces of the test's own.
//!
//! The kernel's TCP runs over it, so handshakes, headers and retransmissions all count. socat joins each side's TUN
//! device to a Unix socket, and threads here carry the packets from one to the other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Process, Sandbox, Scratch, tools};

/// The server as the box reaches it. Every test cluster's serving certificate has this address.
pub const SERVER: &str = "198.51.100.1:443";
/// What a modem buffers. Packets beyond it are dropped.
const QUEUE_BYTES: f64 = 32_000.0;

/// How a [`Link`] carries packets, in each direction.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    pub round_trip: Duration,
    pub bytes_per_second: f64,
    /// The share of packets that is lost, from 0 to 1.
    pub loss: f64,
}

impl Quality {
    pub const FAST: Quality = Quality { round_trip: Duration::ZERO, bytes_per_second: 1e8, loss: 0.0 };
    pub const DOWN: Quality = Quality { loss: 1.0, ..Quality::FAST };
    /// The slowest that keylet promises to work on, as on satellite, NB-IoT or throttled 2G.
    pub const REFERENCE: Quality =
        Quality { round_trip: Duration::from_secs(3), bytes_per_second: 2000.0, loss: 0.05 };
}

/// A link from a box's network namespace to one server.
pub struct Link {
    /// Where the box runs.
    pub sandbox: Sandbox,
    shared: Arc<Shared>,
    _relays: Vec<Process>,
    _far_side: Sandbox,
    _sockets: Scratch,
}

struct Shared {
    quality: Mutex<Quality>,
    /// The IP bytes that the box and the server have sent, lost packets included.
    sent: [AtomicUsize; 2],
    flights: Mutex<Flights>,
}

/// Counts round trips: each TCP handshake, and each time that the box sends new data after the server has.
#[derive(Default)]
struct Flights {
    count: usize,
    /// By the box's port: the side that sent new data last, and the sequence number up to which each side has.
    connections: BTreeMap<u16, (usize, [Option<u32>; 2])>,
}

impl Flights {
    /// Looks at an IPv4 packet from `side`, which is 0 for the box.
    fn observe(&mut self, side: usize, packet: &[u8]) {
        const TCP: u8 = 6;
        const SYN: u8 = 2;
        let segment = &packet[usize::from(packet[0] & 15) * 4..];
        if packet[9] != TCP {
            return;
        }
        let port = u16::from_be_bytes([segment[2 * side], segment[2 * side + 1]]);
        let sequence = u32::from_be_bytes(segment[4..8].try_into().expect("four bytes"));
        let length = segment.len() - usize::from(segment[12] >> 4) * 4 + usize::from(segment[13] & SYN != 0);
        let (end, (last_side, ends)) =
            (sequence.wrapping_add(length as u32), self.connections.entry(port).or_insert((1, [None; 2])));
        let is_new = ends[side].is_none_or(|before| end.wrapping_sub(before).cast_signed() > 0);
        if length > 0 && is_new {
            self.count += usize::from(side == 0 && *last_side == 1);
            (*last_side, ends[side]) = (side, Some(end));
        }
    }
}

impl Link {
    /// A [`Quality::FAST`] link on which [`SERVER`] leads to `server`.
    pub fn to(server: SocketAddr) -> Link {
        let (sides, sockets) = ([Sandbox::offline(), Sandbox::offline()], Scratch::new("link"));
        let shared = Arc::new(Shared {
            quality: Quality::FAST.into(),
            sent: Default::default(),
            flights: Mutex::default(),
        });
        let (socat, path) =
            (tools::socat().expect("socat"), |name: &str| sockets.join(name).display().to_string());
        let start = |mut command: Command, from: String, to: String, ready: &str| {
            let relay = Process::start(command.args(["-d", "-d", &from, &to]));
            relay.wait_for_log(ready);
            relay
        };
        let ends = [0, 1].map(|side| UnixDatagram::bind(path(&format!("link-{side}"))).expect("a socket"));
        let end = |side: usize| ends[side].try_clone().expect("a socket");
        let mut relays = Vec::new();
        for (side, address) in ["198.51.100.2", "198.51.100.1"].into_iter().enumerate() {
            let device = format!("TUN:{address}/24,iff-no-pi,iff-up");
            let (link, own) = (path(&format!("link-{side}")), path(&format!("socat-{side}")));
            let socket = format!("UNIX-SENDTO:{link},bind={own}");
            relays.push(start(sides[side].command(&socat), device, socket, "starting data transfer"));
            ends[side].connect(own).expect("socat's socket");
            let (from, to, shared) = (end(side), end(1 - side), Arc::downgrade(&shared));
            thread::spawn(move || carry(&from, to, &shared, side));
        }
        let exit = path("server");
        let (outside, inside) =
            (format!("UNIX-LISTEN:{exit},fork"), "TCP4-LISTEN:443,nodelay,fork".to_owned());
        relays.push(start(Command::new(&socat), outside, format!("TCP:{server},nodelay"), "listening on"));
        relays.push(start(sides[1].command(&socat), inside, format!("UNIX:{exit}"), "listening on"));
        let [sandbox, far_side] = sides;
        Link { sandbox, shared, _relays: relays, _far_side: far_side, _sockets: sockets }
    }

    pub fn set(&self, quality: Quality) {
        *self.shared.quality.lock().unwrap() = quality;
    }

    /// The round trips so far, and the bytes of IP both ways.
    pub fn round_trips_and_bytes(&self) -> [usize; 2] {
        let bytes = self.shared.sent.iter().map(|sent| sent.load(Ordering::Relaxed)).sum();
        [self.shared.flights.lock().unwrap().count, bytes]
    }

    /// The bytes of IP that the box has sent so far.
    pub fn sent_by_box(&self) -> usize {
        self.shared.sent[0].load(Ordering::Relaxed)
    }
}

/// Carries the packets that `side` sends to the other side, until the link is dropped.
fn carry(socket: &UnixDatagram, to: UnixDatagram, shared: &Weak<Shared>, side: usize) {
    let (in_flight, arriving) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        for (arrival, packet) in arriving {
            thread::sleep(arrival.saturating_duration_since(Instant::now()));
            let _ = to.send(&packet);
        }
    });
    socket.set_read_timeout(Some(Duration::from_secs(1))).expect("a timeout");
    let (mut random, mut free_at, mut packet) =
        (fastrand::Rng::with_seed(side as u64), Instant::now(), [0; 2048]);
    loop {
        let received = socket.recv(&mut packet);
        let Some(shared) = shared.upgrade() else { return };
        // IPv6's router solicitations are not keylet's.
        let Some(length) = received.ok().filter(|_| packet[0] >> 4 == 4) else { continue };
        shared.sent[side].fetch_add(length, Ordering::Relaxed);
        shared.flights.lock().unwrap().observe(side, &packet[..length]);
        let (quality, now) = (*shared.quality.lock().unwrap(), Instant::now());
        let queued = free_at.saturating_duration_since(now).as_secs_f64() * quality.bytes_per_second;
        if random.f64() >= quality.loss && queued < QUEUE_BYTES {
            free_at = free_at.max(now) + Duration::from_secs_f64(length as f64 / quality.bytes_per_second);
            let _ = in_flight.send((free_at + quality.round_trip / 2, packet[..length].to_vec()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Flights;

    #[test]
    fn a_flight_counts_once_however_it_is_split_or_repeated() {
        let mut flights = Flights::default();
        // The side, the sequence number, the flags, the length of the data, and the round trips after it.
        for (side, sequence, flags, length, expected) in [
            (0, u32::MAX, 2, 0, 1),
            (0, u32::MAX, 2, 0, 1),
            (1, 7, 2, 0, 1),
            (0, 0, 0, 0, 1),
            (0, 0, 0, 5, 2),
            (0, 5, 0, 5, 2),
            (1, 8, 0, 9, 2),
            (0, 5, 0, 5, 2),
            (0, 10, 0, 1, 3),
        ] {
            let mut packet = vec![0; 40 + length];
            (packet[0], packet[9], packet[32], packet[33]) = (0x45, 6, 0x50, flags);
            packet[24..28].copy_from_slice(&u32::to_be_bytes(sequence));
            flights.observe(side, &packet);
            assert_eq!(flights.count, expected, "at {sequence}");
        }
    }
}
