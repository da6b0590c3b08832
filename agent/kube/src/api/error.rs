//! The error of an API request, and how it is reported to the core and to the user.

use std::time::Duration;

use keylet_core::protocol::Failure;
use keylet_platform::tpm::TpmError;

use crate::json::JsonError;
use crate::problem::{Problem, Reason};
use crate::transport::http::HttpError;
use crate::transport::url::ServerUrl;
use crate::transport::{DialError, VerifyError};

/// The remedy for a box that is retired. Without the reset it would keep its name in use, and not enrol anew.
pub const UNRETIRE: &str = "if that was a mistake: stop keylet here and run `keylet reset`, then `keylet fleet forget` \
                            this box, then join with a new token";

/// Why an API request failed.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    Dial(#[from] DialError),
    #[error("{0}")]
    Http(#[from] HttpError),
    #[error("{0}")]
    Json(#[from] JsonError),
    #[error("no whole answer came within {} s", .0.as_secs())]
    Silence(Duration),
    #[error("{code} {message}")]
    Status { code: u16, message: String, retry_after: Option<Duration> },
}

impl ApiError {
    /// The part of the error that the core bases its decisions on.
    pub fn failure(&self) -> Failure {
        match self {
            Self::Status { code, retry_after, .. } => {
                Failure::Status { code: *code, retry_after: *retry_after }
            }
            Self::Dial(DialError::Tpm(TpmError::KeyLost)) => Failure::KeyLost,
            Self::Dial(DialError::Tpm(_)) => Failure::Credential,
            _ => Failure::Network,
        }
    }

    /// The pause that the server asked for, if it did.
    pub fn retry_after(&self) -> Option<Duration> {
        self.failure().retry_after()
    }

    /// Whether the server answered with this HTTP status.
    pub fn is_status(&self, code: u16) -> bool {
        self.failure().is(code)
    }

    /// Whether the server's certificate failed verification.
    pub fn is_untrusted(&self) -> bool {
        matches!(self, Self::Dial(error) if error.is_untrusted())
    }

    /// Whether the server's certificate failed verification, and might pass with another CA.
    pub fn may_need_other_ca(&self) -> bool {
        let Self::Dial(DialError::Untrusted { cause, .. }) = self else { return false };
        !matches!(cause, VerifyError::WrongName(_) | VerifyError::Node | VerifyError::UnsupportedKey(_))
    }

    /// Whether the certificate of an HTTPS proxy on the way failed verification.
    pub fn is_proxy_untrusted(&self) -> bool {
        matches!(self, Self::Dial(error) if error.proxy_verify_error().is_some())
    }

    /// The error as a user is shown it.
    /// A caller that knows more, such as whose credential got a 401, makes its own.
    pub fn to_problem(&self, server: &ServerUrl) -> Problem {
        let (reason, cause, remedy) = match self {
            Self::Dial(error) => return error.to_problem(),
            Self::Silence(_) | Self::Http(HttpError::Io(_) | HttpError::Closed | HttpError::Truncated) => (
                Reason::ServerUnreachable,
                "broke off:",
                "check this box's link, and any balancer in front of the API server",
            ),
            Self::Http(_) | Self::Json(_) => (
                Reason::BadReply,
                "sent a reply that cannot be used:",
                "check that this is a Kubernetes API server, and what stands in front of it",
            ),
            Self::Status { code: 403, message, .. } if message.contains("keylet-retired") => {
                (Reason::Forbidden, "answered", UNRETIRE)
            }
            Self::Status { code: 403, message, .. }
                if message.contains("keylet-system:keylet-controller") =>
            {
                (
                    Reason::Forbidden,
                    "answered",
                    "run `keylet cluster init` again, with all of the controller's flags",
                )
            }
            Self::Status { code: 403, .. } => (
                Reason::Forbidden,
                "answered",
                "grant the right that the message names, unless the box was retired",
            ),
            Self::Status { code: 429 | 500.., .. } => {
                (Reason::ServerError, "answered", "if this lasts, check the API server's load and logs")
            }
            Self::Status { .. } => (
                Reason::BadReply,
                "answered",
                "check that this is the API server of Kubernetes 1.22 or later, and see its logs",
            ),
        };
        Problem::new(reason, format_args!("{server} {cause} {self}"), remedy)
    }
}
