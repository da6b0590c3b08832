//! Connections to servers: TCP, proxies, TLS and HTTP/1.1. Nothing here knows a Kubernetes resource.

mod connect;
mod connection;
mod dial;
mod endpoint;
mod environment;
mod error;
pub mod http;
mod known_addresses;
mod lookup;
mod meter;
mod path;
mod roots;
mod route;
mod spare;
mod stream;
mod tls;
mod tunnel;
pub mod url;
mod verify;

pub use connect::dial_loopback;
pub use connection::Connection;
pub use dial::{Connecting, Connector, Dialer, Target};
pub use endpoint::{ClusterMatch, Endpoint, Trust};
pub use environment::ProxyVariables;
pub use error::{DialError, DialStage};
pub use known_addresses::KnownAddresses;
pub use meter::Meter;
pub use route::{ResolvedRoute, has_tls_proxy, proxy_for, route_to};
pub use stream::Stream;
pub use tls::Peer;
pub use verify::VerifyError;
