//! The test rig: real control planes on loopback, boxes that run the real `keylet` binary, and proxies
//! that inject faults between the two. The tests, the demo and the benchmarks share it.
//!
//! ```text
//! the cluster     control_plane (etcd, API server, controller manager), tools (their binaries)
//! the box         device (keylet and its files), sandbox (namespaces), client (programs that use keylet),
//!                 tpm (swtpm and tpm2-tools)
//! in between      link (delay and loss), relay (TCP faults), interceptor (HTTP requests),
//!                 tunnel (CONNECT and SOCKS5)
//! other servers   receiver (webhooks)
//! utilities       clock, http, kubeconfig, listener, pki, process, scratch, tls, wait
//! ```
//!
//! The rig sees keylet only from outside and does not link it. Setting up returns errors that carry a remedy;
//! everything after that panics, as an assertion would. Internal: no stable API.

pub mod broker;
pub mod client;
pub mod clock;
pub mod control_plane;
pub mod device;
pub mod http;
pub mod interceptor;
pub mod kubeconfig;
pub mod link;
pub mod listener;
pub mod manual;
pub mod pki;
pub mod process;
pub mod prometheus;
pub mod receiver;
pub mod relay;
pub mod sandbox;
pub mod scratch;
pub mod supervisor;
pub mod tls;
pub mod tools;
pub mod tpm;
pub mod tunnel;
pub mod wait;

pub use control_plane::{Component, ControlPlane, Options};
pub use device::Device;
pub use interceptor::{Action, Interceptor};
pub use process::Process;
pub use relay::{NetworkFault, Relay};
pub use sandbox::Sandbox;
pub use scratch::Scratch;
pub use tools::{Kubernetes, Version};
