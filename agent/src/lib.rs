//! keylet gives a small Linux box a Kubernetes identity and keeps it valid.
//!
//! This library exists for keylet's own tests and packaging, and may change in any release. The stable
//! interface is the command line, the files and the JSON that `docs/` describes.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod cli;
mod daemon;
mod doctor;
mod handoff;
mod join;
mod logging;
mod metrics;
mod renewal;
mod reporting;
pub mod settings;
pub mod store;
