//! The JSON form of an [`Endpoint`].

use keylet_kube::pki::CaBundle;
use keylet_kube::transport::{Endpoint, Trust};
use serde::{Deserialize, Serialize};

use super::member::{Member, UnknownMembers};

/// The value of `ca` that stands for the system's CAs.
const SYSTEM_CAS: &str = "system";

/// An [`Endpoint`] as `state.json` and the control socket hold it.
///
/// It has no `Debug`, because the proxy's URL may hold a password.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredEndpoint {
    #[serde(skip_serializing_if = "Member::is_absent")]
    server: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    tls_server_name: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    proxy_url: Member<String>,
    /// PEM, or `system`.
    #[serde(skip_serializing_if = "Member::is_absent")]
    ca: Member<String>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl StoredEndpoint {
    pub fn new(endpoint: &Endpoint) -> Self {
        let proxy_url = endpoint.proxy.as_ref().map(|proxy| proxy.with_password().expose().to_owned());
        // An unverified endpoint is never stored; if one were, it would come back as a verified one.
        let ca = endpoint.trust.roots().map_or_else(|| SYSTEM_CAS.to_owned(), CaBundle::to_pem);
        Self {
            server: Member::Present(endpoint.server.to_string()),
            tls_server_name: endpoint.tls_name.as_ref().map(ToString::to_string).into(),
            proxy_url: proxy_url.into(),
            ca: Member::Present(ca),
            unknown: UnknownMembers::new(),
        }
    }

    /// As [`StoredEndpoint::new`], with the unknown members of the value that it replaces.
    pub(super) fn replacing(old: Option<&Self>, endpoint: &Endpoint) -> Self {
        Self { unknown: old.map(|old| old.unknown.clone()).unwrap_or_default(), ..Self::new(endpoint) }
    }

    /// `None` if the server or the CA is missing, or if any member is invalid.
    pub fn to_endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint {
            server: self.server.get()?.parse().ok()?,
            tls_name: self.tls_server_name.as_str().map(str::parse).transpose().ok()?,
            proxy: self.proxy_url.as_str().map(str::parse).transpose().ok()?,
            trust: match self.ca.as_str()? {
                SYSTEM_CAS => Trust::System,
                pem => Trust::Roots(CaBundle::from_pem(pem.as_bytes()).ok()?),
            },
        })
    }
}
