//! One client's connection to the proxy, from its first request to its last.

use std::io::Write;
use std::rc::Rc;

use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::transport::Stream;
use keylet_kube::transport::http::{Framing, HttpError, Reader};
use smol::io::AsyncWriteExt;

use super::error_reply::ErrorReply;
use super::relay;
use super::rules::{self, Caller};
use super::upstream::{Request, Response, Upstream};

/// How a client's connection is closed.
enum Close {
    Silently,
    WithReply(ErrorReply),
}

/// Forwards a client's requests until either side ends the connection.
pub async fn serve(stream: Stream, caller: Caller, upstream: Rc<Upstream>) {
    let mut client = Reader::new(stream);
    let end = loop {
        if let Err(end) = serve_one(&mut client, caller, &upstream).await {
            break end;
        }
        smol::future::yield_now().await;
    };
    if let Close::WithReply(reply) = end {
        log::debug!("{} {}", reply.code, reply.message);
        let _ = relay::send(&mut client.stream, &reply.to_bytes()).await;
    }
    // Closing with input unread would reset the connection, and the client would lose the last reply.
    let linger = async {
        client.stream.io.close().await?;
        smol::io::copy(
            smol::io::AsyncReadExt::take(&mut client.stream.io, limits::REPLY_BYTES as u64),
            smol::io::sink(),
        )
        .await
    };
    with_timeout(limits::RETRY_FIRST, linger).await;
}

async fn serve_one(client: &mut Reader<Stream>, caller: Caller, upstream: &Upstream) -> Result<(), Close> {
    rules::check_caller(caller).map_err(Close::WithReply)?;
    let request =
        with_timeout(limits::PROXY_CLIENT_IDLE, receive(client, caller)).await.ok_or(Close::Silently)??;
    let Response { head, mut connection, active } =
        upstream.send(&request, client).await.map_err(Close::WithReply)?;
    let unusable = |cause: &dyn std::fmt::Display| {
        Close::WithReply(ErrorReply::new(502, format_args!("the server's reply cannot be used: {cause}")))
    };
    let mut out = Vec::with_capacity(1024);
    // Writing to a vector cannot fail.
    let _ = write!(out, "HTTP/1.1 {} {}\r\n", head.start.code, head.start.reason);
    rules::copy_fields(&head.fields, false, &mut out);

    if head.start.code == 101 {
        let protocol =
            rules::upgrade(&request.head.fields).ok_or_else(|| unusable(&"it switches protocols unasked"))?;
        let _ = write!(out, "Connection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n");
        relay::send(&mut client.stream, &out).await?;
        let _ = Box::pin(relay::splice(client, &mut connection.reader)).await;
        return Err(Close::Silently);
    }

    let framing = head.framing(&request.head.start.method).map_err(|error| unusable(&error))?;
    let is_chunked = !matches!(framing, Framing::Length(_)) && !request.head.is_http_10;
    // If the server did not read the whole request body, neither connection is at the start of a message.
    let is_body_sent = client.is_body_read();
    let keeps_client = request.head.keeps_alive() && is_body_sent;
    let _ = match (framing, head.fields.get("content-length")) {
        (Framing::Length(_), Some(length)) => write!(out, "Content-Length: {length}\r\n"),
        _ if is_chunked => write!(out, "Transfer-Encoding: chunked\r\n"),
        _ => Ok(()),
    };
    out.extend_from_slice(if keeps_client { b"\r\n" } else { b"Connection: close\r\n\r\n" });
    connection.reader.begin_body(framing);
    relay::body(&mut connection.reader, client, out, is_chunked).await.map_err(|_| Close::Silently)?;
    if head.keeps_alive() && framing != Framing::UntilClose && is_body_sent {
        upstream.return_to_pool(active, connection);
    }
    if keeps_client { Ok(()) } else { Err(Close::Silently) }
}

/// Reads a request, and buffers its body up to a limit so that it can be sent again.
async fn receive(client: &mut Reader<Stream>, caller: Caller) -> Result<Request, Close> {
    let head = client.request().await?;
    let framing = rules::check_request(&head, caller).map_err(Close::WithReply)?;
    client.begin_body(framing);
    if head.fields.lists("expect", "100-continue") && !head.is_http_10 {
        relay::send(&mut client.stream, b"HTTP/1.1 100 Continue\r\n\r\n").await?;
    }
    let mut body = Vec::new();
    loop {
        let piece = client.body().await?;
        let count = piece.len().min(limits::PROXY_REPLAY_BYTES - body.len());
        if count == 0 {
            return Ok(Request { is_complete: piece.is_empty(), head, framing, body });
        }
        body.extend_from_slice(&piece[..count]);
        client.consume(count);
    }
}

impl From<HttpError> for Close {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::HeadTooLarge | HttpError::Malformed(_) => {
                Self::WithReply(ErrorReply::new(400, format_args!("the request cannot be used: {error}")))
            }
            _ => Self::Silently,
        }
    }
}
