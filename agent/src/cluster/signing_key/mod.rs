//! Rotating the key that signs service-account tokens.
