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
use keylet_kube::api::Client;
use keylet_kube::calendar::timestamp;
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;

use super::rollout::roster::Roster;
use super::rollout::stored::{self, FORMAT};
use crate::AdminError;
use crate::api::manifest::{Kind, Manifest};
use crate::api::rbac::Verb::{Get, List, Patch, Watch};
use crate::api::rbac::{PolicyRule, api_group};
use crate::api::{SYSTEM_NAMESPACE, grant};
pub use controller::run as run_controller;
pub use prune::prune;
use state::State;
pub use status::status;
pub use sync::{Host, sync};

/// What the controller needs. It is granted only in a cluster that rotates its key.
fn controller_rights() -> Vec<Manifest> {
    const NAME: &str = "keylet:signing-keys";
    let subjects = grant::controller_subjects();
    let own_state = [
        PolicyRule::new(&[Get, List, Watch, Patch], api_group::CORE, &["secrets", "configmaps"])
            .named(&["signing-keys"]),
        PolicyRule::new(&[Get], api_group::CORE, &["configmaps"]).named(&["api-servers"]),
    ];
    let list_leases = PolicyRule::new(&[List], api_group::COORDINATION, &["leases"]);
    let mut all = grant::role(SYSTEM_NAMESPACE, NAME, &subjects, &own_state).to_vec();
    all.extend(grant::role("kube-system", NAME, &subjects, &[list_leases]));
    all.push(grant::cluster_role_binding(NAME, &subjects, "system:service-account-issuer-discovery"));
    all
}

/// Makes whatever a rotation needs, and asks the controller for one. Returns what to tell the operator.
pub async fn rotate(client: &mut Client, dialer: &Dialer) -> Result<&'static str, AdminError> {
    Roster::warn_if_short(client).await;
    for (kind, name, data) in [
        (Kind::ServiceAccount, server::PROBE_ACCOUNT, Value::default()),
        (Kind::ConfigMap, state::NAME, Value::map([("v", FORMAT.into())])),
        (Kind::Secret, state::NAME, Value::map([("v", BASE64_STANDARD.encode(FORMAT).into())])),
    ] {
        stored::ensure(client, kind, name, data).await?;
    }
    for manifest in controller_rights() {
        manifest.apply(client).await?;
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
