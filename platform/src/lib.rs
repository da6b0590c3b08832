//! What keylet needs of Linux. Nothing here knows Kubernetes.
//!
//! The API is internal to keylet and may change in any release.

pub mod account;
pub mod addresses;
pub mod clock;
pub mod disk;
pub mod machine;
pub mod netlink;
pub mod process;
pub mod socket;
pub mod systemd;
pub mod watch;
