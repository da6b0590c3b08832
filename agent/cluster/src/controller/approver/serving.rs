//! Keeping a serving certificate to names and addresses that are nobody else's.
//!
//! Each one that is approved is claimed with a ConfigMap, whose creation only one box can win. The box's
//! record lists its claims, and it gives one up by being given a certificate without it.

use std::cell::RefCell;

use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::api::rbac::Manifest;
use keylet_kube::api::registry::{self, Record};
use keylet_kube::api::{ApiError, Client, Verb, object};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::pki::sha256;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::hex;
use keylet_kube::transport::{DialError, Dialer, Endpoint, VerifyError};
use keylet_kube::yaml::Value;

use super::Policy;
use super::ask::{Denial, ParsedCsr};
use crate::controller::{ListWatch, Reflector};
use crate::rollout::roster::Roster;
use crate::{AdminError, fleet};

const CLAIM: Shape = Shape::Members(&[
    ("metadata", object::IDENTIFIERS),
    ("data", Shape::Members(&[("holder", Shape::Message)])),
]);

/// The API servers of the roster, with the last failure to reach one and when to try again.
#[derive(Default)]
pub struct OtherServers(RefCell<Option<(Problem, BootTime)>>);

impl OtherServers {
    /// One that cannot be asked is the request's own fault, and costs its timeout only now and then.
    async fn are_served_as(
        &self,
        client: &mut Client,
        dialer: &Dialer,
        name: &str,
    ) -> Result<bool, AdminError> {
        if let Some((problem, _)) = self.0.borrow().clone().filter(|(_, at)| dialer.clock.now().boot < *at) {
            return Err(problem.into());
        }
        for server in Roster::stored(client).await? {
            let endpoint = Endpoint { server, ..client.endpoint.clone() };
            match is_served_as(dialer, &endpoint, name).await {
                Ok(false) => {}
                Ok(true) => return Ok(true),
                Err(error) => {
                    let cause =
                        format_args!("new serving names wait for every server of the roster: {error}");
                    let remedy = "start it, or name the others with `keylet trust status --api-server URL`";
                    let problem = Problem::new(Reason::ServerUnreachable, cause, remedy);
                    self.0.replace(Some((
                        problem.clone(),
                        dialer.clock.now().boot + limits::controller::ROSTER_RETRY,
                    )));
                    return Err(problem.into());
                }
            }
        }
        Ok(false)
    }
}

/// The addresses that Nodes report, each between commas.
pub fn node_feed() -> ListWatch {
    const ADDRESSES: Shape = Shape::Members(&[("addresses", Shape::Members(&[("address", Shape::Message)]))]);
    let digest = |node: Value| {
        let mut all = String::from(",");
        for address in node.get("status").get("addresses").items() {
            all += &canonical(address.text_at("address").unwrap_or_default());
            all.push(',');
        }
        Some(all.into())
    };
    let shape = Shape::Members(&[("metadata", object::IDENTIFIERS), ("status", ADDRESSES)]);
    ListWatch { path: "/api/v1/nodes".to_owned(), shape, capacity: limits::OBJECT_BYTES, digest }
}

/// Returns why not, if one of them is another's.
pub async fn claim(
    (client, dialer): (&mut Client, &Dialer),
    ask: &ParsedCsr,
    record: Option<&Record>,
    (nodes, policy, others): (&Reflector, &Policy, &OtherServers),
) -> Result<Option<Denial>, AdminError> {
    let (owner, names) = (&ask.identity.name, &ask.request.alt_names);
    let mut wanted = names.dns.clone();
    wanted.extend(names.addresses.iter().map(ToString::to_string));
    let api_servers = api_server_addresses(client).await?;
    let mut unclaimed = Vec::new();
    for name in &wanted {
        if api_servers.contains(name) || is_served_as(dialer, &client.endpoint, name).await? {
            return Ok(Some(format!("{name} is the API server's")));
        }
        match object::get(client, &manifest(name).path(), CLAIM, limits::OBJECT_BYTES).await? {
            // What another Node reports later does not take it away.
            Some(found) if holder(&found) == owner.to_string() => continue,
            Some(found) => {
                let (holder, claim) = (holder(&found), object::metadata(&found, "name"));
                return Ok(Some(format!(
                    "{name} is held by {holder}, in the ConfigMap keylet-system/{claim}"
                )));
            }
            None => unclaimed.push(name),
        }
        // Only for a new name, so that a server which is down holds no renewal up.
        if others.are_served_as(client, dialer, name).await? {
            return Ok(Some(format!("{name} is the API server's")));
        }
        let mut rivals = nodes_with(nodes, name);
        rivals.extend(policy.short_names(name));
        for rival in rivals.iter().filter(|rival| *rival != owner) {
            let is_in_service = match registry::get(client, rival).await? {
                Some(record) => !record.is_retired,
                None => fleet::name_usage(client, rival).await?.is_in_use,
            };
            if is_in_service {
                return Ok(Some(format!("{name} belongs to {rival}")));
            }
        }
    }
    // In this order, every claim is in its holder's record, wherever a crash comes.
    let held = record.map_or(&[][..], |record| &record.serving);
    if held != wanted {
        for name in held.iter().filter(|name| !wanted.contains(name)) {
            release(client, owner, name).await?;
        }
        let data = Value::map([("serving", wanted.join(",").into())]);
        registry::write(client, owner, &ask.identity.kind, record, data).await?;
    }
    for name in unclaimed {
        let data =
            [("format", "1".into()), ("holder", owner.to_string().into()), ("name", name.as_str().into())];
        let claim = manifest(name).with("data", Value::map(data));
        object::write(client, Verb::Post, &claim.collection, &claim.body).await?;
    }
    Ok(None)
}

/// Gives up the claim to `name`, if it is `owner`'s.
pub async fn release(client: &mut Client, owner: &NodeName, name: &str) -> Result<(), ApiError> {
    let path = manifest(name).path();
    let found = object::get(client, &path, CLAIM, limits::OBJECT_BYTES).await?;
    if let Some(claim) = found.filter(|claim| holder(claim) == owner.to_string()) {
        object::delete(client, &path, Some(object::metadata(&claim, "resourceVersion"))).await?;
    }
    Ok(())
}

fn manifest(name: &str) -> Manifest {
    Manifest::new(
        "v1",
        "ConfigMap",
        "keylet-system",
        &format!("serving-{}", hex(&sha256(name.as_bytes())[..16])),
    )
}

fn holder(claim: &Value) -> &str {
    claim.get("data").text_at("holder").unwrap_or_default()
}

fn nodes_with(nodes: &Reflector, name: &str) -> Vec<NodeName> {
    let (listed, mut found) = (format!(",{name},"), Vec::new());
    nodes.each(&mut |node, addresses| {
        if node == name || addresses.text().is_some_and(|all| all.contains(&listed)) {
            found.extend(node.parse().ok());
        }
    });
    found
}

/// Those of the Service `kubernetes` and of every server behind it.
async fn api_server_addresses(client: &mut Client) -> Result<Vec<String>, ApiError> {
    const SHAPE: Shape = Shape::Members(&[
        ("spec", Shape::Members(&[("clusterIPs", Shape::All)])),
        ("endpoints", Shape::Members(&[("addresses", Shape::All)])),
    ]);
    let mut found = Vec::new();
    for path in [
        "/api/v1/namespaces/default/services/kubernetes",
        "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes",
    ] {
        let object = object::get(client, path, SHAPE, limits::OBJECT_BYTES).await?.unwrap_or_default();
        let mut add = |list: &Value| found.extend(list.items().iter().filter_map(Value::text).map(canonical));
        add(object.get("spec").get("clusterIPs"));
        object.get("endpoints").items().iter().for_each(|endpoint| add(endpoint.get("addresses")));
    }
    Ok(found)
}

/// Whether the API server's certificate is valid for `name`. Only the API server is dialled.
async fn is_served_as(dialer: &Dialer, endpoint: &Endpoint, name: &str) -> Result<bool, ApiError> {
    let Ok(host) = name.parse() else { return Ok(false) };
    if host == endpoint.server.address.host {
        return Ok(true);
    }
    match Box::pin(dialer.dial(&Endpoint { tls_name: Some(host), ..endpoint.clone() }, None)).await {
        Ok(_) => Ok(true),
        Err(DialError::Untrusted { cause: VerifyError::WrongName(_), .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

fn canonical(text: &str) -> String {
    text.parse::<std::net::IpAddr>()
        .map_or_else(|_| text.to_ascii_lowercase(), |address| address.to_canonical().to_string())
}
