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
