//! Keeping some of this process's file descriptors for the work that matters most.
//!
//! Linux always hands out the lowest free descriptor. Work of a lower [`Priority`] does not start when the next
//! one is near the limit, so the highest numbers stay free.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit};

/// The most descriptors that one priority has more than the next.
const STEP: u64 = 16;

/// How much a piece of work matters when descriptors or threads are short. The first matters most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Renewing the box's certificate.
    Renewal,
    /// Answering a command such as `keylet status`.
    Command,
    /// Any other task of the daemon.
    Task,
    /// Taking on one more client of the proxy. It comes last, so that those already there can be served.
    ProxyClient,
}

/// Fails with `EMFILE` if the descriptors that are left belong to higher priorities.
pub fn check_descriptors(priority: Priority) -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let next = io::stderr().as_fd().try_clone_to_owned()?.as_raw_fd().unsigned_abs();
    let reserved = (limit / 8).min(STEP) * priority as u64;
    if u64::from(next) + reserved < limit { Ok(()) } else { Err(rustix::io::Errno::MFILE.into()) }
}
