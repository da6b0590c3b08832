//! SubjectAccessReviews: what another user may do with CSRs, and which binding allows it. Nothing is stored.

use keylet_core::limits;
use keylet_kube::api::access_review::{self, Review};
use keylet_kube::api::{ApiError, Client, Filtered, Verb};
use keylet_kube::identity::Identity;
use keylet_kube::json::Shape;
use serde::Deserialize;

/// A user with its groups, as the API server sees it after authentication.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub groups: Vec<String>,
}

#[derive(Deserialize)]
struct Reply {
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    allowed: bool,
    reason: Option<String>,
}

impl Filtered for Reply {
    const SHAPE: Shape<'static> = Shape::Members(&[(
        "status",
        Shape::Members(&[("allowed", Shape::All), ("reason", Shape::ShortText)]),
    )]);
    const MAX_BYTES: usize = limits::OBJECT_BYTES;
}

impl User {
    /// The user `name`, in `groups` and in `system:authenticated`.
    pub fn new(name: &str, groups: &[&str]) -> Self {
        let groups = groups.iter().chain(&["system:authenticated"]).map(|group| (*group).to_owned());
        Self { name: name.to_owned(), groups: groups.collect() }
    }

    /// Any bootstrap token with the extra group `group`.
    pub fn token_in(group: &str) -> Self {
        Self::new("system:bootstrap:keylet", &[group, "system:bootstrappers"])
    }

    /// Any node.
    pub fn node() -> Self {
        Self::new("system:node:keylet-check", &[Identity::NODES])
    }

    /// Whether this user may `verb` CSRs, or their `subresource`. If so, the authorizer's words for why.
    pub async fn may_on_csrs(
        &self,
        client: &mut Client,
        verb: &str,
        subresource: &str,
    ) -> Result<Option<String>, ApiError> {
        let groups: Vec<_> = self.groups.iter().map(String::as_str).collect();
        let review = Review::of_user(&self.name, &groups, verb, subresource);
        let Reply { status } = client.write(Verb::Post, access_review::PATH, &review).await?;
        let reason = status.reason.filter(|reason| !reason.is_empty());
        Ok(status.allowed.then(|| reason.unwrap_or_else(|| "the authorizer gives no reason".to_owned())))
    }

    /// Whether kube-controller-manager approves this user's request for any node's name, and if so why.
    pub async fn gets_any_node_name(&self, client: &mut Client) -> Result<Option<String>, ApiError> {
        self.may_on_csrs(client, "create", "nodeclient").await
    }
}
