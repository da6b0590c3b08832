//! The messages between a [`Lifecycle`](crate::lifecycle::Lifecycle) and the driver that does its I/O.
//!
//! The lifecycle issues an [`Action`], and the driver answers with an [`Outcome`]. The type parameter `E` is
//! the driver's own error type. The core never inspects it, and only hands back the error that explains the
//! present state.

use core::time::Duration;

use crate::schedule::Validity;

/// Identifies one issued [`Action`], so that the late outcome of a cancelled action can be ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActionId(pub(crate) u64);

/// The credential with which an API request authenticates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    /// No credential.
    Anonymous,
    /// The identity's current certificate.
    Own,
    /// One of the driver's fallback credentials, such as a bootstrap token, by its index.
    Fallback(usize),
}

/// One operation on the API server or the disk that the lifecycle asks its driver to perform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Make a request that needs authentication. With `Anonymous` any answer is a success, since the purpose
    /// is only to learn the cluster's time.
    Check(Auth),
    /// Make a key and store it durably, in place of any earlier pending one.
    NewKey,
    /// Create the CSR for the pending key. The CSR's name is derived from the key.
    Submit(Auth),
    /// Get that CSR.
    Read(Auth),
    /// Watch that CSR until it changes from the state that `approved` gives, for at most `span`.
    Watch { auth: Auth, approved: bool, span: Duration },
    /// Store the issued certificate durably beside the pending key. It is then called the candidate.
    Stage,
    /// Check that the API server accepts the candidate: authenticate with it alone, on a full TLS handshake.
    Prove,
    /// Make the candidate the current certificate, durably.
    Promote,
}

impl Action {
    /// Whether the action writes to disk. A write must run to its end; any other action may be cancelled.
    pub fn writes(self) -> bool {
        matches!(self, Self::NewKey | Self::Stage | Self::Promote)
    }

    /// The credential that the action uses, if it names one.
    pub fn auth(self) -> Option<Auth> {
        match self {
            Self::Check(auth) | Self::Submit(auth) | Self::Read(auth) | Self::Watch { auth, .. } => {
                Some(auth)
            }
            Self::NewKey | Self::Stage | Self::Prove | Self::Promote => None,
        }
    }
}

/// The result of an [`Action`], as the driver reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome<E> {
    /// The action succeeded.
    Done,
    /// A check succeeded, but only with the previous server or CA, not with those that are now configured.
    DoneElsewhere(E),
    /// The result of `Submit`, `Read` or `Watch`.
    Csr(CsrState<E>),
    /// The action failed: the kind of failure for the core, and the full error for the user.
    Failed(Failure, E),
}

/// The state of a CertificateSigningRequest on the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CsrState<E> {
    /// Neither approved nor denied yet.
    Pending,
    /// Approved, but not signed.
    Approved,
    /// Signed, for the right key and subject.
    Issued(Validity),
    /// Denied, failed, or signed for another key or subject. This is final.
    Refused(E),
    /// It no longer exists.
    Deleted,
}

/// The kind of a failed action, in as much detail as retry decisions need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// No verified server gave an answer that could be read.
    Network,
    /// The server answered with an HTTP error status.
    Status { code: u16, retry_after: Option<Duration> },
    /// The credential could not be obtained, as when an exec plugin fails.
    Credential,
    /// The certificate's key can no longer sign, as when its TPM has been cleared.
    KeyLost,
    /// A local file could not be read or written.
    Disk,
}

impl Failure {
    /// An HTTP error status without `Retry-After`.
    pub const fn status(code: u16) -> Self {
        Self::Status { code, retry_after: None }
    }

    /// Whether this is the given HTTP status.
    pub fn is(self, status: u16) -> bool {
        matches!(self, Self::Status { code, .. } if code == status)
    }

    /// The pause that the server asked for.
    pub fn retry_after(self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { retry_after } else { None }
    }

    /// Whether to fail over to the next configured API server.
    pub fn is_worth_another_server(self) -> bool {
        matches!(self, Self::Network | Self::Status { code: 300..=399 | 401 | 500.., .. })
    }
}

/// The reason why a certificate is not being renewed, or why its check fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RenewalBlocker<E> {
    /// There is no credential with which to request a certificate.
    NoCredential,
    /// This action failed, and will be retried.
    Failed(Action, Failure, E),
    /// The CSR is waiting for approval.
    Pending,
    /// The CSR is approved, but no signer has issued its certificate.
    Unsigned,
    /// The CSR was denied, failed, or was signed for another key or subject.
    Refused(E),
    /// The new certificate was discarded: it had expired or was about to, or the server never accepted it.
    Stale,
    /// The certificate works only with the previous server or CA, not with those that are now configured.
    Elsewhere(E),
}

/// The overall state of a certificate, as `keylet status` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// There is no certificate, and no credential with which to request one.
    Unenrolled,
    /// The first certificate is being requested.
    Enrolling,
    /// The certificate is valid, and no renewal is due.
    Valid,
    /// The certificate is valid, and a renewal is due or in progress.
    Renewing,
    /// The certificate has expired.
    Expired,
    /// The certificate has not expired, but the API server keeps answering it with 401, or its key is lost.
    Rejected,
}

impl State {
    /// Whether the certificate can be expected to authenticate.
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Valid | Self::Renewing)
    }
}
