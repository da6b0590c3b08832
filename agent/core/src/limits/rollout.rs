//! The limits of rolling out a CA or a signing key.

use core::time::Duration;

use super::{KIB, seconds};

/// A check-in names every CA that its box trusts, and has to fit in `MESSAGE_BYTES`.
pub const CAS: usize = 16;
/// Each is asked in turn, and one that is down takes a timeout.
pub const API_SERVERS: usize = 32;
/// What is kept of a bundle of CAs or keys, or of a key set: over two hundred RSA keys.
pub const BUNDLE_BYTES: usize = 192 * KIB;
/// A box's idea of the cluster's time comes from `Date` headers, and may be this far behind.
pub const REPORT_SLACK_SECONDS: i64 = 2;
/// A command starts over this often when somebody else changes an object under it.
pub const CONFLICT_ATTEMPTS: u32 = 8;
/// How soon a command that waits looks again at first...
pub const LOOK_FIRST: Duration = seconds(1);
/// ...and at last: each look lists the whole fleet.
pub const LOOK_MAX: Duration = seconds(10);
/// No watch tells of a key set, so the controller asks this often while a key waits for promotion.
pub const KEY_SET_POLL: Duration = seconds(2);
/// The shortest life that Kubernetes grants a token, for the one that shows what a server signs with.
pub const PROBE_TOKEN_SECONDS: i64 = 600;
/// Names in one warning; the rest are counted.
pub const NAMES_SHOWN: usize = 10;
