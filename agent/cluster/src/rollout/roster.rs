//! Every API server by an address of its own. Kubernetes has no such list, so the operator gives it, and the
//! servers' identity Leases show whether it is too short.

use keylet_core::limits::rollout::API_SERVERS;
use keylet_kube::api::{Client, Verb, object};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::Value;

use super::readiness::{Gate, some_of, summary};
use super::stored::{self, FORMAT};
use crate::AdminError;

const NAME: &str = "api-servers";
const PATH: &str = "/api/v1/namespaces/keylet-system/configmaps/api-servers";
const OBJECT: &str = "ConfigMap keylet-system/api-servers";

pub struct Roster {
    /// Never empty: where none is stored, the kubeconfig's server.
    pub servers: Vec<ServerUrl>,
    pub is_stored: bool,
    /// The host of each identity Lease.
    pub hosts: Vec<String>,
}

impl Roster {
    pub async fn load(client: &mut Client) -> Result<Self, AdminError> {
        const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases\
            ?labelSelector=apiserver.kubernetes.io/identity%3Dkube-apiserver";
        const HOST: &str = "kubernetes.io/hostname";
        const LABELS: Shape = Shape::Members(&[("labels", Shape::Members(&[(HOST, Shape::Message)]))]);
        let mut servers = Self::stored(client).await?;
        let (is_stored, mut hosts) = (!servers.is_empty(), Vec::new());
        if !is_stored {
            servers.push(client.endpoint.server.clone());
        }
        let mut keep = |lease: &Value| {
            hosts.push(lease.get("metadata").get("labels").text_at(HOST).unwrap_or("?").to_owned());
        };
        object::list(client, LEASES, Shape::Members(&[("metadata", LABELS)]), &mut keep).await?;
        Ok(Self { servers, is_stored, hosts })
    }

    pub async fn stored(client: &mut Client) -> Result<Vec<ServerUrl>, AdminError> {
        parse(stored::get(client, PATH).await?.unwrap_or_default().get("data"))
    }

    /// Replaces the stored roster.
    pub async fn store(client: &mut Client, servers: &[ServerUrl]) -> Result<(), AdminError> {
        if servers.len() > API_SERVERS {
            let message = format_args!("the limit is {API_SERVERS} API servers");
            return Err(Problem::new(Reason::BadConfiguration, message, "name each server once").into());
        }
        let before = stored::get(client, PATH).await?.and_then(|found| parse(found.get("data")).ok());
        for dropped in before.iter().flatten().filter(|known| !servers.contains(known)) {
            log::warn!("{dropped} is no longer in the roster, so no step will wait for it");
        }
        let lines: String = servers.iter().map(|server| format!("{server}\n")).collect();
        let data = Value::map([("v", FORMAT.into()), ("servers", lines.into())]);
        stored::ensure(client, crate::api::manifest::Kind::ConfigMap, NAME, data.clone()).await?;
        let seen = stored::get(client, PATH).await?.unwrap_or_default();
        stored::check_format(OBJECT, seen.get("data").text_at("v"))?;
        Ok(object::write(client, Verb::Merge, PATH, &Value::map([("data", data)])).await?)
    }

    /// For the start of a rollout. A server that is not named is forgotten an hour after it stops, with its Lease.
    pub async fn warn_if_short(client: &mut Client) {
        let gaps = Self::load(client).await.map(|roster| roster.gate().waiting).unwrap_or_default();
        if !gaps.is_empty() {
            log::warn!("the switch will wait for the {}", summary(&gaps));
        }
    }

    /// A gate that stays shut unless it sees as many servers as there are.
    pub fn gate(&self) -> Gate {
        let (named, leases) = (self.servers.len(), self.hosts.len());
        let is_counted = self.is_stored || leases > 0;
        let mut gate = Gate::new(is_counted.then_some(leases.max(1)));
        let remedy = "name every API server with --api-server URL";
        if !is_counted {
            gate.note(
                "roster",
                &NAME,
                &format!("no identity Lease tells how many servers there are: {remedy}"),
            );
        } else if leases > named {
            let reason = format!(
                "it has {named}, but {leases} servers have identity Leases, on {}: {remedy}, or delete from \
                 kube-system the Lease of one that is gone for good",
                some_of(&self.hosts)
            );
            gate.note("roster", &NAME, &reason);
        }
        gate
    }
}

/// A server that is named twice counts once.
fn parse(data: &Value) -> Result<Vec<ServerUrl>, AdminError> {
    stored::check_format(OBJECT, data.text_at("v"))?;
    let mut servers = Vec::new();
    for word in data.text_at("servers").unwrap_or_default().split_whitespace() {
        let server =
            word.parse().map_err(|error| stored::damaged(OBJECT, &format_args!("{word}: {error}")))?;
        if servers.len() == API_SERVERS {
            return Err(stored::damaged(OBJECT, &format_args!("it has over {API_SERVERS} servers")));
        } else if !servers.contains(&server) {
            servers.push(server);
        }
    }
    Ok(servers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_read_and_a_server_counts_once() {
        let read =
            |text: &str| parse(&keylet_kube::yaml::parse(text.as_bytes()).unwrap()).ok().map(|all| all.len());
        assert_eq!(
            read(r#"{"v": "1", "servers": "https://a:6443\nhttps://b:6443\r\nhttps://A:6443/\n"}"#),
            Some(2)
        );
        assert_eq!(read(r#"{"v": "2", "servers": "https://a:6443\n"}"#), None);
    }
}
