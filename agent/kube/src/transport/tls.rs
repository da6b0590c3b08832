//! The TLS handshake.

use std::sync::{Arc, OnceLock};

use keylet_core::time::ClusterTime;
use keylet_platform::reserve::Priority;
use keylet_platform::thread;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, RootCertStore, SignatureScheme};

use super::url::Host;
use super::verify::{Verifier, VerifyError, unix};
use super::{Stream, Trust, roots};
use crate::clock::Clock;
use crate::pki::CertifiedKey;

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
            // webpki takes any anchor for a CA. Go asks whether it is one.
            let cas = bundle.certificates().iter().filter(|ca| ca.may_sign());
            roots.add_parsable_certificates(cas.map(|ca| ca.der.clone()));
            (Some(roots), Some(bundle.clone()))
        }
        // The connection is open already, so this does not wait for a thread.
        Trust::System => (Some(thread::unblock(Priority::Renewal, roots::system).await), None),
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
        futures_rustls::TlsConnector::from(Arc::new(config)).connect(name.tls_name(), stream.io).await;
    match (connected, verifier.outcome.get().cloned().transpose()) {
        (_, Err(verify_error)) => Err(HandshakeError::Untrusted(verify_error)),
        (Err(error), _) => Err(HandshakeError::Io(error)),
        (Ok(tls), Ok(verified_until)) => {
            let client_ca_names = resolver.ca_names.get().cloned().unwrap_or_default();
            Ok((Stream { io: Box::new(tls), meter: stream.meter }, Peer { verified_until, client_ca_names }))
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

/// rustls's own provider would panic on 32-bit musl from 2038.
impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(unix(self.now().cluster))
    }
}
