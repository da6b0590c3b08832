//! Warnings about clients that may depend on an old CA but never check in, so that no step can wait for them.

use keylet_kube::api::ApiError;
use keylet_kube::api::object::PartialObjectMetadata;
use keylet_kube::pki::TokenRole;

use super::plan::Observations;
use crate::AdminClient;
use crate::abbreviate;
use crate::api::account_token;
use crate::api::bootstrap_token::{self, Token, TokenSecret};

/// A warning each for the Nodes of real kubelets, for listed boxes that have not enrolled, and for tokens that predate
/// the new CA if no link leads to that.
pub async fn unmanaged_clients(client: &mut AdminClient, observed: &Observations) -> Vec<String> {
    let nodes = warning(
        "Nodes that keylet does not keep",
        other_nodes(client, observed).await,
        "give their kubelets the new CA yourself",
    );
    let certain = nodes.into_iter().chain(observed.unenrolled_warning.clone());
    let is_linked = |old: &String| {
        observed.links.iter().any(|link| link.from == *old && observed.new_cas.contains(&link.to))
    };
    if observed.old_cas.iter().all(is_linked) && !observed.links.is_empty() {
        return certain.collect();
    }
    let tokens = warning(
        "live tokens older than the new CA",
        tokens_older_than(client, observed.record.published_at).await,
        "a box on a shelf with one knows only the old CA or its pin, and needs a link",
    );
    certain.chain(tokens).collect()
}

fn warning(what: &str, found: Result<Vec<String>, ApiError>, remedy: &str) -> Option<String> {
    match found {
        Err(error) => Some(format!("cannot look for {what}: {error}")),
        Ok(names) if names.is_empty() => None,
        Ok(names) => Some(format!("{what}: {}; {remedy}", abbreviate(&names))),
    }
}

/// The names of the Nodes that belong to no box.
async fn other_nodes(client: &mut AdminClient, observed: &Observations) -> Result<Vec<String>, ApiError> {
    let nodes = observed.boxes.iter().filter(|it| it.is_node);
    let mut boxes: Vec<_> = nodes.map(|it| &it.name).chain(&observed.skipped_boxes).collect();
    boxes.sort_unstable();
    let mut names = Vec::new();
    let keep = |node: PartialObjectMetadata| {
        if boxes.binary_search(&&node.metadata.name).is_err() {
            names.push(node.metadata.name);
        }
    };
    client.list("/api/v1/nodes", keep).await?;
    Ok(names)
}

/// The ids of the valid tokens that were made by `time`, which a box that has not joined yet may hold.
///
/// The fleet's recovery token is left out: only boxes that check in have it.
async fn tokens_older_than(client: &mut AdminClient, time: i64) -> Result<Vec<String>, ApiError> {
    let mut tokens = account_token::list(client).await?;
    client.list(bootstrap_token::ALL, |secret: TokenSecret| tokens.push(Token::from(&secret))).await?;
    let now = client.clock().now().cluster.seconds();
    tokens.retain(|token| {
        token.created <= Some(time) && token.is_valid_at(now) && !token.has_role(TokenRole::Recovery)
    });
    Ok(tokens.into_iter().map(|token| token.id).collect())
}
