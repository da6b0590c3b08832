//! keylet's decisions, as pure code: when to renew, retry, fall back or give up, and which proxy to use.
//!
//! Nothing here does I/O or reads a clock. Time comes in as a value and results come in as events, so a test
//! can run years of a box's life. The code that performs the decisions is called the *driver*. The API is
//! internal to keylet and may change in any release.
//!
//! ```text
//! lifecycle          the state machine of one certificate: start here
//! ├─ protocol        the actions that it asks of its driver, and their outcomes
//! ├─ request         the steps of one CSR (private)
//! ├─ credentials     which credential authenticates that CSR
//! └─ schedule        when a certificate is due for renewal
//!
//! cluster_time       the box's estimate of the cluster's clock
//! reporting          when to send a check-in, a heartbeat or an Event
//! max_lifetime       how long a certificate to ask for
//! key_rollout        when a new CA or signing key may be put to use
//! route              which proxy a connection takes
//!
//! time, backoff, address_range, limits          shared by the modules above
//! ```

#![cfg_attr(not(test), no_std)]

pub mod address_range;
pub mod backoff;
pub mod cluster_time;
pub mod credentials;
pub mod key_rollout;
pub mod lifecycle;
pub mod limits;
pub mod max_lifetime;
pub mod protocol;
pub mod reporting;
mod request;
pub mod route;
pub mod schedule;
pub mod time;
