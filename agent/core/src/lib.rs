//! keylet's decisions: when to renew, retry, fall back or give up, and which way to dial.
//!
//! Nothing here does I/O or reads a clock. Time comes in as a value and results come in as events, so
//! years of a box's life run in a test. The API is internal to keylet and may change in any release.

#![cfg_attr(not(test), no_std)]

pub mod address_range;
pub mod backoff;
pub mod cluster_time;
pub mod credentials;
pub mod lifecycle;
pub mod limits;
pub mod promotion;
pub mod protocol;
pub mod reporting;
mod request;
pub mod route;
pub mod schedule;
pub mod time;
