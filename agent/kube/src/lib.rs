//! A small Kubernetes client. The API is internal to keylet and may change in any release.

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
pub mod text;
pub mod transport;
pub mod warnings;
pub mod yaml;
