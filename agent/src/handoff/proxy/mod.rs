//! The local proxy, which forwards requests to the API server with the box's current credential.

mod error_reply;
mod relay;
mod rules;
mod session;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::rc::Rc;

use async_io::Async;
use keylet_core::limits;
use keylet_kube::credential_source::CredentialSource;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::transport::{Dialer, Stream};
use keylet_kube::warnings::Warnings;
use keylet_platform::disk::{self, RealDisk};
use keylet_platform::reserve::Priority;
use keylet_platform::{account, socket, thread};
use smol::future::FutureExt;
use smol::net::TcpStream;
use smol::net::unix::UnixStream;

use self::rules::Caller;
use self::upstream::Upstream;
use crate::settings::{Listen, LocalProxy};
use crate::system::System;

/// The proxy's listening socket.
pub enum Listener {
    Unix(Async<UnixListener>),
    Tcp { listener: Async<TcpListener>, allow_any_user: bool },
}

/// Runs the proxy. While its address cannot be bound, it warns and retries.
pub async fn run(
    config: LocalProxy,
    credentials: Rc<CredentialSource>,
    system: &System,
    warnings: &Warnings,
) -> Infallible {
    let warning = warnings.register();
    let mut retry = Retry::new(system.clock(), limits::RETRY_FIRST, limits::REREAD_MAX);
    loop {
        let config = config.clone();
        let bound = system.unblock(move || Listener::bind(&config)).await;
        warning.set(bound.as_ref().err().cloned());
        if let Ok(listener) = bound {
            return listener.serve(credentials, system.dialer.clone()).await;
        }
        retry.back_off(None).await;
    }
}

impl Listener {
    pub fn bind(config: &LocalProxy) -> Result<Self, Problem> {
        let bind = || match &config.listen {
            Listen::Unix(path) => {
                let unknown = |name| io::Error::other(format!("there is no group `{name}`"));
                let group = config
                    .group
                    .as_ref()
                    .map(|name| account::group_id(name).ok_or_else(|| unknown(name)))
                    .transpose()?;
                disk::ensure_dir(&RealDisk, disk::parent(path), 0o755)?;
                log::info!("proxy listening on {}", config.listen);
                Ok(Self::Unix(Async::new(socket::listen(path, group)?)?))
            }
            Listen::Loopback(address) => {
                let listener = Async::<TcpListener>::bind(*address)?;
                log::info!("proxy listening on {}", listener.get_ref().local_addr()?);
                Ok(Self::Tcp { listener, allow_any_user: config.allow_any_user })
            }
        };
        bind().map_err(|error: io::Error| {
            Problem::new(
                Reason::ProxyFailed,
                format_args!("cannot listen on {}: {error}", config.listen),
                "choose an address that is free; keylet's user must be able to write a socket's directory, \
                 and be in its group: see /usr/share/doc/keylet/examples/outputs.conf",
            )
        })
    }

    pub async fn serve(self, credentials: Rc<CredentialSource>, dialer: Dialer) -> Infallible {
        let upstream = Rc::new(Upstream::new(credentials, dialer));
        let accept = async || {
            let (stream, caller) = self.accept().await?;
            Ok(session::serve(stream, caller, upstream.clone()).boxed_local())
        };
        super::serve_clients(limits::PROXY_CLIENTS, Priority::ProxyClient, accept)
            .or(upstream.close_idle_connections())
            .await
    }

    /// Returns smol's streams, because they shut down their sending side when closed and a bare `Async` does not.
    async fn accept(&self) -> io::Result<(Stream, Caller)> {
        match self {
            // The socket's permissions have already decided who may connect.
            Self::Unix(listener) => {
                Ok((Stream::new(UnixStream::from(listener.accept().await?.0)), Caller::UnixSocket))
            }
            Self::Tcp { listener, allow_any_user } => {
                let stream = listener.accept().await?.0;
                stream.get_ref().set_nodelay(true)?;
                let duplicate = stream.get_ref().try_clone()?;
                let is_allowed = *allow_any_user
                    || thread::unblock(Priority::Task, move || socket::tcp_peer(&duplicate))
                        .await
                        .is_some_and(|user| user == 0 || user == account::user_id());
                Ok((
                    Stream::new(TcpStream::from(stream)),
                    if is_allowed { Caller::Loopback } else { Caller::ForbiddenUser },
                ))
            }
        }
    }
}
