//! keylet gives a small Linux box a Kubernetes identity and keeps it valid.
//!
//! This library exists for keylet's own tests and packaging, and may change in any release. The stable
//! interface is the command line, the files and the JSON that `docs/` describes.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod api;
mod blocking;
pub mod calendar;
pub mod cli;
pub mod clock;
mod cluster;
pub mod config;
mod daemon;
mod doctor;
pub mod document;
mod handoff;
mod identity;
mod join;
mod latest;
mod logging;
mod metrics;
pub mod pki;
mod plugin;
mod presence;
pub mod problem;
pub mod secret;
pub mod store;
pub mod text;
pub mod transport;
