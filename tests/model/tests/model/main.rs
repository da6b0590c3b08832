//! The tests that need no cluster: the store on a model disk, the core in virtual time, the parsers.

mod crashes;
mod damage;
mod hostile;
mod lifecycle;
mod rollback;
mod store_helpers;
