//! A reverse proxy in front of the API server, with which a test records requests and fakes replies.
//!
//! It terminates TLS. The real API server behind it still authenticates and authorises what is forwarded.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustls::{HandshakeKind, ServerConfig, ServerConnection, StreamOwned};

use crate::control_plane::CSRS;
use crate::http::{self, Connection, Message};
use crate::listener::Listener;
use crate::pki::{Authority, Certificate, CertifiedKey, Template};
use crate::{ControlPlane, clock, tls, wait};

/// What the proxy does with one request.
pub enum Action {
    Forward,
    /// Forward it under another path.
    ForwardTo(String),
    /// Forward it, and change the reply.
    Edit(Box<dyn FnOnce(Message) -> Message>),
    /// Forward it, and close the connection instead of passing the reply on.
    LoseReply,
    Reply(Message),
    /// Send these bytes and close.
    Close(Vec<u8>),
    /// Send these bytes and then nothing, for as long as the client waits.
    Stall(Vec<u8>),
    /// Send these bytes, and then a space every three seconds.
    Drip(Vec<u8>),
    /// Send the first bytes, then the second over and over.
    Endless(Vec<u8>, Vec<u8>),
    /// Switch protocols, and send back whatever comes.
    Echo,
}

/// A request that the proxy received, with the details of its connection.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub request: Message,
    pub certificate: Option<Certificate>,
    /// The number of its connection.
    pub connection: usize,
    pub full_handshake: bool,
    pub server_name: Option<String>,
    pub at: Instant,
}

/// A TLS-terminating proxy for the API server that records each request and applies a test's rule to it.
pub struct Interceptor {
    listener: Listener,
    shared: Arc<Shared>,
}

type Rule = Box<dyn FnMut(&RecordedRequest) -> Action + Send>;
type Client<'a> = Connection<StreamOwned<ServerConnection, &'a TcpStream>>;

struct Shared {
    upstream: SocketAddr,
    upstream_certificate: Certificate,
    client_ca: Arc<Authority>,
    serving: Mutex<Arc<ServerConfig>>,
    skew_seconds: Mutex<i64>,
    rule: Mutex<Rule>,
    seen: Mutex<Vec<RecordedRequest>>,
}

impl RecordedRequest {
    pub fn creates_csr(&self) -> bool {
        self.request.method == "POST" && self.request.path.starts_with(CSRS)
    }

    pub fn is_watch(&self) -> bool {
        self.request.path.contains("watch=")
    }

    pub fn bearer(&self) -> Option<&str> {
        self.request.header("authorization")?.strip_prefix("Bearer ")
    }

    pub fn has_credential(&self) -> bool {
        self.certificate.is_some() || self.request.header("authorization").is_some()
    }
}

impl Interceptor {
    /// Serves `plane`'s own certificate and forwards everything.
    pub fn start(plane: &ControlPlane) -> Interceptor {
        let shared = Arc::new(Shared {
            upstream: plane.address(),
            upstream_certificate: plane.serving.certificate.clone(),
            client_ca: plane.client_ca().clone(),
            serving: tls::server_config(&plane.serving).into(),
            skew_seconds: 0.into(),
            rule: Mutex::new(Box::new(|_| Action::Forward)),
            seen: Mutex::default(),
        });
        let serving = shared.clone();
        Interceptor {
            listener: Listener::start(move |stream, number| drop(serving.serve(stream, number))),
            shared,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    pub fn endpoint(&self) -> String {
        self.address().to_string()
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address())
    }

    /// Sets the function that decides what happens to each request from now on.
    pub fn set_rule(&self, rule: impl FnMut(&RecordedRequest) -> Action + Send + 'static) {
        *self.shared.rule.lock().unwrap() = Box::new(rule);
    }

    pub fn forward_all(&self) {
        self.set_rule(|_| Action::Forward);
    }

    /// New connections get this certificate.
    pub fn set_certificate(&self, pair: &CertifiedKey) {
        *self.shared.serving.lock().unwrap() = tls::server_config(pair);
    }

    /// Makes the cluster's clock seem `seconds` ahead of this machine's, in `Date` and in which
    /// client certificates count as valid.
    pub fn set_skew(&self, seconds: i64) {
        *self.shared.skew_seconds.lock().unwrap() = seconds;
    }

    /// Ends the open connections.
    pub fn cut(&self) {
        self.listener.cut();
    }

    pub fn connections(&self) -> usize {
        self.listener.connections()
    }

    pub fn seen(&self) -> Vec<RecordedRequest> {
        self.shared.seen.lock().unwrap().clone()
    }

    pub fn matching(&self, filter: impl Fn(&RecordedRequest) -> bool) -> Vec<RecordedRequest> {
        self.seen().into_iter().filter(filter).collect()
    }

    /// Waits until at least `count` requests match, and returns them.
    #[track_caller]
    pub fn wait_for(&self, count: usize, filter: impl Fn(&RecordedRequest) -> bool) -> Vec<RecordedRequest> {
        let enough = || Some(self.matching(&filter)).filter(|found| found.len() >= count);
        wait::some(&format!("{count} matching requests"), enough)
    }
}

impl Shared {
    fn serve(&self, stream: &TcpStream, connection: usize) -> io::Result<()> {
        let session =
            ServerConnection::new(self.serving.lock().unwrap().clone()).map_err(io::Error::other)?;
        let mut client = Connection::new(StreamOwned::new(session, stream));
        loop {
            let request = client.receive()?;
            let session = &client.0.get_ref().conn;
            let mut seen = RecordedRequest {
                request,
                certificate: session.peer_certificates().map(|chain| Certificate::from_der(&chain[0])),
                connection,
                full_handshake: session.handshake_kind() != Some(HandshakeKind::Resumed),
                server_name: session.server_name().map(String::from),
                at: Instant::now(),
            };
            let action = (self.rule.lock().unwrap())(&seen);
            self.seen.lock().unwrap().push(seen.clone());
            match action {
                Action::Forward => self.forward(&seen, &mut client)?,
                Action::ForwardTo(path) => {
                    seen.request.path = path;
                    self.forward(&seen, &mut client)?;
                }
                Action::Edit(edit) => client.send(&edit(self.send_upstream(&seen)?.receive()?).to_bytes())?,
                Action::LoseReply => return self.send_upstream(&seen)?.receive().map(drop),
                Action::Reply(reply) => client.send(&reply.to_bytes())?,
                Action::Close(bytes) => return client.send(&bytes),
                Action::Stall(bytes) => {
                    client.send(&bytes)?;
                    return io::copy(&mut client.0, &mut io::sink()).map(drop);
                }
                Action::Drip(start) => {
                    client.send(&start)?;
                    loop {
                        std::thread::sleep(std::time::Duration::from_secs(3));
                        client.send(b" ")?;
                    }
                }
                Action::Endless(start, piece) => {
                    client.send(&start)?;
                    loop {
                        client.send(&piece)?;
                    }
                }
                Action::Echo => return echo(&seen.request, &mut client),
            }
        }
    }

    fn forward(&self, seen: &RecordedRequest, client: &mut Client) -> io::Result<()> {
        let mut server = self.send_upstream(seen)?;
        let now = clock::now() + *self.skew_seconds.lock().unwrap();
        let head = server.receive_head()?.with("Date", &clock::format_http(now));
        if !head.is_chunked() {
            return client.send(&server.receive_body(head)?.to_bytes());
        }
        client.send(&head.to_bytes())?;
        while let Some(chunk) = server.receive_chunk()? {
            client.send(&http::chunk(&chunk))?;
        }
        client.send(&http::chunk(b""))
    }

    fn send_upstream(&self, seen: &RecordedRequest) -> io::Result<tls::Client> {
        let reissue = seen.certificate.as_ref().map(|certificate| self.reissue(certificate));
        let mut server = tls::connect(self.upstream, &self.upstream_certificate, reissue.as_ref())?;
        server.send(&seen.request.to_bytes())?;
        Ok(server)
    }

    /// Issues a certificate that says the same as the client's, for the upstream connection. The proxy does
    /// not have the client's key.
    fn reissue(&self, certificate: &Certificate) -> CertifiedKey {
        let skew = *self.skew_seconds.lock().unwrap();
        let template = Template {
            organization: certificate.attribute("O").map(String::from),
            validity: certificate.validity.start - skew..certificate.validity.end - skew,
            ..Template::user(certificate.attribute("CN").unwrap_or_default())
        };
        if certificate.issuer == self.client_ca.certificate.subject {
            self.client_ca.issue(&template)
        } else {
            Authority::new("stranger").issue(&template)
        }
    }
}

fn echo(request: &Message, client: &mut Client) -> io::Result<()> {
    let switching = Message { status: 101, ..Message::default() }.with("Connection", "Upgrade");
    client.send(&switching.with("Upgrade", request.header("upgrade").unwrap_or_default()).to_bytes())?;
    let mut buffer = [0; 4096];
    loop {
        match client.0.read(&mut buffer)? {
            0 => return Ok(()),
            length => client.send(&buffer[..length])?,
        }
    }
}
