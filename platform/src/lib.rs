//! The Linux system interfaces that keylet uses. Nothing here knows about Kubernetes.
//!
//! ```text
//! files       disk        durable, atomic writes and directory locks
//!             watch       change notifications for paths (inotify)
//! network     addresses   this machine's IP addresses
//!             netlink     notifications of new links, addresses and routes
//!             socket      Unix sockets, the user at the other end, TCP options
//! process     account     users, groups and dropping root
//!             process     signals, and child programs with a time limit
//!             systemd     readiness, status and the watchdog
//! machine     clock       the boot and wall clocks, and timers on them
//!             machine     serial numbers, host name and system information
//! ```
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
