//! The Kubernetes API: a client, and one module for each resource.

pub mod access_review;
mod client;
pub mod cluster_info;
pub mod csr;
mod error;
pub mod event;
pub mod lease;
pub mod list_watch;
pub mod node;
pub mod object;
pub mod record;
pub mod recovery_token;
pub mod token_request;
mod write;

pub use client::{Client, Filtered, Ignored, Pending, Verb};
pub use error::{ApiError, UNRETIRE};
pub use object::{ObjectMeta, PartialObjectMetadata};
