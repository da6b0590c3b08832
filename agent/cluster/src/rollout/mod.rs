//! What the rollouts of a new CA (`keylet trust`), signing key (`keylet signing-key`) or address (`keylet endpoint`) share.
//!
//! All follow one rule, [`keylet_core::key_rollout`]: a step is safe only when every box or API server that it
//! affects has been seen to be ready.

pub mod boxes;
pub mod command;
pub mod readiness;
pub mod roster;
pub mod stored;
pub mod verdict;
