//! Checks, by access reviews, whose CSRs are approved without keylet's controller.

use keylet_kube::api::ApiError;
use keylet_kube::identity::Identity;
use keylet_kube::pki::TokenRole;

use super::finding::Finding;
use crate::api::access_review::User;
use crate::api::bootstrap_token::{KUBEADM_GROUP, NAMED_GROUP, RECOVERY_GROUP};
use crate::client::AdminClient;
use crate::distribution::Distribution;
use crate::init;
use crate::tokens::safety::{self, TokenKind};

/// Checks that nothing that a thief finds on a box has its requests approved for any name, or approves them itself.
pub async fn check_not_too_wide(client: &mut AdminClient) -> Result<Finding, ApiError> {
    let distribution = Distribution::detect(client).await?;
    // Where keylet makes no bootstrap tokens, their rights matter only while an earlier one is left.
    let has_bootstrap_tokens = TokenKind::safe_on(distribution) == TokenKind::Bootstrap
        || !safety::unsafe_tokens(client, distribution).await?.is_empty();
    let mut holders = Vec::new();
    if has_bootstrap_tokens {
        holders.push(("a --for token", User::token_in(NAMED_GROUP)));
        holders.push(("the recovery token", User::token_in(RECOVERY_GROUP)));
    }
    holders.extend([
        (
            "a service-account token of keylet's",
            TokenKind::ServiceAccount.user(TokenRole::Recovery, "keylet"),
        ),
        ("a node", User::node()),
        ("a device", User::new("keylet:device:keylet-check", &[Identity::DEVICES])),
        ("a component", User::new("keylet-check", &[Identity::COMPONENTS])),
    ]);
    let mut too_wide = Vec::new();
    for (who, user) in &holders {
        if let Some(reason) = user.gets_any_node_name(client).await? {
            too_wide.push(format!("{who} gets a certificate for any node's name ({reason})"));
            continue;
        }
        for verb in ["update", "patch"] {
            if let Some(reason) = user.may_on_csrs(client, verb, "approval").await? {
                too_wide.push(format!("{who} may {verb} the approval of CSRs ({reason})"));
                break;
            }
        }
    }
    if !too_wide.is_empty() {
        return Ok(Finding::fails(
            too_wide.join("; "),
            format_args!(
                "delete or narrow that binding: only the group of ordinary join tokens, such as {KUBEADM_GROUP}, \
                 may have `nodeclient`"
            ),
        ));
    }
    let joins = match User::token_in(KUBEADM_GROUP).gets_any_node_name(client).await? {
        Some(reason) => format!("joins are open, so a token without --for enrols any name ({reason})"),
        None => "joins are not open to a token without --for".to_owned(),
    };
    Ok(Finding::holds(format_args!("Kubernetes approves no other name for any of them; {joins}")))
}

/// Checks that a node may ask for its renewal, and that kube-controller-manager approves it.
pub async fn check_renewal(client: &mut AdminClient) -> Result<Finding, ApiError> {
    if User::node().may_on_csrs(client, "create", "").await?.is_none() {
        return Ok(Finding::fails("a node may not create a CSR", "run `keylet cluster init`"));
    }
    Ok(match User::node().may_on_csrs(client, "create", "selfnodeclient").await? {
        Some(reason) => Finding::holds(format_args!("a node's renewal is approved automatically ({reason})")),
        None => Finding::fails(
            "a node's renewal waits for a person's approval; a device's does not",
            format_args!("run {}", init::renewal_remedy()),
        ),
    })
}
