//! What the rollout of a new CA (`keylet trust`) and of a new signing key (`keylet signing-key`) share.
//!
//! Both follow one rule, [`keylet_core::key_rollout`]: a step is safe only when every box or API server that it
//! affects has been seen to be ready.

pub mod command;
pub mod readiness;
pub mod roster;
pub mod stored;
pub mod verdict;
