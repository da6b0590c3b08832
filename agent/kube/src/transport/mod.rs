//! Dialling, TLS, HTTP/1.1 and bounded JSON. Nothing here knows a Kubernetes resource.

mod dial;
mod endpoint;
mod environment;
pub mod http;
mod roots;
mod stream;
mod tls;
mod tunnel;
pub mod url;

pub use dial::{Connection, DialError, Dialer, ResolvedRoute, Stage, proxy_for, way_to};
pub use endpoint::{Endpoint, Trust};
pub use environment::ProxyVariables;
pub use stream::Stream;
pub use tls::VerifyError;
