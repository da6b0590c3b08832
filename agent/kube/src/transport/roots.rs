//! The CAs to trust where none is configured.

use std::path::PathBuf;

use keylet_core::limits;
use keylet_platform::deadline_disk::DeadlineDisk;
use keylet_platform::disk::{Disk, RealDisk};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Where Debian, Fedora, SUSE and Alpine keep their bundles.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The system's CAs, found as Go finds them, else the public ones that are built in. This blocks.
pub fn system() -> RootCertStore {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let (file, dirs) = (variable("SSL_CERT_FILE"), variable("SSL_CERT_DIR"));
    let is_chosen = file.is_some() || dirs.is_some();
    let bundle =
        file.map(PathBuf::from).or_else(|| BUNDLES.iter().map(PathBuf::from).find(|path| path.exists()));
    let loose = dirs
        .iter()
        .flat_map(std::env::split_paths)
        .flat_map(|dir| RealDisk.list(&dir).unwrap_or_default().into_iter().map(move |name| dir.join(name)));
    let disk = DeadlineDisk::default();
    let mut roots = RootCertStore::empty();
    for bytes in bundle.into_iter().chain(loose).flat_map(|path| disk.read(&path, limits::FILE_BYTES)) {
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&bytes).flatten());
    }
    // An operator who chose the CAs did not choose these.
    if roots.is_empty() && !is_chosen {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots
}
