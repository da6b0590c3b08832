//! One client of the proxy, from its first request to its last.

use std::io::Write;
use std::rc::Rc;

use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::transport::Stream;
use keylet_kube::transport::http::{Framing, HttpError, Reader};
use smol::io::AsyncWriteExt;

use super::relay;
use super::rules::{self, Caller, Refusal};
use super::upstream::{Answer, Request, Upstream};

/// Why a session ends.
enum End {
    Quietly,
    With(Refusal),
}

pub async fn serve(stream: Stream, caller: Caller, upstream: Rc<Upstream>) {
    let mut client = Reader::new(stream);
    let end = loop {
        if let Err(end) = serve_one(&mut client, caller, &upstream).await {
            break end;
        }
        smol::future::yield_now().await;
    };
    if let End::With(refusal) = end {
        log::debug!("{} {}", refusal.code, refusal.message);
        let _ = relay::send(&mut client.stream, &refusal.to_bytes()).await;
    }
    // Closing with input unread would reset the connection, and the client would lose the last reply.
    let linger = async {
        client.stream.0.close().await?;
        smol::io::copy(
            smol::io::AsyncReadExt::take(&mut client.stream.0, limits::REPLY_BYTES as u64),
            smol::io::sink(),
        )
        .await
    };
    with_timeout(limits::RETRY_FIRST, linger).await;
}

async fn serve_one(client: &mut Reader<Stream>, caller: Caller, upstream: &Upstream) -> Result<(), End> {
    rules::admit_caller(caller).map_err(End::With)?;
    let request =
        with_timeout(limits::PROXY_CLIENT_IDLE, receive(client, caller)).await.ok_or(End::Quietly)??;
    let Answer { head, mut connection, grant } = upstream.send(&request, client).await.map_err(End::With)?;
    let unusable = |cause: &dyn std::fmt::Display| {
        End::With(Refusal::new(502, format_args!("the server's reply cannot be used: {cause}")))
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
        return Err(End::Quietly);
    }

    let framing = head.framing(&request.head.start.method).map_err(|error| unusable(&error))?;
    let is_chunked = !matches!(framing, Framing::Length(_)) && !request.head.is_http_10;
    // After a body that the server did not take to its end, neither connection is at the start of a message.
    let was_taken = client.is_body_read();
    let keeps_client = request.head.keeps_alive() && was_taken;
    let _ = match (framing, head.fields.get("content-length")) {
        (Framing::Length(_), Some(length)) => write!(out, "Content-Length: {length}\r\n"),
        _ if is_chunked => write!(out, "Transfer-Encoding: chunked\r\n"),
        _ => Ok(()),
    };
    out.extend_from_slice(if keeps_client { b"\r\n" } else { b"Connection: close\r\n\r\n" });
    connection.reader.begin_body(framing);
    relay::body(&mut connection.reader, client, out, is_chunked).await.map_err(|_| End::Quietly)?;
    if head.keeps_alive() && framing != Framing::UntilClose && was_taken {
        upstream.give_back(grant, connection);
    }
    if keeps_client { Ok(()) } else { Err(End::Quietly) }
}

/// Reads a request, with as much of its body as may be held.
async fn receive(client: &mut Reader<Stream>, caller: Caller) -> Result<Request, End> {
    let head = client.request().await?;
    let framing = rules::admit(&head, caller).map_err(End::With)?;
    client.begin_body(framing);
    if head.fields.lists("expect", "100-continue") && !head.is_http_10 {
        relay::send(&mut client.stream, b"HTTP/1.1 100 Continue\r\n\r\n").await?;
    }
    let mut body = Vec::new();
    loop {
        let piece = client.body().await?;
        let count = piece.len().min(limits::PROXY_REPLAY_BYTES - body.len());
        if count == 0 {
            return Ok(Request { is_whole: piece.is_empty(), head, framing, body });
        }
        body.extend_from_slice(&piece[..count]);
        client.consume(count);
    }
}

impl From<HttpError> for End {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::HeadTooLarge | HttpError::Malformed(_) => {
                Self::With(Refusal::new(400, format_args!("the request cannot be used: {error}")))
            }
            _ => Self::Quietly,
        }
    }
}
