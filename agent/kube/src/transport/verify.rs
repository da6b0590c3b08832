//! Verifying a server's certificate.
//!
//! The chain and the name are checked in full, but against a time that allows for a box whose clock is wrong.

use std::sync::OnceLock;
use std::time::Duration;

use keylet_core::time::ClusterTime;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::path::Path;
use crate::calendar::timestamp;
use crate::clock::Clock;
use crate::pki::{CaBundle, Certificate};

/// Why a server's certificate was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VerifyError {
    #[error("its certificate is not signed by a CA that this box trusts")]
    UnknownCa,
    #[error("{0}")]
    WrongName(String),
    #[error("its certificate is a node's (O=system:nodes), so this is a node posing as the API server")]
    Node,
    #[error("its certificate ended {}, and the cluster's time is known to be {} or later", timestamp(*ended), timestamp(*known))]
    Ended { ended: i64, known: i64 },
    #[error("its certificate ended {}, and this box's clock says {}", timestamp(*ended), timestamp(*clock))]
    EndedByOurClock { ended: i64, clock: i64 },
    #[error("its certificate is signed by one that is not a CA: that lacks CA:TRUE or keyCertSign")]
    NotCa,
    #[error("its certificate has {0}, which keylet does not support")]
    UnsupportedKey(&'static str),
    #[error("its chain has {0}, which keylet does not support")]
    Unsupported(&'static str),
    #[error("its certificate cannot be verified: {0}")]
    Other(String),
}

/// Verifies one server's certificate, and keeps the result, since rustls's error has no room for it.
#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` to verify nothing.
    pub roots: Option<RootCertStore>,
    pub bundle: Option<CaBundle>,
    pub algorithms: WebPkiSupportedAlgorithms,
    pub clock: Clock,
    pub outcome: OnceLock<Result<ClusterTime, VerifyError>>,
}

impl Verifier {
    fn verify_chain(
        &self,
        roots: &RootCertStore,
        leaf_der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
    ) -> Result<ClusterTime, VerifyError> {
        let leaf = Certificate::from_der(leaf_der).map_err(|error| VerifyError::Other(error.to_string()))?;
        if let Some(key) = leaf.unsupported_key {
            return Err(VerifyError::UnsupportedKey(key));
        }
        let intermediates: Vec<_> = intermediates.iter().flat_map(|der| Certificate::from_der(der)).collect();
        let path = Path::new(&leaf, &intermediates);
        let parsed = ParsedCertificate::try_from(path.leaf()).map_err(|error| self.explain(error))?;
        let time = |start| self.clock.with(|clock, local| clock.verification_time(local, start));
        let verify_at = |at| path.verify(&parsed, roots, unix(at), self.algorithms.all);
        if self.bundle.as_ref().is_some_and(|bundle| bundle.certificates().contains(&leaf)) {
            // A self-signed server that is its own CA: Go accepts it, webpki does not.
            if time(leaf.not_before) > leaf.not_after {
                return Err(self.ended(leaf.not_after));
            }
        } else if let Err(mut error) = verify_at(time(ClusterTime(0))) {
            // "Not valid yet" comes before any signature is checked, so it proves nothing: verify again.
            let start = intermediates.iter().map(|ca| ca.not_before).fold(leaf.not_before, ClusterTime::max);
            if start > time(ClusterTime(0)) {
                match verify_at(start) {
                    Ok(()) => return self.verify_identity(&leaf, &parsed, name),
                    Err(later) => error = later,
                }
            }
            return Err(match self.explain(error) {
                vague @ (VerifyError::UnknownCa | VerifyError::Unsupported(_)) => {
                    self.unusable_issuer(&leaf, &intermediates).unwrap_or(vague)
                }
                error => error,
            });
        }
        self.verify_identity(&leaf, &parsed, name)
    }

    fn verify_identity(
        &self,
        leaf: &Certificate,
        parsed: &ParsedCertificate,
        name: &ServerName,
    ) -> Result<ClusterTime, VerifyError> {
        // The cluster's CA also signs kubelets' serving certificates, for names that a node picks.
        if leaf.subject.organizations.iter().any(|group| group == "system:nodes") {
            return Err(VerifyError::Node);
        }
        match verify_server_name(parsed, name) {
            Err(error) if !has_short_wildcard_for(leaf, name) => Err(self.explain(error)),
            _ => Ok(leaf.not_after),
        }
    }

    /// What rules out a CA that the chain names as an issuer, if anything does. This only chooses a message.
    fn unusable_issuer(&self, leaf: &Certificate, intermediates: &[Certificate]) -> Option<VerifyError> {
        let is_named =
            |ca: &&Certificate| intermediates.iter().chain([leaf]).any(|one| one.issuer == ca.subject);
        let anchors = self.bundle.iter().flat_map(CaBundle::certificates);
        anchors.chain(intermediates).filter(is_named).find_map(|ca| match ca.unsupported_key {
            Some(key) => Some(VerifyError::Unsupported(key)),
            None => (!ca.may_sign()).then_some(VerifyError::NotCa),
        })
    }

    fn explain(&self, error: rustls::Error) -> VerifyError {
        let rustls::Error::InvalidCertificate(error) = error else {
            return VerifyError::Other(error.to_string());
        };
        match error {
            CertificateError::UnknownIssuer | CertificateError::BadSignature => VerifyError::UnknownCa,
            CertificateError::NotValidForNameContext { .. } => VerifyError::WrongName(format!("its {error}")),
            CertificateError::ExpiredContext { not_after, .. } => {
                self.ended(ClusterTime(0) + Duration::from_secs(not_after.as_secs()))
            }
            // The CA of that name has another kind of key than signed the certificate. The start of an OID says which.
            CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext {
                signature_algorithm_id,
                public_key_algorithm_id,
            } if signature_algorithm_id.get(2..6) != public_key_algorithm_id.get(2..6) => {
                VerifyError::UnknownCa
            }
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
                VerifyError::Unsupported("a signature algorithm such as SHA-1, or P-384 with SHA-512")
            }
            // rustls has no variants for these errors of webpki's, and a release build prints only the outer one.
            CertificateError::Other(inner) => match inner.to_string().as_str() {
                "NameConstraintViolation" => VerifyError::Unsupported(
                    "a name constraint that it breaks, or one on directory names or URIs",
                ),
                "UnsupportedCriticalExtension" => VerifyError::Unsupported("an unknown critical extension"),
                other => VerifyError::Other(other.to_owned()),
            },
            error => VerifyError::Other(error.to_string()),
        }
    }

    fn ended(&self, ended: ClusterTime) -> VerifyError {
        let (now, floor) = self.clock.with(|clock, local| (clock.now(local), clock.floor()));
        match floor.max(now.confirmed.then_some(now.cluster)).filter(|known| *known > ended) {
            Some(known) => VerifyError::Ended { ended: ended.seconds(), known: known.seconds() },
            None => VerifyError::EndedByOurClock {
                ended: ended.seconds(),
                clock: self.clock.local().wall.seconds(),
            },
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let outcome = self.verify_chain(roots, leaf, intermediates, name);
            let is_trusted = outcome.is_ok();
            // A handshake has one certificate message, so this is the only outcome.
            let _ = self.outcome.set(outcome);
            if !is_trusted {
                return Err(CertificateError::ApplicationVerificationFailure.into());
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, &readable(certificate), signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, &readable(certificate), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// A server's certificate in a form from which webpki will read the key.
fn readable<'a>(der: &CertificateDer<'a>) -> CertificateDer<'a> {
    Certificate::from_der(der).map_or_else(|_| der.clone(), |leaf| Path::new(&leaf, &[]).leaf().clone())
}

/// Whether `leaf` names the host by a wildcard such as `*.lan`. Go accepts that, and webpki wants two more labels.
fn has_short_wildcard_for(leaf: &Certificate, name: &ServerName) -> bool {
    let ServerName::DnsName(name) = name else { return false };
    let name = name.as_ref().to_ascii_lowercase();
    let domain = name.trim_end_matches('.').split_once('.').map(|(_, domain)| domain);
    domain.is_some_and(|domain| leaf.purpose.alt_names.dns.contains(&format!("*.{domain}")))
}

pub(super) fn unix(time: ClusterTime) -> UnixTime {
    UnixTime::since_unix_epoch(time.since(ClusterTime(0)))
}
