//! Asking a proxy for a tunnel: HTTP CONNECT or SOCKS5. The proxy resolves the name.

use std::net::IpAddr;

use base64::Engine;
use smol::io::AsyncReadExt;
use zeroize::Zeroizing;

use super::Stream;
use super::http::{HttpError, Reader};
use super::url::{Address, ProxyKind, ProxyUrl};

/// Why a proxy did not open a tunnel.
#[derive(Debug, thiserror::Error)]
pub enum TunnelError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Http(#[from] HttpError),
    #[error("it refused the user and password, or needs some")]
    Login,
    #[error("it refused the tunnel with status {0}")]
    Status(u16),
    #[error("it refused the tunnel: {0}")]
    Socks(&'static str),
    #[error("it does not speak SOCKS5")]
    NotSocks,
}

/// Asks the proxy at the other end of `stream` for a tunnel to `target`.
pub async fn open(mut stream: Stream, proxy: &ProxyUrl, target: &Address) -> Result<Stream, TunnelError> {
    if proxy.kind == ProxyKind::Socks5 {
        return socks(&mut stream, proxy, target).await.map(|()| stream);
    }
    let mut request = Zeroizing::new(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"));
    if let Some((user, password)) = proxy.login() {
        let login = base64::prelude::BASE64_STANDARD.encode([user, password].join(&b':'));
        request.extend(["Proxy-Authorization: Basic ", &login, "\r\n"]);
    }
    request.push_str("\r\n");
    stream.send(request.as_bytes()).await?;
    let mut reader = Reader::new(stream);
    match reader.response().await?.start.code {
        // In TLS the client speaks first, so nothing can have come after the head.
        200..300 if reader.is_idle() => Ok(reader.stream),
        200..300 => Err(HttpError::Malformed("it sent data of its own into the tunnel").into()),
        // tinyproxy answers a wrong password with 401.
        401 | 407 => Err(TunnelError::Login),
        code => Err(TunnelError::Status(code)),
    }
}

/// RFC 1928, with the login of RFC 1929.
async fn socks(stream: &mut Stream, proxy: &ProxyUrl, target: &Address) -> Result<(), TunnelError> {
    let counted = |bytes: &[u8]| u8::try_from(bytes.len()).map(|length| [&[length], bytes].concat());
    let login = proxy.login();
    stream.send(if login.is_some() { &[5, 2, 0, 2] } else { &[5, 1, 0] }).await?;
    match (receive(stream).await?, login) {
        ([5, 0], _) => {}
        ([5, 2], Some((user, password))) => {
            let (Ok(user), Ok(password)) = (counted(&user), counted(&password)) else {
                return Err(TunnelError::Login);
            };
            stream.send(&Zeroizing::new([vec![1], user, password].concat())).await?;
            let [_, 0] = receive(stream).await? else { return Err(TunnelError::Login) };
        }
        ([5, _], _) => return Err(TunnelError::Login),
        _ => return Err(TunnelError::NotSocks),
    }
    let (kind, address) = match target.host.ip() {
        Some(IpAddr::V4(address)) => (1, address.octets().to_vec()),
        Some(IpAddr::V6(address)) => (4, address.octets().to_vec()),
        None => (
            3,
            counted(target.host.to_string().as_bytes())
                .map_err(|_| TunnelError::Socks("the name is too long"))?,
        ),
    };
    stream.send(&[&[5, 1, 0, kind], &address[..], &target.port.to_be_bytes()].concat()).await?;
    let bound_length = match receive(stream).await? {
        [5, 0, _, 1] => 4,
        [5, 0, _, 4] => 16,
        [5, 0, _, 3] => usize::from(receive::<1>(stream).await?[0]),
        [5, 2, ..] => return Err(TunnelError::Socks("its rules do not allow it")),
        [5, 3 | 4, ..] => return Err(TunnelError::Socks("it cannot reach the host")),
        [5, 5, ..] => return Err(TunnelError::Socks("the host refused the connection")),
        [5, 1..=255, ..] => return Err(TunnelError::Socks("it failed")),
        _ => return Err(TunnelError::NotSocks),
    };
    Ok(stream.io.read_exact(&mut [0; 257][..bound_length + 2]).await?)
}

async fn receive<const N: usize>(stream: &mut Stream) -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.io.read_exact(&mut bytes).await.map(|()| bytes)
}
