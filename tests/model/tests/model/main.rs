//! The tests that need no cluster: the store on a model disk, the core in virtual time, the parsers.

mod boxes;
mod crashes;
mod hostile;
mod lifecycle;
mod recovery;
mod rollback;
