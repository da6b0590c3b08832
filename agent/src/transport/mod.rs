//! Dialling, TLS, HTTP/1.1 and bounded JSON. Nothing here knows a Kubernetes resource.

mod endpoint;
pub mod http;
pub mod json;
pub mod url;

pub use endpoint::{Endpoint, Trust};
