//! Support for testing keylet without a cluster: an in-memory disk, a simulation, and property checks of the parsers.

pub mod disk;
pub mod fixtures;
pub mod hostile;
pub mod simulation;
