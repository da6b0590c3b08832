//! Connections to servers: TCP, proxies, TLS and HTTP/1.1. Nothing here knows a Kubernetes resource.

mod connect;
mod dial;
mod endpoint;
mod environment;
mod error;
pub mod http;
mod roots;
mod route;
mod stream;
mod tls;
mod tunnel;
pub mod url;

pub use connect::dial_loopback;
pub use dial::{Connecting, Connection, Connector, Dialer};
pub use endpoint::{ClusterMatch, Endpoint, Trust};
pub use environment::ProxyVariables;
pub use error::{DialError, DialStage};
pub use route::{ResolvedRoute, proxy_for, route_to};
pub use stream::Stream;
pub use tls::{Peer, VerifyError};
