//! When a new key may be used.
