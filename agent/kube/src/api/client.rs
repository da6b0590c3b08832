//! The API client, which sends requests to one server with one credential and reuses its connection.

use std::pin::Pin;
use std::time::Duration;

use keylet_core::limits;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smol::future::FutureExt;
use zeroize::Zeroizing;

use super::{ApiError, Verb};
use crate::clock::Clock;
use crate::credential::Credential;
use crate::json::{self, Filter, JsonError, Shape};
use crate::pki::Subject;
use crate::text::Printable;
use crate::transport::http::{Framing, Head, HttpError, StatusLine};
use crate::transport::{Connection, Dialer, Endpoint, Meter};

/// A string that the JSON filter has cut to [`limits::MESSAGE_BYTES`].
pub type ShortText = heapless::String<{ limits::MESSAGE_BYTES }>;

/// A request that is under way. It is boxed, so that its caller's future stays small and its code is compiled once.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, ApiError>> + 'a>>;

/// A request that has no body and a fixed path, so that it can be sent before its turn.
pub type FixedGet = (Verb, &'static str);

/// A client of one API server, with one credential.
pub struct Client {
    dialer: Dialer,
    pub endpoint: Endpoint,
    pub credential: Credential,
    /// Whether it reads what other users wrote, as an administrator does. It then accepts the largest and
    /// deepest objects that the server stores, and does not validate the parts that it drops.
    pub reads_untrusted_objects: bool,
    /// A request that is expected after the next, and is sent along with it to save a round trip. Its reply is used
    /// if it is indeed made next, and dropped otherwise.
    pub send_ahead: Option<FixedGet>,
    /// The request that was sent ahead, until its reply has been read.
    unanswered: Option<FixedGet>,
    connection: Option<Connection>,
    /// The `Impersonate-` header lines of each request, if any.
    impersonation: String,
    /// Whether the last request was sent twice. Its first copy may then have taken effect, whatever the reply says.
    pub(super) was_resent: bool,
}

/// A successful reply whose body is still to be read. Dropping it closes the connection.
pub struct Reply<'a> {
    connection: Connection,
    /// Where the connection is put back, for the next request, once the body has ended.
    return_to: Option<&'a mut Option<Connection>>,
    /// How many more bytes of the body may be read.
    bytes_left: usize,
    /// Whether its `Content-Type` is JSON.
    pub is_json: bool,
}

/// An API object, or the part of one that keylet reads, with the members to keep of a reply.
///
/// It is decoded by serde-json-core, which needs a map's keys to be fields of a struct or `heapless` strings.
pub trait Filtered: DeserializeOwned {
    /// The members that the JSON filter keeps.
    const SHAPE: Shape<'static>;
    /// The most that those members may take together.
    const MAX_BYTES: usize = limits::OBJECT_BYTES;
}

/// A reply of which nothing is kept.
#[derive(Deserialize)]
pub struct Ignored {}

impl Filtered for Ignored {
    const SHAPE: Shape<'static> = Shape::Members(&[]);
    const MAX_BYTES: usize = "{}".len();
}

#[derive(Deserialize)]
struct Status {
    #[serde(default)]
    message: ShortText,
}

impl Client {
    /// A client that connects on its first request.
    pub fn new(dialer: &Dialer, endpoint: Endpoint, credential: Credential) -> Self {
        Self {
            dialer: dialer.clone(),
            endpoint,
            credential,
            reads_untrusted_objects: false,
            send_ahead: None,
            unanswered: None,
            connection: None,
            impersonation: String::new(),
            was_resent: false,
        }
    }

    /// A client without a credential, whose first request goes over `connection`.
    pub fn anonymous_over(connection: Connection, dialer: &Dialer, endpoint: Endpoint) -> Self {
        Self { connection: Some(connection), ..Self::new(dialer, endpoint, Credential::default()) }
    }

    /// A client with this one's credential that acts as `subject`, as `kubectl --as` and `--as-group` do.
    pub fn impersonating(&self, subject: &Subject) -> Self {
        let mut impersonation = format!("Impersonate-User: {}\r\n", Printable(&subject.common_name));
        for group in &subject.organizations {
            impersonation += &format!("Impersonate-Group: {}\r\n", Printable(group));
        }
        Self { impersonation, ..Self::new(&self.dialer, self.endpoint.clone(), self.credential.clone()) }
    }

    /// Leaves the connection open for a moment, for the next client with the same endpoint and certificate.
    pub fn release(self) {
        if let Some(connection) = self.connection.filter(|_| self.unanswered.is_none()) {
            self.dialer.spare.put(self.endpoint, self.credential.pair, connection);
        }
    }

    /// The clock that times this client's requests, and that learns the cluster's time from their replies.
    pub fn clock(&self) -> &Clock {
        &self.dialer.clock
    }

    /// Gets one object. `None` if there is none.
    pub async fn get<T: Filtered>(&mut self, path: &str) -> Result<Option<T>, ApiError> {
        let kept = self.get_filtered(path, T::SHAPE, T::MAX_BYTES).await?;
        Ok(kept.map(|kept| json::decode(&kept)).transpose()?)
    }

    /// As [`Client::get`], but returns the JSON that the filter kept.
    pub fn get_filtered<'a>(
        &'a mut self,
        path: &'a str,
        shape: Shape<'a>,
        capacity: usize,
    ) -> Pending<'a, Option<Zeroizing<Vec<u8>>>> {
        Box::pin(async move {
            match self.call_filtered((Verb::Get, path, &[]), shape, capacity).await {
                Err(error) if error.is_status(404) => Ok(None),
                kept => Ok(Some(Zeroizing::new(kept?))),
            }
        })
    }

    /// Sends `body` as JSON, and decodes the reply. Ask for [`Ignored`] where the reply is of no interest.
    pub fn write<'a, T: Filtered, B: Serialize>(
        &'a mut self,
        verb: Verb,
        path: &'a str,
        body: &B,
    ) -> impl Future<Output = Result<T, ApiError>> + use<'a, T, B> {
        let body = Zeroizing::new(crate::json::to_string(body));
        async move { self.call((verb, path, body.as_bytes()), T::SHAPE, T::MAX_BYTES).await }
    }

    /// Succeeds if the server authenticates the credential as `user`, or as anyone if `user` is empty.
    pub async fn authenticate(&mut self, user: &str) -> Result<(), ApiError> {
        // Only authenticated users may read this, and the server never treats a bad credential as anonymous.
        match self.get_bytes("/api", limits::DISCOVERY_BYTES).await {
            // Where an administrator has taken that right away, the refusal still names the user.
            Err(ApiError::Status { code: 403, message, .. })
                if message.contains(&format!("User \"{user}"))
                    && !message.contains("\"system:anonymous\"") =>
            {
                Ok(())
            }
            result => result.map(drop),
        }
    }

    /// Sends a request, and decodes the `shape` of its reply from at most `capacity` bytes.
    pub async fn call<T: DeserializeOwned>(
        &mut self,
        (verb, path, body): (Verb, &str, &[u8]),
        shape: Shape<'_>,
        capacity: usize,
    ) -> Result<T, ApiError> {
        Ok(json::decode(&self.call_filtered((verb, path, body), shape, capacity).await?)?)
    }

    /// As [`Client::call`], but returns the JSON that the filter kept.
    pub fn call_filtered<'a>(
        &'a mut self,
        (verb, path, body): (Verb, &'a str, &'a [u8]),
        shape: Shape<'a>,
        capacity: usize,
    ) -> Pending<'a, Vec<u8>> {
        Box::pin(async move {
            let mut kept = vec![0; capacity];
            let mut filter = Filter::new(shape, &mut kept).skipping(self.reads_untrusted_objects);
            self.fetch(verb, path, body, &mut filter).await?;
            let length = filter.finish()?.len();
            kept.truncate(length);
            Ok(kept)
        })
    }

    /// Sends a request, and passes its reply through `filter`.
    pub async fn fetch(
        &mut self,
        verb: Verb,
        path: &str,
        body: &[u8],
        filter: &mut Filter<'_>,
    ) -> Result<(), ApiError> {
        self.send(verb, path, body).await?.read_into(filter).await
    }

    /// Gets a body of at most `limit` bytes, unparsed.
    pub async fn get_bytes(&mut self, path: &str, limit: usize) -> Result<Vec<u8>, ApiError> {
        let mut reply = self.send(Verb::Get, path, &[]).await?;
        let mut bytes = Vec::new();
        reply.bytes_left = limit;
        let mut collect = |piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok(())
        };
        reply.finish(&mut collect).await?;
        Ok(bytes)
    }

    /// Sends a request, and returns the reply with its body unread. Any status but 2xx is an error.
    pub fn send<'a: 'b, 'b>(
        &'a mut self,
        verb: Verb,
        path: &'b str,
        body: &'b [u8],
    ) -> Pending<'b, Reply<'a>> {
        Box::pin(async move {
            if let Some(unwanted) =
                self.unanswered.filter(|it| *it != (verb, path) && self.connection.is_some())
                && let Ok(reply) = self.send(unwanted.0, unwanted.1, &[]).await
            {
                let _ = reply.finish(&mut |_| Ok(())).await;
            }
            let (mut request, method) = (self.request(verb, path, body), verb.method());
            let ahead = self.send_ahead.take_if(|_| self.unanswered.is_none());
            if let Some((verb, path)) = ahead {
                request = Zeroizing::new([&request[..], &self.request(verb, path, &[])].concat());
            }
            let exchanged = self.exchange(&request).await;
            self.unanswered = ahead;
            if !matches!(
                exchanged,
                Err(ApiError::Dial(_)) | Ok((_, Head { start: StatusLine { code: ..500, .. }, .. }))
            ) {
                self.dialer.prefer_another_address();
            }
            let (mut connection, head) = exchanged?;
            let (code, framing) = (head.start.code, head.framing(method)?);
            log::debug!("{method} {}{path}: {code}", self.endpoint.server);
            connection.note_reply(&head);
            connection.reader.begin_body(framing);
            let is_success = (200..300).contains(&code);
            // After a failure, a balancer gets the chance to pick another server.
            let is_reusable = head.keeps_alive()
                && framing != Framing::UntilClose
                && (is_success || matches!(code, 403 | 404 | 409));
            let is_json =
                head.fields.get("content-type").is_some_and(|kind| kind.starts_with("application/json"));
            let bytes_left = if self.reads_untrusted_objects {
                limits::controller::REPLY_BYTES
            } else {
                limits::REPLY_BYTES
            };
            let reply = Reply {
                is_json,
                connection,
                return_to: is_reusable.then_some(&mut self.connection),
                bytes_left,
            };
            if is_success {
                return Ok(reply);
            }
            let retry_after =
                head.fields.get("retry-after").and_then(|text| text.parse().ok()).map(Duration::from_secs);
            // A failure's body need not be JSON. The status line's reason then serves as the message.
            let status = reply.failure_message().await;
            let mut message =
                status.unwrap_or_else(|| head.start.reason.chars().take(limits::MESSAGE_BYTES).collect());
            if let Some(token) = &self.credential.token {
                message = message.replace(token.expose(), "<token>");
            }
            Err(ApiError::Status { code, message, retry_after })
        })
    }

    /// Sends `request` on the kept connection, or else on the spare one or a new one.
    ///
    /// It is sent again if the kept connection dies or is silent, perhaps after the server has acted on it. So a write must be
    /// idempotent, name what it creates, or have a precondition, and a 409 may be caused by its own first copy.
    /// [`Client::create`], [`Client::patch`] and [`Client::delete`] allow for that.
    async fn exchange(&mut self, request: &[u8]) -> Result<(Connection, Head<StatusLine>), ApiError> {
        self.was_resent = false;
        let was_sent = self.unanswered.take().is_some() && self.connection.is_some();
        let spare = || self.dialer.spare.take(&self.endpoint, self.credential.pair.as_ref());
        if let Some(mut kept) = self.connection.take().or_else(spare)
            && (was_sent || kept.is_reusable().await)
        {
            // A NAT may have forgotten an idle connection, and a gateway may ignore a request that was sent ahead.
            let may_be_lost = was_sent || kept.has_been_idle();
            let timeout = if may_be_lost { limits::KEPT_CONNECTION_TIMEOUT } else { limits::REQUEST_TIMEOUT };
            match round_trip(&mut kept, timeout, if was_sent { &[] } else { request }).await {
                Err(ApiError::Http(HttpError::Closed | HttpError::Io(_))) => self.was_resent = true,
                Err(ApiError::Silence(_)) if may_be_lost => self.was_resent = true,
                result => return result.map(|head| (kept, head)),
            }
        }
        let mut connection =
            Box::pin(self.dialer.dial(&self.endpoint, self.credential.pair.as_ref())).await?;
        round_trip(&mut connection, limits::REQUEST_TIMEOUT, request).await.map(|head| (connection, head))
    }

    fn request(&self, verb: Verb, path: &str, body: &[u8]) -> Zeroizing<Vec<u8>> {
        let server = &self.endpoint.server;
        let mut head =
            format!("{} {}{path} HTTP/1.1\r\nHost: {}\r\n", verb.method(), server.prefix(), server.address);
        if verb.has_user_agent() {
            head += concat!("User-Agent: keylet/", env!("CARGO_PKG_VERSION"), "\r\n");
        }
        head.extend(["Accept: ", verb.accept(), "\r\n"]);
        head += &self.impersonation;
        if let Some(kind) = verb.content_type() {
            head += &format!("Content-Type: application/{kind}\r\nContent-Length: {}\r\n", body.len());
        }
        let authorization =
            self.credential.token.iter().flat_map(|token| ["Authorization: Bearer ", token.expose(), "\r\n"]);
        let parts =
            [head.as_str()].into_iter().chain(authorization).chain(["\r\n"]).map(str::as_bytes).chain([body]);
        Zeroizing::new(parts.collect::<Vec<_>>().concat())
    }
}

impl Reply<'_> {
    /// The meter of the reply's connection.
    pub fn meter(&self) -> Meter {
        self.connection.reader.stream.meter.clone()
    }

    /// Feeds `filter` until it has one whole value, or the body ends. This has no deadline.
    pub async fn next_value(&mut self, filter: &mut Filter<'_>) -> Result<(), ApiError> {
        while !filter.is_complete() && self.take(&mut |piece| filter.feed(piece)).await? {}
        Ok(())
    }

    /// Feeds `filter` the whole body, which must be one JSON value.
    pub async fn read_into(mut self, filter: &mut Filter<'_>) -> Result<(), ApiError> {
        let stalled = self.connection.stalled(limits::REQUEST_TIMEOUT);
        in_time(self.next_value(filter), stalled).await?;
        self.finish(&mut |rest| rest.trim_ascii().is_empty().then_some(()).ok_or(JsonError::Malformed)).await
    }

    /// Reads the rest of the body, and keeps the connection for the next request.
    pub async fn finish(
        mut self,
        sink: &mut dyn FnMut(&[u8]) -> Result<(), JsonError>,
    ) -> Result<(), ApiError> {
        let stalled = self.connection.stalled(limits::REQUEST_TIMEOUT);
        let read = async {
            while self.take(&mut |piece| sink(piece).map(|()| piece.len())).await? {}
            Ok(())
        };
        in_time(read, stalled).await?;
        if let Some(return_to) = self.return_to {
            *return_to = Some(self.connection);
        }
        Ok(())
    }

    async fn failure_message(self) -> Option<String> {
        // An escape takes up to six bytes for one.
        let mut kept = vec![0; 6 * limits::MESSAGE_BYTES + 16];
        let mut filter = Filter::new(Shape::Members(&[("message", Shape::ShortText)]), &mut kept);
        self.read_into(&mut filter).await.ok()?;
        Some(filter.decode::<Status>().ok()?.message.to_string()).filter(|message| !message.is_empty())
    }

    /// Offers the next piece to `sink`, which says how much it took. `false` at the end of the body.
    pub(super) async fn take(
        &mut self,
        sink: &mut dyn FnMut(&[u8]) -> Result<usize, JsonError>,
    ) -> Result<bool, ApiError> {
        let piece = self.connection.reader.body().await?;
        if piece.is_empty() {
            return Ok(false);
        }
        let taken = sink(piece)?;
        self.bytes_left = self.bytes_left.checked_sub(taken).ok_or(JsonError::TooLarge)?;
        self.connection.reader.consume(taken);
        // A fast sender must not keep the event loop to itself.
        smol::future::yield_now().await;
        Ok(true)
    }
}

async fn round_trip(
    connection: &mut Connection,
    timeout: Duration,
    request: &[u8],
) -> Result<Head<StatusLine>, ApiError> {
    let stalled = connection.stalled(timeout);
    let exchange = async {
        connection.reader.stream.send(request).await.map_err(HttpError::Io)?;
        Ok(connection.reader.response().await?)
    };
    in_time(exchange, stalled).await
}

/// The result of `work`, unless `stalled` ends first with the time that has been waited.
pub(super) async fn in_time<T>(
    work: impl Future<Output = Result<T, ApiError>>,
    stalled: impl Future<Output = Duration>,
) -> Result<T, ApiError> {
    work.or(async { Err(ApiError::Silence(stalled.await)) }).await
}
