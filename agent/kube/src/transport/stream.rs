//! One type for every kind of connection, so that the code above it is compiled once.

use std::io;

use smol::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Anything that can be both read and written asynchronously.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

/// A byte stream of any kind: TCP, TLS, or a tunnel through a proxy.
pub struct Stream(pub Box<dyn Duplex>);

impl Stream {
    pub fn new(inner: impl Duplex + 'static) -> Self {
        Self(Box::new(inner))
    }

    /// Writes all of `bytes`, and flushes them.
    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await?;
        self.0.flush().await
    }
}

impl embedded_io::ErrorType for Stream {
    type Error = io::Error;
}

impl embedded_io_async::Read for Stream {
    async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).await
    }
}
