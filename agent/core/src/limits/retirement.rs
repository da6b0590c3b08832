//! The capacities and intervals of `keylet fleet retire`.

use core::time::Duration;

use super::{KIB, seconds};

/// The most that the names take in one CEL expression, which may have 100,000 characters in all.
pub const LIST_BYTES: usize = 99_000;
/// The most that the names take in one admission policy. etcd stores 1.5 MiB at most.
pub const POLICY_BYTES: usize = 960 * KIB;
/// How long the API server is given to start enforcing a policy. It looks for changes once a second.
pub const ENFORCEMENT_TIMEOUT: Duration = seconds(30);
/// The longest wait between two tests of whether it has.
pub const ENFORCEMENT_POLL_MAX: Duration = seconds(1);
/// The longest wait before a policy is written again that another command changed at the same moment.
pub const CONFLICT_RETRY_MAX: Duration = seconds(4);
/// How long is spent on denying a retired box's pending CSRs, of which it may have made any number.
pub const DENIAL_TIMEOUT: Duration = seconds(20);
