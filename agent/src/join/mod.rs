//! The first half of `keylet join`: finding out, safely, which CAs the cluster has.
//!
//! The second half, requesting the certificate, needs the store and is in `manager::join`.

mod discovery;
mod portal;
mod retry;

pub use self::discovery::{TrustProof, discover, fetch_discovery_file};
pub use self::portal::unless_portal;
pub use self::retry::{AttemptError, retry_with_progress};
