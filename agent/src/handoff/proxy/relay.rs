//! Copying bytes from one connection to another, a buffer at a time.

use std::io::{self, ErrorKind, Write};

use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::transport::Stream;
use keylet_kube::transport::http::{HttpError, Reader};
use smol::future::{self, FutureExt};
use smol::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Writes `bytes`, and fails if the peer does not read them in time.
pub async fn send(stream: &mut Stream, bytes: &[u8]) -> Result<(), HttpError> {
    let sent = with_timeout(limits::PROXY_CLIENT_IDLE, stream.send(bytes)).await;
    sent.unwrap_or_else(|| Err(ErrorKind::TimedOut.into())).map_err(HttpError::Io)
}

/// Appends a piece of a body to `out`, as a chunk if `is_chunked`.
pub fn append(out: &mut Vec<u8>, piece: &[u8], is_chunked: bool) {
    if is_chunked && !piece.is_empty() {
        // Writing to a vector cannot fail.
        let _ = write!(out, "{:x}\r\n", piece.len());
        out.extend_from_slice(piece);
        out.extend_from_slice(b"\r\n");
    } else {
        out.extend_from_slice(piece);
    }
}

/// Sends `out` and then the rest of the body in `from`. A watch may be silent for any time.
pub async fn body(
    from: &mut Reader<Stream>,
    to: &mut Reader<Stream>,
    mut out: Vec<u8>,
    is_chunked: bool,
) -> Result<(), HttpError> {
    loop {
        // Whatever has arrived is sent in one write, and nothing stays buffered while waiting for more.
        let ready = future::poll_once(async { from.body().await.map(<[u8]>::len) }).await;
        if ready.is_none() || out.len() >= limits::HTTP_BUFFER_BYTES {
            send(&mut to.stream, &out).await?;
            out.clear();
            future::yield_now().await;
        }
        let length = match ready {
            Some(length) => length,
            None => async { from.body().await.map(<[u8]>::len) }.or(disconnected(to)).await,
        };
        let length = match length {
            Ok(length) => length,
            // The bytes from before the error are still sent. The receiver sees that the body is incomplete.
            Err(error) => return send(&mut to.stream, &out).await.and(Err(error)),
        };
        if length == 0 {
            out.extend_from_slice(if is_chunked { b"0\r\n\r\n" } else { b"" });
            return send(&mut to.stream, &out).await;
        }
        append(&mut out, &from.waiting()[..length], is_chunked);
        from.consume(length);
    }
}

/// Fails once `peer` has disconnected. What it sends meanwhile stays in its buffer.
async fn disconnected<T>(peer: &mut Reader<Stream>) -> Result<T, HttpError> {
    loop {
        match peer.fill().await {
            Ok(true) => {}
            Ok(false) => break,
            Err(HttpError::HeadTooLarge) => future::pending().await,
            Err(error) => return Err(error),
        }
    }
    smol::Timer::after(limits::PROXY_HANG_UP).await;
    Err(HttpError::Closed)
}

/// Joins two connections after an upgrade, until the server ends its side.
pub async fn splice(client: &mut Reader<Stream>, server: &mut Reader<Stream>) -> io::Result<()> {
    let (early_up, early_down) = (client.waiting().to_vec(), server.waiting().to_vec());
    let (from_client, to_client) = smol::io::split(&mut client.stream.io);
    let (from_server, to_server) = smol::io::split(&mut server.stream.io);
    let up = async {
        copy_and_close(early_up.chain(from_client), to_server).await?;
        // A client may end its side and go on reading.
        smol::Timer::after(limits::PROXY_CLIENT_IDLE).await;
        Ok(())
    };
    up.or(copy_and_close(early_down.chain(from_server), to_client)).await
}

async fn copy_and_close(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; limits::HTTP_BUFFER_BYTES];
    while let count @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..count]).await?;
        to.flush().await?;
        future::yield_now().await;
    }
    to.close().await
}
