//! The Kubernetes API: a client, and one file for each resource.

pub mod access_review;
pub mod approval;
pub mod bootstrap_token;
mod client;
pub mod cluster_info;
pub mod csr;
mod error;
pub mod event;
pub mod lease;
pub mod list_watch;
pub mod node;
pub mod object;
pub mod rbac;
pub mod registry;
pub mod token_request;

pub use client::{Client, Filtered, Ignored, Verb};
pub use error::ApiError;
pub use object::ObjectMeta;
