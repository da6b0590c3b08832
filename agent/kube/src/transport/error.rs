//! How connecting to a server fails, and the remedy for each way.

use std::io;
use std::time::Duration;

use keylet_platform::tpm::TpmError;

use super::tunnel::TunnelError;
use super::url::{Address, Host, ProxyUrl, UrlError};
use super::verify::VerifyError;
use crate::problem::{Problem, Reason};

/// Why no verified connection to a server could be made.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("HTTPS_PROXY cannot be used: {0}")]
    ProxyVariable(UrlError),
    #[error("cannot resolve {host}: {cause}")]
    Lookup { host: Host, cause: io::Error },
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: Address, cause: io::Error },
    #[error("the TLS handshake with {address} failed: {cause}")]
    Handshake { address: Address, cause: io::Error },
    #[error("{address} is not trusted: {cause}")]
    Untrusted { address: Address, cause: VerifyError },
    #[error("{0}")]
    Tunnel(TunnelError),
    /// The client certificate's key could not sign.
    #[error("{0}")]
    Tpm(TpmError),
    #[error("cannot reach {target} through the proxy {proxy}: {cause}")]
    Proxy { target: Address, proxy: Box<ProxyUrl>, cause: Box<DialError> },
}

/// The step of connecting at which a [`DialError`] occurred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialStage {
    Lookup,
    /// Choosing a proxy, or going through it.
    Route,
    Tcp,
    Tls,
}

impl DialError {
    /// Whether the server's certificate failed verification.
    pub fn is_untrusted(&self) -> bool {
        matches!(self, Self::Untrusted { .. })
    }

    /// Why the proxy's certificate failed verification, if it did.
    pub fn proxy_verify_error(&self) -> Option<&VerifyError> {
        let Self::Proxy { cause, .. } = self else { return None };
        if let Self::Untrusted { cause, .. } = &**cause { Some(cause) } else { None }
    }

    pub fn stage(&self) -> DialStage {
        match self {
            Self::Lookup { .. } => DialStage::Lookup,
            Self::ProxyVariable(_) | Self::Proxy { .. } | Self::Tunnel(_) => DialStage::Route,
            Self::Connect { .. } => DialStage::Tcp,
            Self::Handshake { .. } | Self::Untrusted { .. } | Self::Tpm(_) => DialStage::Tls,
        }
    }

    pub fn to_problem(&self) -> Problem {
        let (reason, remedy) = match self {
            Self::Tpm(error) => return error.clone().into(),
            Self::Lookup { host, .. } if host.to_string().trim_end_matches('.').ends_with(".local") => (
                Reason::ServerUnreachable,
                "keylet's static builds cannot resolve .local names, which are mDNS: use the server's address, and give \
                 the name with --tls-server-name",
            ),
            Self::Lookup { .. } => {
                (Reason::ServerUnreachable, "check the name, and this box's link and DNS settings")
            }
            Self::Handshake { cause, .. } if is_handshake_failure_alert(cause) => (
                Reason::ServerUnreachable,
                "the server has no algorithm in common with keylet, as when its key is on P-521: give it a key of \
                 RSA with 2048 bits or more, ECDSA on P-256 or P-384, or Ed25519",
            ),
            Self::Connect { .. } | Self::Handshake { .. } => (
                Reason::ServerUnreachable,
                "check the address and port, that the API server is up, and this box's link and any firewall between",
            ),
            Self::ProxyVariable(_) | Self::Proxy { .. } | Self::Tunnel(_) => (
                Reason::ServerUnreachable,
                "check the proxy, and its URL in --proxy-url, `proxy-url` or HTTPS_PROXY",
            ),
            Self::Untrusted { cause, .. } => match cause {
                VerifyError::EndedByOurClock { .. } => (
                    Reason::ClockWrong,
                    "if the clock is ahead, set it or check time sync; if it is right, renew the server's certificate",
                ),
                VerifyError::Ended { .. } => (Reason::ServerUntrusted, "renew the server's certificate"),
                VerifyError::WrongName(_) => (
                    Reason::ServerUntrusted,
                    "use a name that the certificate has, or give one with --tls-server-name or `tls-server-name`",
                ),
                VerifyError::Node => {
                    (Reason::ServerUntrusted, "check the address, and who controls the way to it")
                }
                VerifyError::UnsupportedKey(_) => (
                    Reason::ServerUntrusted,
                    "give the server a key of RSA with 2048 bits or more, ECDSA on P-256 or P-384, or Ed25519",
                ),
                VerifyError::NotCa | VerifyError::Unsupported(_) => (
                    Reason::ServerUntrusted,
                    "issue the chain again without that, or trust the server's own certificate in place of its CA, \
                     with --ca-file or `certificate-authority`",
                ),
                VerifyError::UnknownCa | VerifyError::Other(_) => (
                    Reason::ServerUntrusted,
                    "check the address and the CA; if the cluster's CA has changed, publish a link with `keylet trust add \
                     --link-key`, or put the new one in the bootstrap kubeconfig or in ca.crt, or join again",
                ),
            },
        };
        Problem::new(reason, self, remedy)
    }
}

pub(super) fn timed_out(limit: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", limit.as_secs()))
}

fn is_handshake_failure_alert(error: &io::Error) -> bool {
    let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
    matches!(inner, Some(rustls::Error::AlertReceived(rustls::AlertDescription::HandshakeFailure)))
}
