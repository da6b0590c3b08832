//! keylet gives a small Linux box a Kubernetes identity and keeps it valid.
//!
//! This crate is the command line and everything that runs on a box. A module uses only those on lower lines:
//!
//! ```text
//! cli                            parses a command, calls it and prints
//! daemon, doctor                 builds the parts and starts their tasks; tests each step of a renewal
//! reporting, handoff, metrics    read the status: for the cluster, for local programs, for Prometheus
//! manager                        owns the identities, applies the settings and answers commands
//! control                        the socket between a command and the daemon
//! status                         where the identities stand
//! renewal, join, state_dir       perform what the core decides; discover a cluster; lock the state
//! store                          one identity on disk
//! settings                       the configuration file
//! system, progress, logging      the outside world; progress for a waiting person; the log
//! ```
//!
//! The library exists for keylet's own tests and packaging, and may change in any release. The stable
//! interface is the command line, the files and the JSON that `docs/` describes.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod cli;
mod control;
pub mod daemon;
mod doctor;
mod handoff;
mod join;
mod logging;
pub mod manager;
mod metrics;
mod progress;
mod renewal;
mod reporting;
pub mod settings;
mod state_dir;
pub mod status;
pub mod store;
pub mod system;
