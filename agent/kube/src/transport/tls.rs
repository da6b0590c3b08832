//! The TLS handshake, and the verifier of servers' certificates.
//!
//! The chain and the name are checked in full, but against a time that allows for a box whose clock is wrong.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keylet_core::time::ClusterTime;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::url::Host;
use super::{Stream, Trust, roots};
use crate::calendar::timestamp;
use crate::clock::Clock;
use crate::pki::{CaBundle, Certificate, CertifiedKey};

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
    #[error("its certificate cannot be verified: {0}")]
    Other(String),
}

/// Why a TLS handshake failed.
pub enum HandshakeError {
    Untrusted(VerifyError),
    Io(std::io::Error),
}

/// What a TLS handshake showed of the server.
pub struct Peer {
    /// The end of its certificate, if that was verified.
    pub verified_until: Option<ClusterTime>,
    /// The subject of each CA whose clients it asked for, in DER.
    /// Kept only where there was no certificate to send.
    pub client_ca_names: Vec<Vec<u8>>,
}

/// Makes a full handshake: sessions are never resumed, so the server sees `pair` every time.
pub async fn handshake(
    stream: Stream,
    name: &Host,
    trust: &Trust,
    pair: Option<&CertifiedKey>,
    clock: &Clock,
) -> Result<(Stream, Peer), HandshakeError> {
    let provider = provider();
    let (roots, bundle) = match trust {
        Trust::Roots(bundle) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(bundle.certificates().iter().map(|ca| ca.der.clone()));
            (Some(roots), Some(bundle.clone()))
        }
        Trust::System => (Some(smol::unblock(roots::system).await), None),
        Trust::SkipVerify => (None, None),
    };
    let algorithms = provider.signature_verification_algorithms;
    let verifier =
        Arc::new(Verifier { roots, bundle, algorithms, clock: clock.clone(), outcome: OnceLock::new() });
    let builder = ClientConfig::builder_with_details(Arc::new(provider), Arc::new(clock.clone()))
        .with_safe_default_protocol_versions()
        .map_err(|error| HandshakeError::Io(std::io::Error::other(error)))?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone());
    let resolver = Arc::new(ClientCertResolver {
        own: pair.map(|pair| pair.for_tls().into()),
        ca_names: OnceLock::new(),
    });
    let mut config = builder.with_client_cert_resolver(resolver.clone());
    config.resumption = Resumption::disabled();
    let connected =
        futures_rustls::TlsConnector::from(Arc::new(config)).connect(name.tls_name(), stream.0).await;
    match (connected, verifier.outcome.get().cloned().transpose()) {
        (_, Err(verify_error)) => Err(HandshakeError::Untrusted(verify_error)),
        (Err(error), _) => Err(HandshakeError::Io(error)),
        (Ok(tls), Ok(verified_until)) => {
            let client_ca_names = resolver.ca_names.get().cloned().unwrap_or_default();
            Ok((Stream::new(tls), Peer { verified_until, client_ca_names }))
        }
    }
}

/// ChaCha20 comes first because most ARM boxes have no AES instructions.
fn provider() -> CryptoProvider {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum exchange; this is the only way to its other parts"
    )]
    let mut provider = crypto::ring::default_provider();
    let first = crypto::ring::cipher_suite::TLS13_CHACHA20_POLY1305_SHA256;
    provider.cipher_suites.retain(|suite| *suite != first);
    provider.cipher_suites.insert(0, first);
    provider
}

/// Presents the one client certificate, whichever CAs the server names, and records those names.
#[derive(Debug)]
struct ClientCertResolver {
    own: Option<Arc<rustls::sign::CertifiedKey>>,
    ca_names: OnceLock<Vec<Vec<u8>>>,
}

impl ResolvesClientCert for ClientCertResolver {
    fn resolve(&self, ca_names: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<rustls::sign::CertifiedKey>> {
        if self.own.is_none() {
            let _ = self.ca_names.set(ca_names.iter().map(|name| name.to_vec()).collect());
        }
        self.own.clone()
    }

    fn has_certs(&self) -> bool {
        self.own.is_some()
    }
}

/// Verifies one server's certificate, and keeps the result, since rustls's error has no room for it.
#[derive(Debug)]
struct Verifier {
    /// `None` to verify nothing.
    roots: Option<RootCertStore>,
    bundle: Option<CaBundle>,
    algorithms: WebPkiSupportedAlgorithms,
    clock: Clock,
    outcome: OnceLock<Result<ClusterTime, VerifyError>>,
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
        let parsed = ParsedCertificate::try_from(leaf_der).map_err(|error| self.explain(error))?;
        let time = |start| self.clock.with(|clock, local| clock.verification_time(local, start));
        let verify_at = |at| {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                unix(at),
                self.algorithms.all,
            )
        };
        if self.bundle.as_ref().is_some_and(|bundle| bundle.certificates().contains(&leaf)) {
            // A self-signed server that is its own CA: Go accepts it, webpki does not.
            if time(leaf.not_before) > leaf.not_after {
                return Err(self.ended(leaf.not_after));
            }
        } else if let Err(mut error) = verify_at(time(ClusterTime(0))) {
            // "Not valid yet" comes before any signature is checked, so it proves nothing: verify again.
            let starts =
                intermediates.iter().flat_map(|der| Certificate::from_der(der)).map(|ca| ca.not_before);
            let start = starts.fold(leaf.not_before, ClusterTime::max);
            if start > time(ClusterTime(0)) {
                match verify_at(start) {
                    Ok(()) => return self.verify_identity(&leaf, &parsed, name),
                    Err(later) => error = later,
                }
            }
            return Err(self.explain(error));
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
        verify_server_name(parsed, name).map(|()| leaf.not_after).map_err(|error| self.explain(error))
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
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => VerifyError::Other(
                "its signature algorithm is not supported; supported are RSA of 2048 bits or more, ECDSA on P-256 and \
                 P-384, and Ed25519, and never SHA-1"
                    .to_owned(),
            ),
            // A release build prints the outer variant without its contents.
            CertificateError::Other(inner) => VerifyError::Other(inner.to_string()),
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
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// rustls's own provider would panic on 32-bit musl from 2038.
impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(unix(self.now().cluster))
    }
}

fn unix(time: ClusterTime) -> UnixTime {
    UnixTime::since_unix_epoch(time.since(ClusterTime(0)))
}
