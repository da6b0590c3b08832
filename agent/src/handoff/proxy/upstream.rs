//! The proxy's side towards the API server: connections, and sending a request again.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io::Write;
use std::rc::Rc;

use event_listener::Event;
use keylet_core::limits;
use keylet_kube::api::ApiError;
use keylet_kube::clock::with_timeout;
use keylet_kube::credential_source::{ActiveCredential, CredentialSource};
use keylet_kube::transport::http::{Framing, Head, HttpError, Reader, RequestLine, StatusLine};
use keylet_kube::transport::{Connection, Dialer, Stream};
use zeroize::Zeroizing;

use super::relay;
use super::rules::{self, Refusal};

pub struct Upstream {
    supply: Rc<CredentialSource>,
    dialer: Dialer,
    /// Oldest first.
    spare: RefCell<Vec<(Rc<ActiveCredential>, Connection)>>,
    has_spare: Event,
}

pub struct Request {
    pub head: Head<RequestLine>,
    pub framing: Framing,
    /// The start of the body.
    pub body: Vec<u8>,
    /// Whether that is all of it, so that the request can be sent again.
    pub is_whole: bool,
}

pub struct Answer {
    pub head: Head<StatusLine>,
    pub connection: Connection,
    pub grant: Rc<ActiveCredential>,
}

impl Upstream {
    pub fn new(supply: Rc<CredentialSource>, dialer: Dialer) -> Self {
        Self { supply, dialer, spare: RefCell::default(), has_spare: Event::new() }
    }

    /// Sends `request`, whose body goes on in `client`, and once more if another credential may do better.
    pub async fn send(&self, request: &Request, client: &mut Reader<Stream>) -> Result<Answer, Refusal> {
        let mut grant = self.supply.grant().await.map_err(|problem| Refusal::of(503, &problem))?;
        let mut result = self.attempt(&grant, request, client).await;
        let was_refused = result.as_ref().is_ok_and(|answer| answer.head.start.code == 401);
        // In both cases the server has not acted on the request.
        if (was_refused || matches!(result, Err(ApiError::Dial(_))))
            && let Some(other) = self.supply.after_failure(&grant, was_refused).await
            && (request.is_whole || !was_refused)
        {
            grant = other;
            result = self.attempt(&grant, request, client).await;
        }
        result.map_err(|error| Refusal::of(502, &error.to_problem(&grant.access.endpoint.server)))
    }

    /// Keeps a connection whose reply has been read to its end.
    pub fn give_back(&self, grant: Rc<ActiveCredential>, connection: Connection) {
        let mut spare = self.spare.borrow_mut();
        if spare.len() == limits::PROXY_SPARE_CONNECTIONS {
            spare.remove(0);
        }
        spare.push((grant, connection));
        self.has_spare.notify(1);
    }

    /// So that an idle proxy holds no memory and sends no packet.
    pub async fn close_idle_connections(&self) -> Infallible {
        loop {
            if self.spare.borrow().is_empty() {
                self.has_spare.listen().await;
            }
            smol::Timer::after(limits::CONNECTION_IDLE).await;
            self.spare.borrow_mut().retain(|(_, connection)| connection.is_fresh());
        }
    }

    async fn attempt(
        &self,
        grant: &Rc<ActiveCredential>,
        request: &Request,
        client: &mut Reader<Stream>,
    ) -> Result<Answer, ApiError> {
        let mut kept = self.take_spare(grant).await;
        loop {
            let was_kept = kept.is_some();
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => {
                    Box::pin(self.dialer.dial(&grant.access.endpoint, grant.lease.credential.pair.as_ref()))
                        .await?
                }
            };
            let head = match exchange(&mut connection.reader, grant, request, client).await {
                // The server closed it just as it was taken. Only a read is sure to be safe twice.
                Err(ApiError::Http(HttpError::Closed | HttpError::Io(_)))
                    if was_kept
                        && request.is_whole
                        && matches!(request.head.start.method.as_str(), "GET" | "HEAD") =>
                {
                    continue;
                }
                head => head?,
            };
            connection.note_reply(&head);
            match head.start.code {
                401 => self.supply.refused(grant),
                // A balancer gives these without looking at the credential.
                429 | 500.. => {}
                _ => self.supply.worked(grant),
            }
            return Ok(Answer { head, connection, grant: grant.clone() });
        }
    }

    /// A connection that was made for another grant has shown the server another certificate.
    async fn take_spare(&self, grant: &Rc<ActiveCredential>) -> Option<Connection> {
        loop {
            let (owner, mut connection) = self.spare.borrow_mut().pop()?;
            if Rc::ptr_eq(&owner, grant) && connection.is_reusable().await {
                return Some(connection);
            }
        }
    }
}

async fn exchange(
    server: &mut Reader<Stream>,
    grant: &ActiveCredential,
    request: &Request,
    client: &mut Reader<Stream>,
) -> Result<Head<StatusLine>, ApiError> {
    let is_chunked = !request.is_whole && request.framing == Framing::Chunked;
    let mut start = write_head(grant, request);
    relay::append(&mut start, &request.body, is_chunked);
    let sent = if request.is_whole {
        relay::send(&mut server.stream, &start).await
    } else {
        relay::body(client, server, std::mem::take(&mut *start), is_chunked).await
    };
    // A server that refuses a request may stop reading it, and its reply is the better explanation.
    let patience = if sent.is_ok() { limits::PROXY_REPLY_TIMEOUT } else { limits::RETRY_FIRST };
    match (with_timeout(patience, server.response()).await, sent) {
        (Some(Ok(head)), _) => Ok(head),
        (_, Err(error)) | (Some(Err(error)), _) => Err(error.into()),
        (None, Ok(())) => Err(ApiError::Silence(patience)),
    }
}

fn write_head(grant: &ActiveCredential, request: &Request) -> Zeroizing<Vec<u8>> {
    let (RequestLine { method, target }, server) = (&request.head.start, &grant.access.endpoint.server);
    let mut out = Zeroizing::new(Vec::with_capacity(512 + request.body.len()));
    // Writing to a vector cannot fail.
    let _ = write!(out, "{method} {}{target} HTTP/1.1\r\nHost: {}\r\n", server.prefix(), server.address);
    rules::copy_fields(&request.head.fields, true, &mut out);
    let _ = match request.framing {
        Framing::Length(0) if matches!(method.as_str(), "GET" | "HEAD") => Ok(()),
        Framing::Length(length) => write!(out, "Content-Length: {length}\r\n"),
        _ if request.is_whole => write!(out, "Content-Length: {}\r\n", request.body.len()),
        _ => write!(out, "Transfer-Encoding: chunked\r\n"),
    };
    if let Some(protocol) = rules::upgrade(&request.head.fields) {
        let _ = write!(out, "Connection: Upgrade\r\nUpgrade: {protocol}\r\n");
    }
    if let Some(token) = &grant.lease.credential.token {
        let _ = write!(out, "Authorization: Bearer {}\r\n", token.expose());
    }
    out.extend(b"\r\n");
    out
}
