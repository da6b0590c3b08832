//! `keylet signing-key rotate`: prepares the cluster for a rotation, and asks the controller for a new key.

use super::manager;
use super::server::PROBE_ACCOUNT;
use super::state::KeyState;
use crate::api::manifest::{Kind, Manifest};
use crate::api::rbac::Verb::{Get, List, Patch, Watch};
use crate::api::rbac::{PolicyRule, api_group};
use crate::api::{SYSTEM_NAMESPACE, grant};
use crate::rollout::roster::Roster;
use crate::rollout::stored;
use crate::{AdminClient, AdminError};

/// Creates whatever a rotation needs, and requests one. Returns the message for the administrator.
pub async fn rotate(client: &mut AdminClient) -> Result<&'static str, AdminError> {
    Roster::warn_if_incomplete(client).await;
    stored::create_if_absent(
        client,
        Manifest::new(Kind::ServiceAccount, Some(SYSTEM_NAMESPACE), PROBE_ACCOUNT),
    )
    .await?;
    KeyState::create_if_absent(client).await?;
    for manifest in controller_rights() {
        manifest.apply(client).await?;
    }
    let state = KeyState::load(client).await?;
    if state.is_rotating() {
        return Ok("a rotation is under way already; see `keylet signing-key status`");
    }
    // Whether there is a token controller is best found out now, while nothing is restarting.
    manager::ask(client).await?;
    state.request_rotation(client).await?;
    Ok(
        "asked the signingkey controller for a new key; run `keylet signing-key sync --wait` on each control-plane host",
    )
}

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
