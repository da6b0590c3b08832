//! Where keylet's own tokens are safe: which kind a cluster needs, and which existing ones go round keylet's rules.

use keylet_kube::api::ApiError;
use keylet_kube::pki::{TokenAccount, TokenRole};
use keylet_kube::problem::{Problem, Reason};

use crate::abbreviate;
use crate::api::access_review::User;
use crate::api::bootstrap_token::{self, TokenSecret};
use crate::api::token::{Token, bootstrap_group};
use crate::client::{AdminClient, AdminError};
use crate::distribution::Distribution;

/// The two kinds of token with which a box can submit a CSR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Bootstrap,
    ServiceAccount,
}

impl TokenKind {
    /// The kind that keylet's own tokens need on `distribution`.
    ///
    /// Every bootstrap token is in `system:bootstrappers`. The supervisor of k3s and RKE2 signs certificates for
    /// that group, and k0s has any node's name approved for it.
    pub fn safe_on(distribution: Distribution) -> Self {
        match distribution {
            Distribution::K3s | Distribution::Rke2 | Distribution::K0s => Self::ServiceAccount,
            Distribution::Other => Self::Bootstrap,
        }
    }

    /// The user that a token of this kind and role authenticates as.
    pub fn user(self, role: TokenRole, id: &str) -> User {
        match self {
            Self::Bootstrap => {
                User::new(&format!("system:bootstrap:{id}"), &[bootstrap_group(role), "system:bootstrappers"])
            }
            Self::ServiceAccount => {
                let account = TokenAccount { role, id: id.to_owned() };
                User::new(&account.user(), &[TokenAccount::GROUP, "system:serviceaccounts"])
            }
        }
    }
}

/// Fails if kube-controller-manager would approve the CSRs of such a token, whatever name they ask for.
pub async fn ensure_not_auto_approved(
    client: &mut AdminClient,
    kind: TokenKind,
    role: TokenRole,
    id: &str,
) -> Result<(), AdminError> {
    if kind.user(role, id).gets_any_node_name(client).await?.is_none() {
        return Ok(());
    }
    let (group, too_wide) = match kind {
        TokenKind::Bootstrap => (bootstrap_group(role), "system:bootstrappers"),
        TokenKind::ServiceAccount => (TokenAccount::GROUP, "service accounts or system:authenticated"),
    };
    Err(Problem::new(
        Reason::NotSafe,
        format_args!("this cluster approves any node name for a token in {group}"),
        format_args!(
            "bind certificatesigningrequests/nodeclient only to the groups that need it, not to {too_wide}"
        ),
    )
    .into())
}

/// Fails if the recovery token that this cluster would be given could get a certificate by itself.
pub async fn ensure_recovery_is_safe(client: &mut AdminClient) -> Result<(), AdminError> {
    let kind = TokenKind::safe_on(Distribution::detect(client).await?);
    ensure_not_auto_approved(client, kind, TokenRole::Recovery, "keylet").await
}

/// The valid `--for` and recovery tokens that are bootstrap tokens, where `distribution` makes that unsafe.
pub async fn unsafe_tokens(
    client: &mut AdminClient,
    distribution: Distribution,
) -> Result<Vec<Token>, ApiError> {
    let mut tokens = Vec::new();
    if TokenKind::safe_on(distribution) == TokenKind::ServiceAccount {
        client.list(bootstrap_token::ALL, |secret: TokenSecret| tokens.push(Token::from(&secret))).await?;
    }
    let now = client.clock().now().cluster.seconds();
    let is_keylets = |token: &Token| TokenRole::ALL.into_iter().any(|role| token.has_role(role));
    tokens.retain(|token| is_keylets(token) && token.authenticates && token.is_valid_at(now));
    Ok(tokens)
}

/// What the [`unsafe_tokens`] allow, with the steps to replace them. `None` if there are none.
pub fn describe_unsafe(distribution: Distribution, tokens: &[Token]) -> Option<Problem> {
    let ids = |role| -> Vec<&str> {
        tokens.iter().filter(|token| token.has_role(role)).map(|token| token.id.as_str()).collect()
    };
    let (named, recovery) = (ids(TokenRole::Named), ids(TokenRole::Recovery));
    let mut steps =
        vec!["upgrade keylet on the controller and the boxes, and run `keylet cluster init`".to_owned()];
    if !recovery.is_empty() {
        steps.push("run `keylet token rotate` unless you have, and once the boxes have checked in, `keylet token prune`".to_owned());
    }
    if !named.is_empty() {
        steps
            .push(format!("run `keylet token delete {}`, and create each again with --for", named.join(" ")));
    }
    let issuer = if distribution.has_supervisor() { "its supervisor signs" } else { "it approves" };
    let cause = format!(
        "keylet's bootstrap tokens {} are unsafe on {distribution}: {issuer} certificates for anyone in \
         system:bootstrappers, whatever name a token is for",
        abbreviate(&[recovery, named].concat())
    );
    (!tokens.is_empty()).then(|| Problem::new(Reason::NotSafe, cause, steps.join("; then ")))
}

/// As [`describe_unsafe`], for the cluster of `client`.
pub async fn find_unsafe(client: &mut AdminClient) -> Result<Option<Problem>, ApiError> {
    let distribution = Distribution::detect(client).await?;
    Ok(describe_unsafe(distribution, &unsafe_tokens(client, distribution).await?))
}

/// Logs what [`find_unsafe`] finds. A failure to look does not fail the command that this accompanies.
pub async fn warn_of_unsafe(client: &mut AdminClient) {
    match find_unsafe(client).await {
        Ok(Some(problem)) => log::warn!("UNSAFE: {problem}"),
        Ok(None) => {}
        Err(error) => log::warn!("cannot look for unsafe tokens: {error}"),
    }
}
