//! Rotating the CA and the token-signing key.
