//! Tells whether an API server accepts client certificates of a CA, without presenting one to it.

use keylet_core::key_rollout::VerifierState;
use keylet_kube::api::ApiError;
use keylet_kube::pki::{CaBundle, Certificate};
use serde::Deserialize;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::name::Name;

use crate::AdminClient;
use crate::rollout::stored::DataObject;

const PATH: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

/// The client CAs that any API server has loaded, from the ConfigMap `extension-apiserver-authentication`.
///
/// A CA stays there until it expires, so this list alone does not show what a server has now.
pub struct ClientCas {
    /// From `--client-ca-file`.
    pub for_clients: Vec<Certificate>,
    /// From `--requestheader-client-ca-file`, which is for authenticating proxies.
    for_proxies: Vec<Certificate>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct AuthenticationData {
    client_ca_file: String,
    requestheader_client_ca_file: String,
}

impl ClientCas {
    /// A bundle that is missing or cannot be read counts as empty.
    pub async fn load(client: &mut AdminClient) -> Result<Self, ApiError> {
        let data = client.get::<DataObject<AuthenticationData>>(PATH).await?.unwrap_or_default().data;
        let parse = |pem: &str| {
            CaBundle::from_pem(pem.as_bytes())
                .map(|bundle| bundle.certificates().to_vec())
                .unwrap_or_default()
        };
        Ok(Self {
            for_clients: parse(&data.client_ca_file),
            for_proxies: parse(&data.requestheader_client_ca_file),
        })
    }

    /// Whether a server accepts clients of `ca`, given the CA names (in DER) in its TLS certificate request.
    ///
    /// A server sends one name for each CA that it has, and CAs often share a name. So a name proves nothing,
    /// unless it comes once for every known CA of that name: then the server has them all.
    pub fn server_accepts(&self, ca: &Certificate, offered_names: &[Vec<u8>]) -> VerifierState {
        let Some(name) = subject(ca) else { return VerifierState::Unready };
        let offered =
            offered_names.iter().filter(|der| Name::from_der(der).is_ok_and(|it| it == name)).count();
        let has_name = |other: &Certificate| subject(other).as_ref() == Some(&name);
        let only_proxies = self.for_proxies.iter().filter(|other| !self.for_clients.contains(other));
        let known = self.for_clients.iter().chain(only_proxies).filter(|other| has_name(other)).count();
        // A CA that was issued again with the same name and key verifies the same certificates.
        let is_same = |other: &Certificate| other.pin == ca.pin && has_name(other);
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

/// The whole distinguished name. `Certificate::subject` has only the parts that Kubernetes reads.
fn subject(certificate: &Certificate) -> Option<Name> {
    let parsed = CertificateInner::<Raw>::from_der(&certificate.der).ok()?;
    Some(parsed.tbs_certificate().subject().clone())
}

#[cfg(test)]
mod tests {
    use x509_cert::der::Encode;

    use super::*;

    fn ca(name: &str) -> Certificate {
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
            let loaded = ClientCas { for_clients: own(clients), for_proxies: own(proxies) };
            loaded.server_accepts(&b, &vec![subject(&b).unwrap().to_der().unwrap(); offered])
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
