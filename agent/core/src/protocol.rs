//! What passes between a [`Lifecycle`](crate::lifecycle::Lifecycle) and its driver.
//!
//! `Why` is the driver's own account of a failure. The core never looks inside: it hands back the one
//! that explains the present state.

use core::time::Duration;

use crate::schedule::Validity;

/// Ties a result to its action, so that a late one is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActionId(pub(crate) u64);

/// The credential that a request carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    Anonymous,
    /// The identity's current certificate.
    Own,
    /// One of the driver's fallback credentials, by position.
    Fallback(usize),
}

/// One whole operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Make a request that needs authentication. For `Anonymous`, any answer is success: it tells the time.
    Check(Auth),
    /// Make a key and store it durably, in place of any earlier pending one.
    NewKey,
    /// Create the pending key's CSR, whose name follows from the key.
    Submit(Auth),
    /// Get that CSR.
    Read(Auth),
    /// Wait until that CSR is no longer as `approved` says, for `span` at most.
    Watch { auth: Auth, approved: bool, span: Duration },
    /// Store the issued certificate durably beside the pending key.
    Stage,
    /// Make a request that needs authentication with the candidate alone, on a full handshake.
    Prove,
    /// Make the candidate the current certificate, durably.
    Promote,
}

impl Action {
    /// A write must run to its end; anything else may be dropped midway.
    pub fn writes(self) -> bool {
        matches!(self, Self::NewKey | Self::Stage | Self::Promote)
    }

    pub fn auth(self) -> Option<Auth> {
        match self {
            Self::Check(auth) | Self::Submit(auth) | Self::Read(auth) | Self::Watch { auth, .. } => {
                Some(auth)
            }
            Self::NewKey | Self::Stage | Self::Prove | Self::Promote => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome<Why> {
    Done,
    /// A check passed, but not at the server or with the CA that the operator now wants.
    DoneElsewhere(Why),
    /// The result of `Submit`, `Read` or `Watch`.
    Csr(CsrState<Why>),
    Failed(Failure, Why),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CsrState<Why> {
    Pending,
    /// Approved, but not signed.
    Approved,
    /// Signed, for the right key and subject.
    Issued(Validity),
    /// Denied, failed, or signed for something else. Nothing more will come of it.
    Refused(Why),
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// No verified server gave an answer that could be read.
    Network,
    Status {
        code: u16,
        retry_after: Option<Duration>,
    },
    /// The credential could not be had, as when an exec plugin fails.
    Credential,
    Disk,
}

impl Failure {
    pub const fn status(code: u16) -> Self {
        Self::Status { code, retry_after: None }
    }

    pub fn is(self, status: u16) -> bool {
        matches!(self, Self::Status { code, .. } if code == status)
    }

    /// Whether the next of a box's servers might do better.
    pub fn is_worth_another_server(self) -> bool {
        matches!(self, Self::Network | Self::Status { code: 300..=399 | 401 | 500.., .. })
    }
}

/// What stands between an identity and good health.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RenewalBlocker<Why> {
    /// There is no credential with which to ask for a certificate.
    NoCredential,
    Failed(Action, Failure, Why),
    Pending,
    Unsigned,
    Refused(Why),
    /// The new certificate was given up: it had ended or was about to, or the server never accepted it.
    Stale,
    Elsewhere(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Unenrolled,
    Enrolling,
    Valid,
    Renewing,
    Expired,
    Rejected,
}

impl State {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Valid | Self::Renewing)
    }
}
