//! Loopback ports, and a thread-per-connection server for the relays and mocks.

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// A reserved loopback port, which stays free while its server is stopped.
///
/// It lies below the range that outgoing connections use, and other copies of the rig see the reservation.
pub struct Port {
    pub number: u16,
    _claim: UnixDatagram,
}

impl Port {
    pub fn reserve() -> Port {
        let claim = |number| {
            let name = net::SocketAddr::from_abstract_name(format!("keylet-port-{number}")).ok()?;
            let claim = UnixDatagram::bind_addr(&name).ok()?;
            // Probing with a listener would leak it into whatever another thread is just forking.
            let probe =
                socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).ok()?;
            rustix::net::sockopt::set_socket_reuseaddr(&probe, true).ok()?;
            rustix::net::bind(&probe, &SocketAddr::from((Ipv4Addr::LOCALHOST, number))).ok()?;
            Some(Port { number, _claim: claim })
        };
        (0..1000).find_map(|_| claim(fastrand::u16(20000..32000))).expect("a free port on 127.0.0.1")
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}

/// A TCP server on 127.0.0.1 with a thread for each connection. Dropping it also closes the open connections.
pub struct Listener {
    socket: Arc<TcpListener>,
    open: Arc<Mutex<Vec<Weak<TcpStream>>>>,
    acceptor: Option<JoinHandle<()>>,
}

impl Listener {
    /// `serve` gets each connection with its number, counted from 0.
    pub fn start(serve: impl Fn(&TcpStream, usize) + Send + Sync + 'static) -> Listener {
        let socket = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("listen on loopback"));
        let open = Arc::new(Mutex::new(Vec::new()));
        let (accepting, registry, serve) = (socket.clone(), open.clone(), Arc::new(serve));
        let acceptor = thread::spawn(move || {
            for (number, stream) in accepting.incoming().map_while(Result::ok).enumerate() {
                let _ = stream.set_nodelay(true);
                let (stream, serve) = (Arc::new(stream), serve.clone());
                registry.lock().unwrap().push(Arc::downgrade(&stream));
                thread::spawn(move || serve(&stream, number));
            }
        });
        Listener { socket, open, acceptor: Some(acceptor) }
    }

    pub fn address(&self) -> SocketAddr {
        self.socket.local_addr().expect("a bound socket")
    }

    /// How many connections have been accepted so far.
    pub fn connections(&self) -> usize {
        self.open.lock().unwrap().len()
    }

    /// Ends every open connection.
    pub fn cut(&self) {
        for stream in self.open.lock().unwrap().iter().filter_map(Weak::upgrade) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // On Linux this makes a blocked accept fail.
        let _ = rustix::net::shutdown(&*self.socket, rustix::net::Shutdown::Both);
        self.acceptor.take().map(JoinHandle::join);
        self.cut();
    }
}
