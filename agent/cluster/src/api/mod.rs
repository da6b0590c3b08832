//! The API objects that only the cluster commands and the controllers use, one file for each.
//!
//! Those that a box uses too are in [`keylet_kube::api`].

pub mod access_review;
pub mod account_token;
pub mod bootstrap_token;
pub mod cluster_info;
pub mod controller_lease;
pub mod csr;
pub mod event;
pub mod grant;
pub mod issued;
pub mod manifest;
pub mod max_lifetime;
pub mod object_grant;
pub mod rbac;
pub mod record;
pub mod secret;
pub mod serving_claim;
pub mod token;
pub mod token_review;
pub mod token_store;

/// The namespace of the controller's ServiceAccount, and of keylet's objects that belong to no one box.
pub const SYSTEM_NAMESPACE: &str = "keylet-system";
