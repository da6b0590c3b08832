//! What tests keylet's logic without a cluster: a model disk, a simulation, and checks of the parsers.

pub mod disk;
pub mod fixtures;
pub mod hostile;
pub mod simulation;
