//! A mock server for webhooks.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rustls::{ServerConnection, StreamOwned};
use serde_json::Value;

use crate::http::{Connection, Message};
use crate::listener::Listener;
use crate::pki::{Certificate, CertifiedKey};
use crate::{tls, wait};

/// An HTTP or HTTPS server that records the webhook requests that it gets.
pub struct Receiver {
    listener: Listener,
    shared: Arc<Shared>,
}

/// One request to a [`Receiver`], with the client's certificate and the status of the reply.
#[derive(Clone)]
pub struct Delivery {
    pub request: Message,
    pub certificate: Option<Certificate>,
    /// The status that it got.
    pub status: u16,
}

struct Shared {
    reply: Mutex<Message>,
    deliveries: Mutex<Vec<Delivery>>,
}

impl Receiver {
    /// With TLS if there is a `pair`. It takes everything until told otherwise.
    pub fn start(pair: Option<&CertifiedKey>) -> Receiver {
        let shared =
            Arc::new(Shared { reply: Message::response(204, "").into(), deliveries: Mutex::default() });
        let (serving, config) = (shared.clone(), pair.map(tls::server_config));
        let listener = Listener::start(move |stream, _| {
            let _ = match config.clone() {
                None => serving.serve(stream, |_| None),
                Some(config) => {
                    let stream =
                        StreamOwned::new(ServerConnection::new(config).expect("a TLS session"), stream);
                    serving
                        .serve(stream, |tls| Some(Certificate::from_der(&tls.conn.peer_certificates()?[0])))
                }
            };
        });
        Receiver { listener, shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    pub fn answer(&self, reply: Message) {
        *self.shared.reply.lock().unwrap() = reply;
    }

    /// Every request, the refused ones too.
    pub fn deliveries(&self) -> Vec<Delivery> {
        self.shared.deliveries.lock().unwrap().clone()
    }

    /// The events that it has accepted.
    pub fn events(&self) -> Vec<Value> {
        self.deliveries().iter().filter(|one| one.status < 300).map(|one| one.request.json()).collect()
    }

    /// The types of the accepted events, without the `keylet.` prefix.
    pub fn kinds(&self) -> Vec<String> {
        self.events()
            .iter()
            .map(|event| event["type"].as_str().unwrap_or_default().replace("keylet.", ""))
            .collect()
    }

    /// Waits until it has taken `count` events of this kind, and returns the last of them.
    #[track_caller]
    pub fn wait_for(&self, count: usize, kind: &str) -> Value {
        let kind = format!("keylet.{kind}");
        wait::some(&kind, || self.events().into_iter().filter(|event| event["type"] == *kind).nth(count - 1))
    }
}

impl Shared {
    fn serve<S: Read + Write>(&self, stream: S, peer: impl Fn(&S) -> Option<Certificate>) -> io::Result<()> {
        let mut client = Connection::new(stream);
        let (request, reply) = (client.receive()?, self.reply.lock().unwrap().clone());
        let delivery = Delivery { request, certificate: peer(client.0.get_ref()), status: reply.status };
        self.deliveries.lock().unwrap().push(delivery);
        client.send(&reply.to_bytes())
    }
}
