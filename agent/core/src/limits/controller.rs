//! The limits of the controller.

use core::time::Duration;

use super::{KIB, MIB, seconds};

/// Somebody may be waiting for a box to join, and there is only one controller to retry.
pub const RETRY_MAX: Duration = seconds(10);
/// Changes that come within this time are dealt with together.
pub const PASS_GAP: Duration = Duration::from_millis(25);
/// A watch that a balancer dropped silently is noticed after this long.
pub const WATCH_SPAN: Duration = seconds(55);
/// What is kept of one page of a list. A page that is larger is asked for again in parts.
pub const PAGE_BYTES: usize = 256 * KIB;
/// A ConfigMap holds 1 MiB, and JSON adds quotes and escapes.
pub const CONFIG_MAP_BYTES: usize = 2 * MIB;
/// Objects in one mirror: twice the largest fleet that is measured. More wait until there is room.
pub const MIRROR_ENTRIES: usize = 10_000;
/// Kubernetes' own limit for most names. A CSR may have a longer one, and is then left alone.
pub const NAME_BYTES: usize = 253;
/// How often a command starts over when somebody else has written first.
pub const ATTEMPTS: usize = 8;
/// How far the time in a recovery proof may be from that of its CSR. Boxes take it from the cluster.
pub const PROOF_SKEW: Duration = seconds(900);
/// A signature is neither added nor removed this close to its token's end: another signer's clock differs.
pub const EXPIRY_TRUCE: Duration = seconds(2);
/// Timers miss a step of the clock, so nothing that is due at a time of day sleeps longer than this.
pub const SLEEP_MAX: Duration = seconds(60);
/// How often it is checked that the stock approver would not answer keylet's tokens.
pub const CONFINEMENT_CHECK: Duration = seconds(300);
/// A server of the roster that is silent holds every request up for a timeout, so it is not asked more often.
pub const ROSTER_RETRY: Duration = seconds(60);
