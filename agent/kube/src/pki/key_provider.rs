//! Where private keys are made and used.

use super::{PkiError, PrivateKey};

/// Makes the box's private keys.
pub trait KeyProvider: Send + Sync {
    /// Makes an ECDSA key on P-256. This may block.
    fn generate(&self) -> Result<PrivateKey, PkiError>;
}

/// Keys that are made in memory and stored as PEM files.
pub struct FileKeys;

impl KeyProvider for FileKeys {
    fn generate(&self) -> Result<PrivateKey, PkiError> {
        PrivateKey::generate()
    }
}
