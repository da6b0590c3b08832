//! The first half of a join: finding out, safely, which CA the cluster has.

mod discovery;
mod patience;

pub use discovery::{Anchor, discover, fetch_discovery_file};
pub use patience::{AttemptError, patiently};
