//! What the rollout of a new CA and the rotation of the signing key have in common.

pub mod readiness;
pub mod roster;
pub mod stored;
