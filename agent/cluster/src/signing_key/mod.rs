//! `keylet signing-key`: replaces the key that signs service-account tokens, without ending any token.
//!
//! 1. [`rotate`] asks for a new key.
//! 2. The `signingkey` controller ([`Rotator`]) makes the key and publishes its public half.
//! 3. [`sync`], on each control-plane host, adds that to the API server's key file and restarts the server.
//! 4. Once every server accepts the key, the controller promotes it, and [`sync`] has each server, and the
//!    controller manager, sign with it.
//! 5. [`prune`] later drops the old public keys.

mod change;
mod files;
mod manager;
mod prune;
mod public_key;
mod readiness;
mod restart;
mod rotate;
mod rotator;
mod server;
mod state;
mod status;
mod sync;

pub use prune::prune;
pub use rotate::rotate;
pub use rotator::Rotator;
pub use status::{KeyStatus, ServerStatus, SigningKeyStatus, status};
pub use sync::{SyncOptions, sync};
