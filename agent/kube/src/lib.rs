//! A small Kubernetes client. The API is internal to keylet and may change in any release.
//!
//! The modules form layers. Each imports only modules in the rows below its own.
//!
//! ```text
//! credential_source                  the proxy's credential, reloaded when its kubeconfig changes
//! exec_plugin                        running a kubeconfig's credential plugin
//! api, kubeconfig                    the client and one module for each resource; kubeconfig files
//! exec_credential, labels            the ExecCredential object; a Node's labels and taints
//! transport, identity, credential    TCP, proxies, TLS and HTTP; who a box is; a token or certificate
//! pki, jwt, warnings                 keys and certificates; token claims; the problems of side tasks
//! problem                            a failure as a user is shown it
//! yaml                               the YAML that people write
//! json, retry                        typed JSON and the filter for replies; the retry timer
//! calendar, clock, observable,       times as text; clocks and timers; a value that tasks wait on;
//! protobuf, secret, text             the heartbeat's format; text to hide; text encodings and escapes
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod api;
pub mod calendar;
pub mod clock;
pub mod credential;
pub mod credential_source;
pub mod exec_credential;
pub mod exec_plugin;
pub mod identity;
pub mod json;
pub mod jwt;
pub mod kubeconfig;
pub mod labels;
pub mod observable;
pub mod pki;
pub mod problem;
mod protobuf;
pub mod retry;
pub mod secret;
pub mod template;
pub mod text;
pub mod transport;
pub mod warnings;
pub mod yaml;
