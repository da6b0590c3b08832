//! Measures requests a second through `keylet proxy` and `kubectl proxy`.

use std::thread;
use std::time::{Duration, Instant};

use keylet_tests::client::Endpoint;
use keylet_tests::http::Message;
use keylet_tests::listener::Port;
use keylet_tests::pki::Template;
use keylet_tests::{Device, Process, wait};

use super::table::Table;
use super::{Bench, median};
use crate::usage;

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(2);

/// A running `keylet proxy` or `kubectl proxy` on loopback TCP. It serves the credential of the file
/// `kubeconfig` in a box's directory.
pub struct Proxy {
    pub endpoint: Endpoint,
    process: Process,
    _port: Port,
}

impl Proxy {
    pub fn keylet(bench: &Bench, device: &Device) -> Proxy {
        Proxy::start(|port| {
            bench.start(device, &format!("proxy --kubeconfig kubeconfig --listen {}", port.address()))
        })
    }

    pub fn kubectl(bench: &Bench, device: &Device) -> Proxy {
        let mut kubectl = bench.plane.kubectl(device.path("kubeconfig"));
        Proxy::start(|port| Process::start(kubectl.arg("proxy").arg(format!("--port={}", port.number))))
    }

    fn start(start: impl FnOnce(&Port) -> Process) -> Proxy {
        let port = Port::reserve();
        let (process, endpoint) = (start(&port), Endpoint::Tcp(port.address()));
        wait::until("a proxy to listen", || endpoint.connect().is_ok());
        Proxy { endpoint, process, _port: port }
    }

    /// Each connection has one request in flight at a time.
    fn requests_a_second(&self, connections: usize) -> f64 {
        let (start, request) = (Instant::now(), Message::get("/version"));
        let load = || {
            let mut client = self.endpoint.connect().expect("a proxy");
            let replies = std::iter::repeat_with(|| client.exchange(&request).expect("a reply").success());
            replies.take_while(|_| start.elapsed() < ROUND).count()
        };
        let replies: usize = thread::scope(|scope| {
            let threads: Vec<_> = (0..connections).map(|_| scope.spawn(load)).collect();
            threads.into_iter().map(|thread| thread.join().expect("a client")).sum()
        });
        replies as f64 / ROUND.as_secs_f64()
    }
}

pub fn measure(bench: &Bench) {
    let device = Device::default();
    let pair = bench.plane.client_ca().issue(&Template::node(&device.name));
    device.write("kubeconfig", bench.plane.kubeconfig().pair(&pair).to_string());
    let (keylet, kubectl) = (Proxy::keylet(bench, &device), Proxy::kubectl(bench, &device));

    let mut table =
        Table::new(&format!("GET /version through a proxy: median of {ROUNDS} rounds of {ROUND:?}"));
    for connections in [1, 16] {
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS)
            .map(|_| (keylet.requests_a_second(connections), kubectl.requests_a_second(connections)))
            .unzip();
        let ours = median(ours);
        table.row(&format!("keylet proxy, {connections} at once"), ours, "a second");
        table.peer(&format!("kubectl proxy, {connections} at once"), median(theirs), "a second", ours);
    }
    let [ours, theirs] = [keylet, kubectl].map(|proxy| usage::memory(proxy.process.id())[0] as f64);
    table.row("keylet proxy, RSS afterwards", ours, "KiB");
    table.peer("kubectl proxy, RSS afterwards", theirs, "KiB", ours);
    table.print();
}
