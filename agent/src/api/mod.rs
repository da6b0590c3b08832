//! The Kubernetes API: a client, and one file for each resource.

mod client;
pub mod cluster_info;
pub mod csr;
mod error;

pub use client::Client;
pub use error::ApiError;
