//! The `bootstrapsigner` controller, which keeps one signature in `cluster-info` for each token that may sign.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;

use keylet_core::limits::controller;
use keylet_kube::api::{Filtered, ObjectMeta, cluster_info};
use keylet_kube::json::Shape;
use keylet_kube::pki::BootstrapToken;
use serde::{Deserialize, Serialize};

use crate::api::bootstrap_token::{self, Token, TokenSecret};
use crate::api::secret::SecretValue;
use crate::client::AdminClient;
use crate::reconciler::{CacheEntry, ControllerRunner, ReconcileResult, Reflector, requeue_after};

const ONLY_CLUSTER_INFO: &str =
    "/api/v1/namespaces/kube-public/configmaps?fieldSelector=metadata.name%3Dcluster-info";
/// The key of a signature is this and the token's id.
const KEY_PREFIX: &str = "jws-kubeconfig-";
const EXPIRY_MARGIN: i64 = controller::EXPIRY_MARGIN.as_secs() as i64;

/// The whole of `cluster-info`, with every signature.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct ClusterInfo {
    metadata: ObjectMeta,
    data: BTreeMap<String, String>,
}

/// A merge patch of `cluster-info`, in which `None` removes a signature.
#[derive(Serialize)]
struct SignaturePatch {
    metadata: ObjectMeta,
    data: BTreeMap<String, Option<String>>,
}

/// A token that may sign.
#[derive(PartialEq)]
struct SigningToken {
    secret: SecretValue,
    /// Unix seconds.
    expires: Option<i64>,
}

/// A token whose signature in `cluster-info` is not the one that it should have.
struct Difference<'a> {
    id: String,
    present: Option<&'a String>,
    wanted: Option<String>,
}

/// Runs the controller for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let (tokens, infos) =
        (Reflector::new(bootstrap_token::ALL), Reflector::<Rc<ClusterInfo>>::new(ONLY_CLUSTER_INFO));
    let reconcile = async |client: &mut AdminClient| match infos.get("cluster-info") {
        Some(info) => update_signatures(client, &info, &tokens).await,
        None => Ok(None),
    };
    runner.run("bootstrapsigner", &[&tokens, &infos], reconcile).await
}

async fn update_signatures(
    client: &mut AdminClient,
    info: &ClusterInfo,
    tokens: &Reflector<SigningToken>,
) -> ReconcileResult {
    let Some(kubeconfig) = info.data.get("kubeconfig") else { return Ok(None) };
    let now = client.clock().now().cluster.seconds();
    let next_expiry = seconds_to_next_expiry(tokens, now);
    let mut changes = BTreeMap::new();
    for Difference { id, present, mut wanted } in differences(info, kubeconfig, tokens, now) {
        // Another signer's cache may be newer than this one's, and each would undo the other's work.
        // So the token is read afresh before its signature is added or removed.
        if present.is_none() || wanted.is_none() {
            let token = bootstrap_token::get_secret(client, &id).await?.and_then(SigningToken::from_object);
            wanted = token.and_then(|token| token.signature(&id, kubeconfig, present.is_some(), now));
        }
        if wanted.as_ref() != present {
            changes.insert(format!("{KEY_PREFIX}{id}"), wanted);
        }
    }
    if !changes.is_empty() {
        let patch = SignaturePatch {
            metadata: ObjectMeta::at_version(&info.metadata.resource_version),
            data: changes,
        };
        client.patch(cluster_info::PATH, &patch).await?;
        log::info!("bootstrapsigner: changed {} of the signatures in cluster-info", patch.data.len());
    }
    Ok(next_expiry.map(requeue_after))
}

fn differences<'a>(
    info: &'a ClusterInfo,
    kubeconfig: &str,
    tokens: &Reflector<SigningToken>,
    now: i64,
) -> Vec<Difference<'a>> {
    // Sorted by token id, as the map is. Each signature is taken out when its token is seen.
    let mut unmatched: Vec<_> = info
        .data
        .iter()
        .filter_map(|(key, signature)| Some((key.strip_prefix(KEY_PREFIX)?, Some(signature))))
        .collect();
    let mut differences = Vec::new();
    tokens.for_each(|name, token| {
        let id = name.strip_prefix(bootstrap_token::NAME_PREFIX).unwrap_or_default();
        let present =
            unmatched.binary_search_by_key(&id, |(id, _)| id).ok().and_then(|at| unmatched[at].1.take());
        let wanted = token.signature(id, kubeconfig, present.is_some(), now);
        if wanted.as_ref() != present {
            differences.push(Difference { id: id.to_owned(), present, wanted });
        }
    });
    let stale = |(id, signature): (&str, Option<_>)| {
        Some(Difference { id: id.to_owned(), present: Some(signature?), wanted: None })
    };
    differences.extend(unmatched.into_iter().filter_map(stale));
    differences
}

/// How soon the next signature is to be removed.
fn seconds_to_next_expiry(tokens: &Reflector<SigningToken>, now: i64) -> Option<i64> {
    let mut soonest = None;
    tokens.for_each(|_, token| {
        let left = token.expires.map(|expires| expires + EXPIRY_MARGIN - now).filter(|left| *left > 0);
        soonest = soonest.into_iter().chain(left).min();
    });
    soonest
}

impl SigningToken {
    /// The signature that the token should have. Close to its expiry, it keeps one but is not given one.
    fn signature(&self, id: &str, kubeconfig: &str, has_one: bool, now: i64) -> Option<String> {
        let secret = self.secret.bytes()?;
        let now = if has_one { now - EXPIRY_MARGIN } else { now + EXPIRY_MARGIN };
        self.expires
            .is_none_or(|expires| expires > now)
            .then(|| BootstrapToken::signature(id, &secret, kubeconfig))
    }
}

impl CacheEntry for SigningToken {
    type Object = TokenSecret;

    fn from_object(secret: TokenSecret) -> Option<Self> {
        let token = Token::from(&secret);
        (token.signs && !token.id.is_empty())
            .then(|| Self { secret: secret.into_token_secret(), expires: token.expires })
    }
}

/// It is shared, not copied: with thousands of signatures it is large.
impl CacheEntry for Rc<ClusterInfo> {
    type Object = ClusterInfo;

    fn from_object(info: ClusterInfo) -> Option<Self> {
        Some(Rc::new(info))
    }
}

impl Filtered for ClusterInfo {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("metadata", ObjectMeta::IDENTIFIERS), ("data", Shape::All)]);
    const MAX_BYTES: usize = controller::CONFIG_MAP_BYTES;
}

impl AsRef<ObjectMeta> for ClusterInfo {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}
