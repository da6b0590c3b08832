//! keylet's cluster commands and controllers: all that runs with an administrator's or the controller's credential.
//!
//! The binary's `cli::admin` parses the command lines and prints the results. A module uses only those below it:
//!
//! | Module | What it holds |
//! |---|---|
//! | [`controller`] | `keylet controller`: the approver, the bootstrap signer, the token cleaner, `signingkey`, and its metrics |
//! | [`check`] | `keylet cluster check`: which guarantees hold on this cluster |
//! | [`init`] | `keylet cluster init`, and the RBAC that it applies |
//! | [`signing_key`] | `keylet signing-key`: rotating the service-account signing key |
//! | [`trust`] | `keylet trust`: changing the cluster's CA |
//! | [`endpoint`] | `keylet endpoint`: changing the API server's address |
//! | [`tokens`] | `keylet token`: tokens to join with, and the fleet's recovery token |
//! | [`rollout`] | What `signing_key`, `trust` and `endpoint` share, such as the roster of API servers |
//! | [`fleet`] | `keylet fleet`: the inventory, and listing, rotating, retiring and forgetting boxes |
//! | [`prometheus`] | Prometheus' text format |
//! | [`reconciler`] | The caches and the retry loop that every controller is built from |
//! | [`distribution`] | Whether the cluster is k3s, RKE2, k0s or another |
//! | [`api`] | Typed API objects that a box never uses, one file for each |
//! | `client`, `names` | [`AdminClient`] and [`AdminError`]; [`abbreviate`] |
//!
//! A new command is a module with functions that take an [`AdminClient`], and a file in `cli::admin` that
//! calls them through [`AdminClient::run`]. A new controller is a file in [`controller`].

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod api;
pub mod check;
mod client;
pub mod controller;
pub mod distribution;
pub mod endpoint;
pub mod fleet;
pub mod init;
mod names;
pub mod prometheus;
pub mod reconciler;
pub mod rollout;
pub mod signing_key;
pub mod tokens;
pub mod trust;

pub use client::{AdminClient, AdminError, explain};
pub use names::abbreviate;
