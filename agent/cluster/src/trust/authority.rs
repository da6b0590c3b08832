//! What a rollout needs to know of a CA's certificate, beyond what verifying does.

use keylet_core::promotion::VerifierState;
use keylet_kube::pki::Certificate;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::{AnyRef, Decode, Encode, Tag, Tagged};

/// The CAs that any API server has loaded, as the servers publish them in `extension-apiserver-authentication`.
/// One stays there until it expires, so that list alone does not show what a server has now.
#[derive(Default)]
pub struct Loaded {
    pub for_clients: Vec<Certificate>,
    pub for_proxies: Vec<Certificate>,
}

impl Loaded {
    /// Whether the server that asked for a certificate with `names` accepts clients of `ca`.
    ///
    /// A server sends one name for each CA that it has, and CAs often share a name. So a name proves nothing, unless
    /// it comes once for every CA that is known by it: then the server has them all.
    pub fn accepts(&self, ca: &Certificate, names: &[Vec<u8>]) -> VerifierState {
        let name = subject_der(ca);
        let offered = names.iter().filter(|offered| name.as_ref() == Some(offered)).count();
        let only_proxies = self.for_proxies.iter().filter(|other| !self.for_clients.contains(other));
        let known =
            self.for_clients.iter().chain(only_proxies).filter(|other| subject_der(other) == name).count();
        // A CA that was issued again with its name and key verifies the same certificates.
        let is_same = |other: &Certificate| other.pin == ca.pin && subject_der(other) == name;
        let is_loaded = self.for_clients.iter().any(is_same);
        if offered == 0 || (!is_loaded && !self.for_clients.is_empty()) {
            VerifierState::Unready
        } else if is_loaded && offered == known && !self.for_proxies.iter().any(is_same) {
            VerifierState::Ready
        } else {
            VerifierState::Unseen
        }
    }
}

/// By its basic constraints. A root of X.509 version 1 has none.
pub fn is_ca(certificate: &Certificate) -> bool {
    const BASIC_CONSTRAINTS: [u8; 3] = [0x55, 0x1d, 19];
    let Ok(parsed) = CertificateInner::<Raw>::from_der(&certificate.der) else { return false };
    let Some(extensions) = parsed.tbs_certificate().extensions() else { return certificate.is_self_issued };
    let found = extensions.iter().find(|extension| extension.extn_id.as_bytes() == BASIC_CONSTRAINTS);
    let fields = found.and_then(|found| Vec::<AnyRef>::from_der(found.extn_value.as_bytes()).ok());
    fields.unwrap_or_default().first().is_some_and(|flag| flag.tag() == Tag::Boolean && flag.value() != [0])
}

/// Byte for byte, as TLS sends it.
fn subject_der(certificate: &Certificate) -> Option<Vec<u8>> {
    let body = Vec::<AnyRef>::from_der(&certificate.der).ok()?.first()?.to_der().ok()?;
    let fields = Vec::<AnyRef>::from_der(&body).ok()?;
    // After the algorithm, the issuer and the validity.
    fields.iter().filter(|field| field.tag() == Tag::Sequence).nth(3)?.to_der().ok()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn ca(name: &str) -> Certificate {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        Certificate::from_der(params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().der())
            .unwrap()
    }

    #[test]
    fn a_name_counts_only_when_it_comes_once_for_each_ca_that_has_it() {
        let [a, b, c] = ["kubernetes"; 3].map(ca);
        let verdict = |clients: &[&Certificate], proxies: &[&Certificate], offered: usize| {
            let own = |list: &[&Certificate]| list.iter().copied().cloned().collect();
            let loaded = Loaded { for_clients: own(clients), for_proxies: own(proxies) };
            loaded.accepts(&b, &vec![subject_der(&b).unwrap(); offered])
        };
        assert_eq!(verdict(&[&a, &b], &[], 2), VerifierState::Ready);
        assert_eq!(verdict(&[&a, &b], &[&a], 2), VerifierState::Ready);
        assert_eq!(verdict(&[&a], &[], 1), VerifierState::Unready);
        assert_eq!(verdict(&[&a, &b], &[], 0), VerifierState::Unready);
        assert_eq!(verdict(&[&a, &b], &[], 1), VerifierState::Unseen, "another server has loaded it");
        assert_eq!(verdict(&[&a, &b], &[&c], 2), VerifierState::Unseen, "the second may be the proxies'");
        assert_eq!(verdict(&[&a, &b], &[&b], 2), VerifierState::Unseen, "it may be for proxies alone");
        assert_eq!(verdict(&[], &[], 1), VerifierState::Unseen);
    }
}
