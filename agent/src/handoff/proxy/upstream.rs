//! The proxy's client side: it sends requests to the API server, reuses connections, and retries after a 401.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use event_listener::Event;
use keylet_core::limits;
use keylet_kube::api::ApiError;
use keylet_kube::credential_source::{ActiveCredential, CredentialSource};
use keylet_kube::transport::http::{Framing, Head, HttpError, Reader, RequestLine, StatusLine};
use keylet_kube::transport::{Connection, Dialer, Stream};
use smol::future::FutureExt;
use zeroize::Zeroizing;

use super::error_reply::ErrorReply;
use super::{relay, rules};

/// Sends the proxy's requests to the API server, over a pool of idle connections.
pub struct Upstream {
    credentials: Rc<CredentialSource>,
    dialer: Dialer,
    /// Idle connections, oldest first, each with the credential that it was opened with.
    pool: RefCell<Vec<(Rc<ActiveCredential>, Connection)>>,
    on_pooled: Event,
}

/// A client's request, with the start of its body.
pub struct Request {
    pub head: Head<RequestLine>,
    pub framing: Framing,
    /// The start of the body.
    pub body: Vec<u8>,
    /// Whether that is all of it, so that the request can be sent again.
    pub is_complete: bool,
}

/// The head of the API server's response, and the connection from which its body is to be read.
pub struct Response {
    pub head: Head<StatusLine>,
    pub connection: Connection,
    pub active: Rc<ActiveCredential>,
}

impl Upstream {
    pub fn new(credentials: Rc<CredentialSource>, dialer: Dialer) -> Self {
        Self { credentials, dialer, pool: RefCell::default(), on_pooled: Event::new() }
    }

    /// Sends `request`, reading the rest of its body from `client`. If it fails and there is another credential, it
    /// is sent once more.
    pub async fn send(&self, request: &Request, client: &mut Reader<Stream>) -> Result<Response, ErrorReply> {
        let mut active = self.credentials.current().await.map_err(|problem| ErrorReply::new(503, problem))?;
        let mut result = self.attempt(&active, request, client).await;
        let was_refused = result.as_ref().is_ok_and(|response| response.head.start.code == 401);
        // In both cases the server has not acted on the request.
        if (was_refused || matches!(result, Err(ApiError::Dial(_))))
            && let Some(other) = self.credentials.after_failure(&active, was_refused).await
            && (request.is_complete || !was_refused)
        {
            active = other;
            result = self.attempt(&active, request, client).await;
        }
        result.map_err(|error| ErrorReply::new(502, error.to_problem(&active.access.endpoint.server)))
    }

    /// Puts a connection in the pool. Its response must have been read to the end.
    pub fn return_to_pool(&self, active: Rc<ActiveCredential>, connection: Connection) {
        let mut pool = self.pool.borrow_mut();
        if pool.len() == limits::PROXY_SPARE_CONNECTIONS {
            pool.remove(0);
        }
        pool.push((active, connection));
        self.on_pooled.notify(1);
    }

    /// Closes pooled connections after a while, so that an idle proxy holds no memory and sends no packet.
    pub async fn close_idle_connections(&self) -> Infallible {
        loop {
            if self.pool.borrow().is_empty() {
                self.on_pooled.listen().await;
            }
            smol::Timer::after(limits::CONNECTION_IDLE).await;
            self.pool.borrow_mut().retain(|(_, connection)| connection.is_fresh());
        }
    }

    async fn attempt(
        &self,
        active: &Rc<ActiveCredential>,
        request: &Request,
        client: &mut Reader<Stream>,
    ) -> Result<Response, ApiError> {
        let is_safe = request.is_safe_to_repeat();
        let mut pooled = self.take_from_pool(active, is_safe).await;
        loop {
            let was_pooled = pooled.is_some();
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                None => {
                    Box::pin(
                        self.dialer.dial(&active.access.endpoint, active.cached.credential.pair.as_ref()),
                    )
                    .await?
                }
            };
            let may_repeat = was_pooled && is_safe;
            let timeout =
                if may_repeat { limits::KEPT_CONNECTION_TIMEOUT } else { limits::PROXY_REPLY_TIMEOUT };
            let head = match exchange(&mut connection, timeout, active, request, client).await {
                // The server closed the pooled connection just as it was reused.
                Err(ApiError::Http(HttpError::Closed | HttpError::Io(_))) if may_repeat => continue,
                // A NAT may have forgotten it, and with it all the others.
                Err(ApiError::Silence(_)) if may_repeat => {
                    self.pool.borrow_mut().clear();
                    continue;
                }
                head => head?,
            };
            connection.note_reply(&head);
            match head.start.code {
                401 => self.credentials.refused(active),
                // A load balancer returns these without looking at the credential.
                429 | 500.. => {}
                _ => self.credentials.worked(active),
            }
            return Ok(Response { head, connection, active: active.clone() });
        }
    }

    /// Takes a connection from the pool. One opened with another credential has the wrong certificate, and is closed.
    ///
    /// A request that cannot be repeated does not risk one that has been idle.
    async fn take_from_pool(&self, active: &Rc<ActiveCredential>, is_safe: bool) -> Option<Connection> {
        loop {
            let (owner, mut connection) =
                self.pool.borrow_mut().pop_if(|(_, newest)| is_safe || !newest.has_been_idle())?;
            if Rc::ptr_eq(&owner, active) && connection.is_reusable().await {
                return Some(connection);
            }
        }
    }
}

impl Request {
    /// Whether it only reads. A GET that upgrades the connection may run a command in a pod.
    fn is_safe_to_repeat(&self) -> bool {
        let is_read = matches!(self.head.start.method.as_str(), "GET" | "HEAD");
        is_read && self.is_complete && rules::upgrade(&self.head.fields).is_none()
    }
}

/// Sends `request`, and waits for the head of the reply for `timeout`, or longer on a slow link.
async fn exchange(
    connection: &mut Connection,
    timeout: Duration,
    active: &ActiveCredential,
    request: &Request,
    client: &mut Reader<Stream>,
) -> Result<Head<StatusLine>, ApiError> {
    let server = &mut connection.reader;
    let is_chunked = !request.is_complete && request.framing == Framing::Chunked;
    let mut start = write_head(active, request);
    relay::append(&mut start, &request.body, is_chunked);
    let sent = if request.is_complete {
        relay::send(&mut server.stream, &start).await
    } else {
        relay::body(client, server, std::mem::take(&mut *start), is_chunked).await
    };
    // A server that refuses a request may stop reading it, and its reply is the better explanation.
    let stalled = connection.stalled(if sent.is_ok() { timeout } else { limits::RETRY_FIRST });
    let reply = async { Ok(connection.reader.response().await) }.or(async { Err(stalled.await) }).await;
    match (reply, sent) {
        (Ok(Ok(head)), _) => Ok(head),
        (_, Err(error)) | (Ok(Err(error)), _) => Err(error.into()),
        (Err(waited), Ok(())) => Err(ApiError::Silence(waited)),
    }
}

fn write_head(active: &ActiveCredential, request: &Request) -> Zeroizing<Vec<u8>> {
    let (RequestLine { method, target }, server) = (&request.head.start, &active.access.endpoint.server);
    let mut out = Zeroizing::new(Vec::with_capacity(512 + request.body.len()));
    // Writing to a vector cannot fail.
    let _ = write!(out, "{method} {}{target} HTTP/1.1\r\nHost: {}\r\n", server.prefix(), server.address);
    rules::copy_fields(&request.head.fields, true, &mut out);
    let _ = match request.framing {
        Framing::Length(0) if matches!(method.as_str(), "GET" | "HEAD") => Ok(()),
        Framing::Length(length) => write!(out, "Content-Length: {length}\r\n"),
        _ if request.is_complete => write!(out, "Content-Length: {}\r\n", request.body.len()),
        _ => write!(out, "Transfer-Encoding: chunked\r\n"),
    };
    if let Some(protocol) = rules::upgrade(&request.head.fields) {
        let _ = write!(out, "Connection: Upgrade\r\nUpgrade: {protocol}\r\n");
    }
    if let Some(token) = &active.cached.credential.token {
        let _ = write!(out, "Authorization: Bearer {}\r\n", token.expose());
    }
    out.extend(b"\r\n");
    out
}
