//! The TLS handshake.

use std::io;
use std::sync::{Arc, OnceLock};

use keylet_core::limits::{self, rollout::LINKS};
use keylet_core::time::ClusterTime;
use keylet_platform::reserve::Priority;
use keylet_platform::thread;
use keylet_platform::tpm::TpmError;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, ClientConnection, RootCertStore, SignatureScheme};
use smol::io::AsyncReadExt;
use smol::lock::Mutex;

use super::url::Host;
use super::verify::{Verifier, VerifyError, unix};
use super::{Stream, Trust, roots};
use crate::clock::Clock;
use crate::pki::{Certificate, CertifiedKey, KeyStore, tls_error, tpm_cause};

/// Why a TLS handshake failed.
pub enum HandshakeError {
    Untrusted(VerifyError),
    Tpm(TpmError),
    Io(io::Error),
}

/// What a TLS handshake showed of the server.
pub struct Peer {
    /// The end of its certificate, if that was verified.
    pub verified_until: Option<ClusterTime>,
    /// The subject of each CA whose clients it asked for, in DER.
    /// Kept only where there was no certificate to send.
    pub client_ca_names: Vec<Vec<u8>>,
    /// The certificates that it sent. Kept only where they were not verified.
    pub unverified_chain: Vec<Certificate>,
}

/// Makes a full handshake: sessions are never resumed, so the server sees `pair` every time.
pub async fn handshake(
    mut stream: Stream,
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
        .map_err(|error| HandshakeError::Io(io::Error::other(error)))?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone());
    let resolver = Arc::new(ClientCertResolver {
        own: pair.map(|pair| pair.for_tls().into()),
        ca_names: OnceLock::new(),
    });
    let mut config = builder.with_client_cert_resolver(resolver.clone());
    config.resumption = Resumption::disabled();
    let config = Arc::new(config);
    let established = match pair.map(|pair| pair.key().store()) {
        Some(KeyStore::Tpm) => {
            Box::pin(handshake_on_threads(&mut stream, config.clone(), name, clock)).await.map(Some)
        }
        _ => Ok(None),
    };
    let connected = match established {
        Ok(established) => {
            let take_over = |new: &mut ClientConnection| established.into_iter().for_each(|it| *new = *it);
            futures_rustls::TlsConnector::from(config)
                .connect_with(name.tls_name(), stream.io, take_over)
                .await
        }
        Err(error) => Err(error),
    };
    match (connected, verifier.outcome.get().cloned().transpose()) {
        (_, Err(verify_error)) => Err(HandshakeError::Untrusted(verify_error)),
        (Err(error), _) => {
            let in_tpm = error.get_ref().and_then(|inner| tpm_cause(inner.downcast_ref()?));
            Err(in_tpm.map_or(HandshakeError::Io(error), HandshakeError::Tpm))
        }
        (Ok(tls), Ok(verified_until)) => {
            let client_ca_names = resolver.ca_names.get().cloned().unwrap_or_default();
            let sent =
                tls.get_ref().1.peer_certificates().filter(|_| verified_until.is_none()).unwrap_or_default();
            let unverified_chain =
                sent.iter().take(2 * LINKS).filter_map(|der| Certificate::from_der(der).ok()).collect();
            let peer = Peer { verified_until, client_ca_names, unverified_chain };
            Ok((Stream { io: Box::new(tls), meter: stream.meter }, peer))
        }
    }
}

/// Makes a handshake in which the server's messages are processed off the event loop. rustls signs while it processes
/// them, and a TPM takes a good part of a second for that.
async fn handshake_on_threads(
    stream: &mut Stream,
    config: Arc<ClientConfig>,
    name: &Host,
    clock: &Clock,
) -> io::Result<Box<ClientConnection>> {
    /// Handshakes queue for the TPM here, so that one which waits takes no thread, and one which is given up no turn.
    static TURN: Mutex<()> = Mutex::new(());
    let mut connection = Box::new(ClientConnection::new(config, name.tls_name()).map_err(io::Error::other)?);
    let mut buffer = vec![0; 4096];
    loop {
        let mut flight = Vec::new();
        while connection.wants_write() {
            connection.write_tls(&mut flight)?;
        }
        if !flight.is_empty() {
            stream.send(&flight).await?;
        }
        if !connection.is_handshaking() {
            return Ok(connection);
        }
        let count = stream.io.read(&mut buffer).await?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let received = buffer[..count].to_vec();
        let turn = clock.timeout(limits::TPM_QUEUE_TIMEOUT, TURN.lock()).await;
        let turn = turn.ok_or_else(|| io::Error::other(tls_error(TpmError::Busy)))?;
        let process = move || {
            let (mut rest, _turn) = (&received[..], turn);
            while !rest.is_empty() && connection.read_tls(&mut rest)? > 0 {
                connection.process_new_packets().map_err(io::Error::other)?;
            }
            io::Result::Ok(connection)
        };
        connection = thread::unblock(Priority::Renewal, process).await?;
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
