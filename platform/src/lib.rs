//! The Linux system interfaces that keylet uses. Nothing here knows about Kubernetes.
//!
//! ```text
//! files       disk            durable, atomic writes and directory locks
//!             deadline_disk   the same, without hanging on a pipe or a dead mount
//!             watch           change notifications for paths (inotify)
//! network     addresses       this machine's IP addresses
//!             netlink         notifications of new links, addresses and routes
//!             socket          Unix sockets, the user at the other end, TCP options
//! process     account         users, groups and dropping root
//!             child           other programs, run with a time limit
//!             process         signals and the command line
//!             reserve         file descriptors that are kept for renewal
//!             systemd         readiness, status and the watchdog
//!             thread          calls that may block
//! machine     clock           the boot and wall clocks, and timers on them
//!             machine         serial numbers, host name and system information
//!             tpm             keys in a TPM 2.0
//! ```
//!
//! The API is internal to keylet and may change in any release.

pub mod account;
pub mod addresses;
pub mod child;
pub mod clock;
pub mod deadline_disk;
pub mod disk;
pub mod machine;
pub mod netlink;
pub mod process;
pub mod reserve;
pub mod socket;
pub mod systemd;
pub mod thread;
pub mod tpm;
mod volatile;
pub mod watch;
