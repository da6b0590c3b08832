//! What the cluster stores of its signing keys: a ConfigMap of public halves, and a Secret.
//!
//! The hosts' turn is in the Secret with the private keys, so that one compare-and-swap settles a race between a
//! promotion and a host that starts a change which it may have to undo.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::api::{ApiError, Client};
use keylet_kube::pki::PrivateKey;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::Value;

use super::public::{self, PublicKey};
use crate::AdminError;
use crate::rollout::stored::decoded;
use crate::rollout::stored::{self, damaged};

pub const NAME: &str = "signing-keys";
const SECRET_PATH: &str = "/api/v1/namespaces/keylet-system/secrets/signing-keys";
const BUNDLE_PATH: &str = "/api/v1/namespaces/keylet-system/configmaps/signing-keys";
const SECRET: &str = "Secret keylet-system/signing-keys";
const BUNDLE: &str = "ConfigMap keylet-system/signing-keys";

#[derive(Default)]
pub struct State {
    pub is_requested: bool,
    /// Made, and not to be signed with yet.
    pub next: Option<PrivateKey>,
    /// `None` until the first promotion: the key that the cluster began with never leaves its hosts.
    pub current: Option<PrivateKey>,
    /// The id of every key that is or was the current one.
    pub promoted: Vec<String>,
    /// The host that is changing its files.
    pub turn: Option<String>,
    pub keys: Vec<PublicKey>,
    /// Ids that stay out of `keys`, though a host may still have them.
    pub pruned: Vec<String>,
    secret: Value,
    bundle: Value,
}

impl State {
    /// Empty before the first `rotate`.
    pub async fn load(client: &mut Client) -> Result<Self, AdminError> {
        let secret = stored::get(client, SECRET_PATH).await?.unwrap_or_default();
        Self::parse(secret, stored::get(client, BUNDLE_PATH).await?.unwrap_or_default())
    }

    fn parse(secret: Value, bundle: Value) -> Result<Self, AdminError> {
        let (text, data) =
            (|key| Some(decoded(&secret, key)).filter(|text| !text.is_empty()), bundle.get("data"));
        stored::check_format(SECRET, text("v").as_ref().map(|version| version.trim()))?;
        stored::check_format(BUNDLE, data.text_at("v"))?;
        let key = |name| {
            let key = text(name).map(|pem| PrivateKey::from_pem(pem.as_bytes())).transpose();
            key.map_err(|error| damaged(SECRET, &format_args!("{name}: {error}")))
        };
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        let pem = data.text_at("keys.pem").unwrap_or_default();
        Ok(Self {
            is_requested: text("requested").is_some(),
            next: key("next.key")?,
            current: key("current.key")?,
            promoted: words(&text("promoted").unwrap_or_default()),
            turn: text("turn").map(|holder| holder.to_string()),
            keys: PublicKey::all_in_pem(pem.as_bytes()).map_err(|error| damaged(BUNDLE, &error))?,
            pruned: words(data.text_at("pruned").unwrap_or_default()),
            secret,
            bundle,
        })
    }

    pub fn require_set_up(&self) -> Result<(), Problem> {
        match (self.secret.is_null(), self.bundle.is_null()) {
            (false, false) => Ok(()),
            (has_no_secret, _) => Err(Problem::new(
                Reason::NotFound,
                format_args!("there is no {}", if has_no_secret { SECRET } else { BUNDLE }),
                "run `keylet signing-key rotate`",
            )),
        }
    }

    pub fn is_rotating(&self) -> bool {
        self.is_requested || self.next.is_some()
    }

    pub fn next_public(&self) -> Option<PublicKey> {
        self.next.as_ref().map(PublicKey::of)
    }

    pub fn current_public(&self) -> Option<PublicKey> {
        self.current.as_ref().map(PublicKey::of)
    }

    /// Takes in the current key, and those of `found` that were not pruned. Says whether any was missing.
    pub fn adopt(&mut self, found: &[PublicKey]) -> bool {
        let (before, current) = (self.keys.len(), self.current_public());
        for key in found.iter().filter(|key| !self.pruned.contains(&key.id)).chain(&current) {
            key.add_to(&mut self.keys);
        }
        self.keys.len() > before
    }

    pub async fn store_bundle(&self, client: &mut Client) -> Result<(), ApiError> {
        let data =
            [("keys.pem", public::to_pem(&self.keys).into()), ("pruned", self.pruned.join("\n").into())];
        stored::swap(client, BUNDLE_PATH, &self.bundle, Value::map([("data", Value::map(data))])).await
    }

    /// Sets or removes values of the Secret, all at once, unless it has changed since it was read.
    pub async fn change(&self, client: &mut Client, values: &[(&str, Option<&str>)]) -> Result<(), ApiError> {
        let encode = |(key, value): &(&str, Option<&str>)| {
            ((*key).to_owned(), value.map(|value| BASE64_STANDARD.encode(value)).into())
        };
        let data = keylet_kube::yaml::Data::Map(values.iter().map(encode).collect());
        stored::swap(client, SECRET_PATH, &self.secret, Value::map([("data", data.into())])).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_stays_readable() {
        let (current, next) = (PrivateKey::generate().unwrap(), PrivateKey::generate().unwrap());
        let encode = |key: &PrivateKey| BASE64_STANDARD.encode(key.to_pem().expose());
        let secret = format!(
            "data: {{v: MQ==, requested: eA==, turn: aG9zdA==, promoted: YQpi, current.key: {}, next.key: {}, later: eA==}}",
            encode(&current),
            encode(&next)
        );
        let pem = public::to_pem(&[PublicKey::of(&current)]);
        let bundle = format!("data: {{v: '1', keys.pem: {pem:?}, pruned: \"c\\nd\"}}");
        let [secret, bundle] =
            [secret, bundle].map(|text| keylet_kube::yaml::parse(text.as_bytes()).unwrap());
        let state = State::parse(secret, bundle).ok().unwrap();
        assert!(state.is_requested);
        assert_eq!(state.keys, [PublicKey::of(&current)]);
        assert_eq!((state.current, state.next, state.turn), (Some(current), Some(next), Some("host".into())));
        assert_eq!([state.promoted, state.pruned], [["a", "b"], ["c", "d"]]);
    }
}
