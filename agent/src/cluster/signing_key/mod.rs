//! Rotating the key that signs service-account tokens: `rotate` asks, the controller makes, publishes and promotes
//! a key, `sync` carries each change to one host, and `prune` drops old keys.

mod controller;
mod files;
mod prune;
mod public;
mod server;
mod state;
mod status;
mod sync;

pub use controller::start;
pub use prune::prune;
use state::State;
pub use status::status;
pub use sync::{Host, sync};

use super::Fault;
use super::trust::gate::summary;
use super::trust::roster::Roster;
use super::trust::stored::{self, FORMAT, NAMESPACE};
use crate::api::{Client, Verb, object};
use crate::calendar::timestamp;
use crate::document::{self, Node};
use crate::transport::Dialer;

/// The name of the controller's roles and bindings.
const RIGHTS: &str = "keylet:signing-keys";

/// Makes whatever a rotation needs, and asks the controller for one. Returns what to tell the operator.
pub async fn rotate(client: &mut Client, dialer: &Dialer) -> Result<&'static str, Fault> {
    let gaps = Roster::load(client).await?.gate().waiting;
    if !gaps.is_empty() {
        log::warn!("promotion will wait for the {}", summary(&gaps));
    }
    stored::create_namespace(client).await?;
    let format = |member| Node::map([(member, Node::map([("v", FORMAT.into())]))]);
    for (resource, name, body) in [
        ("serviceaccounts", server::PROBE_ACCOUNT, Node::default()),
        ("configmaps", state::NAME, format("data")),
        ("secrets", state::NAME, format("stringData")),
    ] {
        stored::create(client, &format!("{NAMESPACE}/{resource}"), name, body).await?;
    }
    for (collection, body) in rights() {
        let path = format!("/apis/rbac.authorization.k8s.io/v1/{collection}/{RIGHTS}");
        object::write(client, Verb::Put, &path, &body).await?;
    }
    let state = State::load(client).await?;
    if state.is_rotating() {
        return Ok("a rotation is under way already; see `keylet signing-key status`");
    }
    state.change(client, &[("requested", Some(&timestamp(dialer.clock.now().cluster.seconds())))]).await?;
    Ok(
        "asked the signingkey controller for a new key; run `keylet signing-key sync --wait` on each control-plane host",
    )
}

/// Each with its collection.
fn rights() -> [(&'static str, Node); 5] {
    let object = |members: &str| {
        document::parse(format!("{{metadata: {{name: '{RIGHTS}'}}, {members}}}").as_bytes())
            .unwrap_or_default()
    };
    let binding = |kind, role| {
        object(&format!(
            "roleRef: {{kind: {kind}, name: '{role}'}}, subjects: [{{kind: Group, name: 'keylet:controllers'}}, \
             {{kind: ServiceAccount, namespace: keylet-system, name: keylet-controller}}]"
        ))
    };
    let own = "rules: [{apiGroups: [''], resources: [secrets, configmaps], resourceNames: [signing-keys], \
        verbs: [get, list, watch, patch]}, \
        {apiGroups: [''], resources: [configmaps], resourceNames: [api-servers], verbs: [get]}]";
    let leases = "rules: [{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}]";
    [
        ("namespaces/keylet-system/roles", object(own)),
        ("namespaces/keylet-system/rolebindings", binding("Role", RIGHTS)),
        ("namespaces/kube-system/roles", object(leases)),
        ("namespaces/kube-system/rolebindings", binding("Role", RIGHTS)),
        ("clusterrolebindings", binding("ClusterRole", "system:service-account-issuer-discovery")),
    ]
}
