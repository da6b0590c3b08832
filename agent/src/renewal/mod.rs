//! Getting and renewing one certificate: this performs the actions that the core's `Lifecycle` decides on.
//!
//! [`CertificateManager`] asks the lifecycle for the next action and hands its outcome back. `action` performs
//! one action, `failover` sends its request to each server in turn, and `problems` words what went wrong.

mod action;
mod async_store;
mod certificate_manager;
mod config;
mod failover;
pub mod problems;

pub use self::async_store::AsyncStore;
pub use self::certificate_manager::CertificateManager;
pub use self::config::{CurrentIdentity, FallbackCredential, ManagerConfig};
