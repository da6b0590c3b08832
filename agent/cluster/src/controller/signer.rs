//! `bootstrapsigner`: one signature in `cluster-info` for each token that may sign.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits::controller;
use keylet_kube::api::bootstrap_token::{self, PREFIX, Token};
use keylet_kube::api::{Client, Verb, object};
use keylet_kube::clock::Clock;
use keylet_kube::json::Shape;
use keylet_kube::pki::BootstrapToken;
use keylet_kube::yaml::{Data, Value};
use zeroize::Zeroizing;

use super::{ListWatch, Pass, Reconciler, Reflector, Session, Task, token_feed};

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-public/configmaps";
const KEY_PREFIX: &str = "jws-kubeconfig-";
const TRUCE: i64 = controller::EXPIRY_TRUCE.as_secs() as i64;

struct Signer;

pub fn start(session: &Session) -> Task<'_> {
    let info = ListWatch {
        path: format!("{CONFIG_MAPS}?fieldSelector=metadata.name%3Dcluster-info"),
        shape: Shape::Members(&[("metadata", object::IDENTIFIERS), ("data", Shape::All)]),
        capacity: controller::CONFIG_MAP_BYTES,
        digest: Some,
    };
    session.run("bootstrapsigner", vec![token_feed(digest), info], Box::new(Signer))
}

impl Reconciler for Signer {
    fn reconcile<'a>(
        &'a mut self,
        client: &'a mut Client,
        seen: &'a [Reflector],
        clock: &'a Clock,
    ) -> Pass<'a> {
        Box::pin(async move {
            let Some(info) = seen[1].get("cluster-info") else { return Ok(None) };
            let Some(content) = info.get("data").text_at("kubeconfig") else { return Ok(None) };
            let now = clock.now().cluster.seconds();
            let (differences, due) = compare(info.get("data"), content, &seen[0], now);
            let mut changes = Vec::new();
            for Difference { id, present, mut wanted } in differences {
                // Another signer may have heard of a token sooner. Undoing its work would start a fight.
                if present.is_none() || wanted.is_none() {
                    let token = bootstrap_token::get_secret(client, &id).await?.and_then(digest);
                    wanted = token.and_then(|token| signature(&id, &token, content, present.is_some(), now));
                }
                if wanted != present {
                    changes.push((format!("{KEY_PREFIX}{id}"), wanted.into()));
                }
            }
            if !changes.is_empty() {
                let count = changes.len();
                let patch =
                    object::data_patch(object::metadata(&info, "resourceVersion"), Data::Map(changes).into());
                object::write(client, Verb::Merge, &format!("{CONFIG_MAPS}/cluster-info"), &patch).await?;
                log::info!("bootstrapsigner: changed {count} of the signatures in cluster-info");
            }
            Ok(due)
        })
    }
}

struct Difference {
    id: String,
    present: Option<String>,
    wanted: Option<String>,
}

/// Also returns how soon a signature will be stale.
fn compare(data: &Value, content: &str, tokens: &Reflector, now: i64) -> (Vec<Difference>, Option<Duration>) {
    // The server writes the keys in order.
    let mut present: Vec<_> = data
        .members()
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(KEY_PREFIX)?, value.text())))
        .collect();
    let (mut differences, mut soonest) = (Vec::new(), None::<i64>);
    let mut note = |id: &str, present: Option<&str>, wanted: Option<String>| {
        if wanted.as_deref() != present {
            differences.push(Difference { id: id.to_owned(), present: present.map(str::to_owned), wanted });
        }
    };
    tokens.each(&mut |name, token| {
        let id = name.strip_prefix(PREFIX).unwrap_or_default();
        let found =
            present.binary_search_by(|(key, _)| (*key).cmp(id)).ok().and_then(|at| present[at].1.take());
        note(id, found, signature(id, token, content, found.is_some(), now));
        let left = token.get("end").integer().map(|end| end + TRUCE - now).filter(|left| *left > 0);
        soonest = soonest.into_iter().chain(left).min();
    });
    present.into_iter().for_each(|(id, stale)| note(id, stale, None));
    (differences, soonest.map(super::sleep_for))
}

fn digest(secret: Value) -> Option<Value> {
    let token = Token::from_node(&secret);
    let key = secret.get("data").text_at("token-secret").into();
    (token.signs && !token.id.is_empty()).then(|| Value::map([("key", key), ("end", token.expires.into())]))
}

fn signature(id: &str, token: &Value, content: &str, is_present: bool, now: i64) -> Option<String> {
    let key = Zeroizing::new(BASE64_STANDARD.decode(token.text_at("key")?).ok()?);
    let now = if is_present { now - TRUCE } else { now + TRUCE };
    token
        .get("end")
        .integer()
        .is_none_or(|end| end > now)
        .then(|| BootstrapToken::signature(id, &key, content))
}
