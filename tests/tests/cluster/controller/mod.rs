//! `cluster init`, `token`, `controller`, and retiring.
