//! The limits of `keylet cluster check`.

use core::time::Duration;

use super::seconds;

/// The most tokens, or retired boxes, that one check tries.
pub const SAMPLES: usize = 32;
/// The most names that one finding lists.
pub const NAMES_SHOWN: usize = 5;
/// The wait before tokens that were refused are tried once more.
pub const SECOND_TRY: Duration = seconds(1);
/// How long a CSR may wait for the approver or the signer. A burst of 300 was measured to take 28 s.
pub const CSR_OVERDUE_SECONDS: i64 = 30;
