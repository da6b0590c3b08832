//! The roster: the address of each API server, so that a rollout can check every one of them.
//!
//! Kubernetes has no such list, so the administrator gives it with `--api-server`. Each API server keeps an
//! identity Lease in `kube-system`, and their number shows whether the roster lacks a server.

use keylet_core::limits::rollout::API_SERVERS;
use keylet_kube::api::object::ObjectMeta;
use keylet_kube::api::{Client, Filtered};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use serde::{Deserialize, Serialize};

use super::readiness::Readiness;
use super::stored::{self, DataObject, FORMAT, damaged};
use crate::abbreviate;
use crate::api::SYSTEM_NAMESPACE;
use crate::api::manifest::{Kind, Manifest};
use crate::client::get_object;
use crate::{AdminClient, AdminError};

const NAME: &str = "api-servers";
const PATH: &str = "/api/v1/namespaces/keylet-system/configmaps/api-servers";
const OBJECT: &str = "ConfigMap keylet-system/api-servers";
const IDENTITY_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases\
    ?labelSelector=apiserver.kubernetes.io/identity%3Dkube-apiserver";
const HOST_LABEL: &str = "kubernetes.io/hostname";

/// The API servers that a rollout checks, and the evidence of how many the cluster has.
pub struct Roster {
    /// Never empty: if no roster is stored, this is the kubeconfig's server.
    pub servers: Vec<ServerUrl>,
    pub is_stored: bool,
    /// The host name in each API server's identity Lease.
    pub lease_hosts: Vec<String>,
}

/// The `data` of the roster's ConfigMap.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct RosterData {
    #[serde(rename = "v")]
    format: Option<String>,
    /// One URL a line.
    servers: String,
}

#[derive(Deserialize)]
struct IdentityLease {
    #[serde(default)]
    metadata: ObjectMeta,
}

impl Filtered for IdentityLease {
    const SHAPE: Shape<'static> = Shape::Members(&[(
        "metadata",
        Shape::Members(&[("labels", Shape::Members(&[(HOST_LABEL, Shape::ShortText)]))]),
    )]);
}

impl Roster {
    /// Reads the stored roster and the identity Leases.
    pub async fn load(client: &mut AdminClient) -> Result<Self, AdminError> {
        let mut servers = Self::stored(client).await?;
        let is_stored = !servers.is_empty();
        if !is_stored {
            servers.push(client.endpoint.server.clone());
        }
        let mut lease_hosts = Vec::new();
        let note_host = |mut lease: IdentityLease| {
            lease_hosts.push(lease.metadata.labels.remove(HOST_LABEL).unwrap_or("?".to_owned()));
        };
        client.list(IDENTITY_LEASES, note_host).await?;
        Ok(Self { servers, is_stored, lease_hosts })
    }

    /// The servers of the stored roster. Empty if there is none.
    pub async fn stored(client: &mut Client) -> Result<Vec<ServerUrl>, AdminError> {
        Ok(RosterData::get(client).await?.servers()?)
    }

    /// Replaces the stored roster.
    pub async fn store(client: &mut AdminClient, servers: &[ServerUrl]) -> Result<(), AdminError> {
        if servers.len() > API_SERVERS {
            let message = format_args!("the limit is {API_SERVERS} API servers");
            return Err(Problem::new(Reason::BadConfiguration, message, "name each server once").into());
        }
        // A damaged roster can be replaced too.
        let before = RosterData::get(client).await?.servers().unwrap_or_default();
        for dropped in before.iter().filter(|known| !servers.contains(known)) {
            log::warn!("{dropped} is no longer in the roster, so no step will wait for it");
        }
        let lines: String = servers.iter().map(|server| format!("{server}\n")).collect();
        let config_map = Manifest::new(Kind::ConfigMap, Some(SYSTEM_NAMESPACE), NAME)
            .with_data([("v", FORMAT), ("servers", &lines)]);
        stored::create_if_absent(client, config_map).await?;
        stored::check_format(OBJECT, RosterData::get(client).await?.format.as_deref())?;
        let data = RosterData { format: Some(FORMAT.to_owned()), servers: lines };
        Ok(client.patch(PATH, &DataObject { metadata: ObjectMeta::default(), data }).await?)
    }

    /// Warns, at the start of a rollout, if the roster lacks a server.
    ///
    /// Kubernetes deletes an identity Lease an hour after its server stops. From then on, nothing shows that a
    /// server outside the roster exists.
    pub async fn warn_if_incomplete(client: &mut AdminClient) {
        let blockers = Self::load(client).await.map(|roster| roster.readiness().blockers).unwrap_or_default();
        if !blockers.is_empty() {
            log::warn!("the switch will wait for the {}", abbreviate(&blockers));
        }
    }

    /// An empty check, which passes only once as many servers are recorded as the cluster is known to have.
    pub fn readiness(&self) -> Readiness {
        let (named, leases) = (self.servers.len(), self.lease_hosts.len());
        let is_count_known = self.is_stored || leases > 0;
        let mut readiness = Readiness::expecting(is_count_known.then_some(leases.max(1)));
        let remedy = "name every API server with --api-server URL";
        if !is_count_known {
            let reason = format!("no identity Lease tells how many servers there are: {remedy}");
            readiness.explain("roster", &NAME, &reason);
        } else if leases > named {
            let reason = format!(
                "it has {named}, but {leases} servers have identity Leases, on {}: {remedy}, or delete from \
                 kube-system the Lease of one that is gone for good",
                abbreviate(&self.lease_hosts)
            );
            readiness.explain("roster", &NAME, &reason);
        }
        readiness
    }
}

impl RosterData {
    async fn get(client: &mut Client) -> Result<Self, AdminError> {
        Ok(get_object::<DataObject<Self>>(client, PATH).await?.unwrap_or_default().data)
    }

    /// A server that is named twice counts once.
    fn servers(&self) -> Result<Vec<ServerUrl>, Problem> {
        stored::check_format(OBJECT, self.format.as_deref())?;
        let mut servers = Vec::new();
        for url in self.servers.split_whitespace() {
            let server = url.parse().map_err(|error| damaged(OBJECT, &format_args!("{url}: {error}")))?;
            if servers.len() == API_SERVERS {
                return Err(damaged(OBJECT, &format_args!("it has over {API_SERVERS} servers")));
            } else if !servers.contains(&server) {
                servers.push(server);
            }
        }
        Ok(servers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_read_and_a_server_counts_once() {
        let read = |text: &str| {
            serde_json::from_str::<RosterData>(text).unwrap().servers().ok().map(|all| all.len())
        };
        assert_eq!(
            read(r#"{"v": "1", "servers": "https://a:6443\nhttps://b:6443\r\nhttps://A:6443/\n"}"#),
            Some(2)
        );
        assert_eq!(read(r#"{"v": "2", "servers": "https://a:6443\n"}"#), None);
        assert_eq!(read(r#"{"later": "x"}"#), Some(0));
    }
}
