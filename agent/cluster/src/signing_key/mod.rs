//! Rotating the key that signs service-account tokens: `rotate` asks, the controller makes, publishes and promotes
//! a key, `sync` carries each change to one host, and `prune` drops old keys.

mod change;
mod controller;
mod files;
mod prune;
mod public;
mod server;
mod state;
mod status;
mod sync;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::api::{Client, rbac};
use keylet_kube::calendar::timestamp;
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;

use super::rollout::roster::Roster;
use super::rollout::stored::{self, FORMAT};
use super::{AdminError, init};
pub use controller::start;
pub use prune::prune;
use state::State;
pub use status::status;
pub use sync::{Host, sync};

const CONTROLLER: &str = "keylet-system/keylet-controller keylet:controllers";
/// What the controller needs, by namespace. It is granted only in a cluster that rotates its key.
const GRANTS: [(&str, &str); 3] = [
    ("keylet-system", "get,list,watch,patch secrets,configmaps signing-keys\nget configmaps api-servers"),
    ("kube-system", "list leases@coordination.k8s.io"),
    ("", "system:service-account-issuer-discovery"),
];

/// Makes whatever a rotation needs, and asks the controller for one. Returns what to tell the operator.
pub async fn rotate(client: &mut Client, dialer: &Dialer) -> Result<&'static str, AdminError> {
    Roster::warn_if_short(client).await;
    for (kind, name, data) in [
        ("ServiceAccount", server::PROBE_ACCOUNT, Value::default()),
        ("ConfigMap", state::NAME, Value::map([("v", FORMAT.into())])),
        ("Secret", state::NAME, Value::map([("v", BASE64_STANDARD.encode(FORMAT).into())])),
    ] {
        stored::ensure(client, kind, name, data).await?;
    }
    for (namespace, rules) in GRANTS {
        for manifest in rbac::grant(namespace, "keylet:signing-keys", CONTROLLER, rules) {
            init::apply(client, &manifest).await?;
        }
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
