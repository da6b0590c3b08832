//! The `servers` of `state.json`: the addresses of the API server that the box has learned from its cluster.

use keylet_kube::transport::Endpoint;
use keylet_kube::transport::url::{Host, ServerUrl};
use serde::{Deserialize, Serialize};

use super::member::{Member, UnknownMembers};

/// An address that the cluster has published, or that the box was using when it learned of another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownServer {
    pub url: ServerUrl,
    /// The name that TLS verified there, where it is not that of `url`.
    pub tls_name: Option<Host>,
    /// Whether the box has verified the server there, and the server has accepted the box's certificate.
    pub is_proven: bool,
}

/// The JSON form of a [`KnownServer`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct StoredServer {
    server: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    tls_server_name: Member<String>,
    proven: Member<bool>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl KnownServer {
    /// The address of `endpoint`, at which the box's certificate has been accepted.
    pub fn proven(endpoint: &Endpoint) -> Self {
        Self { url: endpoint.server.clone(), tls_name: endpoint.tls_name.clone(), is_proven: true }
    }

    /// The endpoints to try for it, with the CAs and the proxy of `active`.
    ///
    /// The TLS name of `active` may or may not hold at another address, so both are tried.
    pub fn endpoints(&self, active: &Endpoint) -> Vec<Endpoint> {
        let at = |tls_name| Endpoint { server: self.url.clone(), tls_name, ..active.clone() };
        let mut endpoints = vec![at(self.tls_name.clone())];
        if active.tls_name.is_some() && active.tls_name != self.tls_name {
            endpoints.push(at(active.tls_name.clone()));
        }
        endpoints
    }
}

impl StoredServer {
    /// Keeps the unknown members of the entry in `old` that has the same address.
    pub fn replacing<'a>(mut old: impl Iterator<Item = &'a Self>, known: &KnownServer) -> Self {
        let url = known.url.to_string();
        Self {
            unknown: old
                .find(|old| old.server.get() == Some(&url))
                .map(|old| old.unknown.clone())
                .unwrap_or_default(),
            server: Member::Present(url),
            tls_server_name: known.tls_name.as_ref().map(ToString::to_string).into(),
            proven: Member::Present(known.is_proven),
        }
    }

    /// `None` if a member is invalid.
    pub fn to_known(&self) -> Option<KnownServer> {
        Some(KnownServer {
            url: self.server.get()?.parse().ok()?,
            tls_name: self.tls_server_name.as_str().map(str::parse).transpose().ok()?,
            is_proven: self.proven.get() == Some(&true),
        })
    }
}
