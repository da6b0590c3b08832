//! The Kubernetes API: a client, and one module for each resource.

pub mod access_review;
mod client;
pub mod cluster_info;
pub mod csr;
pub mod endpoints;
mod error;
pub mod event;
pub mod lease;
pub mod links;
pub mod list_watch;
mod new_csr;
pub mod node;
pub mod object;
pub mod record;
pub mod recovery_token;
pub mod token_request;
mod verb;
pub mod volume;
mod write;

pub use client::{Client, Filtered, FixedGet, Ignored, Pending};
pub use error::{ApiError, UNRETIRE};
pub use object::{ObjectMeta, PartialObjectMetadata};
pub use verb::Verb;
