//! TLS clients and servers for the rig's own connections.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName, Error};
use rustls::{ServerConfig, ServerConnection, SignatureScheme, StreamOwned};

use crate::http::Connection;
use crate::listener::Listener;
use crate::pki::{Certificate, CertifiedKey};
use crate::wait::TIMEOUT;

/// An HTTP client connection over TLS.
pub type Client = Connection<StreamOwned<ClientConnection, TcpStream>>;

/// Connects to a server that must hold exactly `server`. Dates and names play no part, so the rig
/// can still drive a control plane whose certificate was made wrong on purpose.
pub fn connect(
    address: SocketAddr,
    server: &Certificate,
    client: Option<&CertifiedKey>,
) -> io::Result<Client> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedVerifier(Some(server.der.clone()))));
    let config = match client {
        Some(pair) => builder
            .with_client_auth_cert(vec![pair.certificate.der.clone().into()], pair.key.der())
            .map_err(io::Error::other)?,
        None => builder.with_no_client_auth(),
    };
    let socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let session = ClientConnection::new(Arc::new(config), address.ip().into()).map_err(io::Error::other)?;
    Ok(Connection::new(StreamOwned::new(session, socket)))
}

/// Like an API server, asks for a client certificate and leaves judging it until later.
pub fn server_config(pair: &CertifiedKey) -> Arc<ServerConfig> {
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("TLS versions")
        .with_client_cert_verifier(Arc::new(PinnedVerifier(None)))
        .with_single_cert(vec![pair.certificate.der.clone().into()], pair.key.der());
    Arc::new(config.expect("a matching certificate and key"))
}

/// Speaks TLS as `pair` to each client, and passes what is inside to `inner` and back.
pub fn terminate(pair: &CertifiedKey, inner: SocketAddr) -> Listener {
    let config = server_config(pair);
    Listener::start(move |outer, _| {
        let Ok(inner) = TcpStream::connect(inner) else { return };
        let session = Mutex::new(ServerConnection::new(config.clone()).expect("a TLS session"));
        let pump = |mut from: &TcpStream, take: &dyn Fn(&mut ServerConnection, &[u8]) -> io::Result<()>| {
            let (mut buffer, mut to) = ([0; 4096], outer);
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let mut session = session.lock().unwrap();
                if take(&mut session, &buffer[..length]).is_err() {
                    break;
                }
                while session.wants_write() && session.write_tls(&mut to).is_ok() {}
            }
            let _ = (outer.shutdown(Shutdown::Both), inner.shutdown(Shutdown::Both));
        };
        thread::scope(|scope| {
            scope.spawn(|| pump(&inner, &|session, plain| session.writer().write_all(plain)));
            pump(outer, &|session, mut records| {
                while !records.is_empty() {
                    session.read_tls(&mut records)?;
                    let state = session.process_new_packets().map_err(io::Error::other)?;
                    let mut plain = vec![0; state.plaintext_bytes_to_read()];
                    session.reader().read_exact(&mut plain)?;
                    (&inner).write_all(&plain)?;
                }
                Ok(())
            });
        });
    })
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "loopback traffic needs no post-quantum key exchange")]
    Arc::new(crypto::ring::default_provider())
}

/// Checks that the peer holds its certificate's key and, if one is given, that it is that one.
#[derive(Debug)]
struct PinnedVerifier(Option<Vec<u8>>);

macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            crypto::verify_tls12_signature(message, certificate, signed, &algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            crypto::verify_tls13_signature(message, certificate, signed, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            provider().signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for PinnedVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.0.as_deref() == Some(certificate) {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(Error::General("not the server that the rig started".into()))
        }
    }

    handshake_signatures!();
}

impl ClientCertVerifier for PinnedVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}
