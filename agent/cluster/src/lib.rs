//! What an administrator does to a cluster, with a kubeconfig of their own.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod client;
pub mod controller;
pub mod fleet;
pub mod init;
pub mod rollout;
pub mod signing_key;
pub mod tokens;
pub mod trust;

pub use client::{AdminClient, AdminError, explain};
