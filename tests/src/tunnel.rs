//! Mock HTTP CONNECT and SOCKS5 proxies.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use crate::http::{Connection, Message};
use crate::listener::Listener;
use crate::pki::{self, CertifiedKey};
use crate::{relay, tls};

pub const USER: &str = "tunnel-user";
pub const PASSWORD: &str = "tunnel-pass-8c1f";

/// The proxy protocol that a [`Tunnel`] speaks.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Connect,
    Socks5,
}

/// A forward proxy that records each requested destination, but always connects to one fixed server. It
/// requires [`USER`] and [`PASSWORD`].
pub struct Tunnel {
    protocol: Protocol,
    listener: Listener,
    destinations: Arc<Mutex<Vec<String>>>,
}

impl Tunnel {
    pub fn start(protocol: Protocol, upstream: SocketAddr) -> Tunnel {
        let destinations = Arc::new(Mutex::new(Vec::new()));
        let noted = destinations.clone();
        let listener = Listener::start(move |client, _| {
            let destination = match protocol {
                Protocol::Connect => accept_connect(client),
                Protocol::Socks5 => accept_socks5(client),
            };
            if let (Ok(destination), Ok(server)) = (destination, TcpStream::connect(upstream)) {
                noted.lock().unwrap().push(destination);
                relay::splice(client, &server);
            }
        });
        Tunnel { protocol, listener, destinations }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// With the right credentials.
    pub fn url(&self) -> String {
        let scheme = match self.protocol {
            Protocol::Connect => "http",
            Protocol::Socks5 => "socks5",
        };
        format!("{scheme}://{USER}:{PASSWORD}@{}", self.address())
    }

    /// The same proxy over https, with its URL.
    pub fn behind_tls(&self, pair: &CertifiedKey) -> (Listener, String) {
        let listener = tls::terminate(pair, self.address());
        let url = format!("https://{USER}:{PASSWORD}@{}", listener.address());
        (listener, url)
    }

    /// `HOST:PORT` of each connection that was let through.
    pub fn destinations(&self) -> Vec<String> {
        self.destinations.lock().unwrap().clone()
    }
}

fn accept_connect(client: &TcpStream) -> io::Result<String> {
    let mut connection = Connection::new(client);
    let request = connection.receive_head()?;
    let expected = format!("Basic {}", pki::base64(format!("{USER}:{PASSWORD}")));
    if request.method != "CONNECT" || request.header("proxy-authorization") != Some(&expected) {
        connection.send(&Message::response(407, "").to_bytes())?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    connection.send(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
    Ok(request.path)
}

/// RFC 1928, with the user name and password of RFC 1929.
fn accept_socks5(mut client: &TcpStream) -> io::Result<String> {
    const BY_PASSWORD: u8 = 2;
    let [_version] = take(client)?;
    if !take_counted(client)?.contains(&BY_PASSWORD) {
        client.write_all(&[5, 0xff])?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.write_all(&[5, BY_PASSWORD])?;
    let [_version] = take(client)?;
    if [take_counted(client)?, take_counted(client)?] != [USER.as_bytes(), PASSWORD.as_bytes()] {
        client.write_all(&[1, 1])?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.write_all(&[1, 0])?;
    let host = match take(client)? {
        [5, 1, 0, 1] => IpAddr::from(take::<4>(client)?).to_string(),
        [5, 1, 0, 3] => String::from_utf8_lossy(&take_counted(client)?).into(),
        [5, 1, 0, 4] => format!("[{}]", IpAddr::from(take::<16>(client)?)),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    let port = u16::from_be_bytes(take(client)?);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    Ok(format!("{host}:{port}"))
}

fn take<const N: usize>(mut stream: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn take_counted(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let [length] = take(stream)?;
    let mut bytes = vec![0; length.into()];
    stream.read_exact(&mut bytes).map(|()| bytes)
}
