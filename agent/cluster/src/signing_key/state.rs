//! What the cluster stores of its signing keys: the private keys in a Secret, and the public keys in a ConfigMap.
//!
//! The Secret also holds the *turn*, a lock that lets one host at a time change its key files. A host may have to
//! undo its change, so no key may be promoted meanwhile. With the turn and the keys in one object, a single
//! compare-and-swap settles that race.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::api::ApiError;
use keylet_kube::api::object::ObjectMeta;
use keylet_kube::calendar::timestamp;
use keylet_kube::pki::PrivateKey;
use keylet_kube::problem::{Problem, Reason};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::public_key::{self, PublicKey};
use crate::api::SYSTEM_NAMESPACE;
use crate::api::manifest::{Kind, Manifest};
use crate::api::secret::SecretValue;
use crate::rollout::stored::{self, DataObject, FORMAT, damaged};
use crate::{AdminClient, AdminError};

const NAME: &str = "signing-keys";
const SECRET_PATH: &str = "/api/v1/namespaces/keylet-system/secrets/signing-keys";
const CONFIG_MAP_PATH: &str = "/api/v1/namespaces/keylet-system/configmaps/signing-keys";
const SECRET: &str = "Secret keylet-system/signing-keys";
const CONFIG_MAP: &str = "ConfigMap keylet-system/signing-keys";

/// The cluster's signing keys and the progress of their rotation, as last read.
///
/// Each method that writes fails with 409 if its object has changed since.
#[derive(Default)]
pub struct KeyState {
    /// Whether `rotate` has asked for a key that the controller has not made yet.
    pub is_requested: bool,
    /// The new key, which no server may sign with yet.
    pub next: Option<PrivateKey>,
    /// The key to sign with. `None` until the first promotion: the cluster's original key never leaves its hosts.
    pub current: Option<PrivateKey>,
    /// The id of every key that is or was the current one.
    pub promoted: Vec<String>,
    /// The host that is changing its key files.
    pub turn: Option<String>,
    /// The public keys that every server should accept.
    pub published: Vec<PublicKey>,
    /// The ids of the keys that must not be published again, though a host may still have them.
    pub pruned: Vec<String>,
    /// The resourceVersion of each object, if it exists.
    secret_version: Option<String>,
    config_map_version: Option<String>,
}

/// The `data` of the ConfigMap.
#[derive(Default, Serialize, Deserialize)]
struct PublicData {
    #[serde(rename = "v", skip_serializing_if = "Option::is_none")]
    format: Option<String>,
    #[serde(rename = "keys.pem", skip_serializing_if = "Option::is_none")]
    keys_pem: Option<String>,
    /// One id a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pruned: Option<String>,
}

/// The `data` of the Secret, or a merge patch of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SecretData {
    #[serde(rename = "v", skip_serializing_if = "Option::is_none")]
    format: Entry,
    /// The time of the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    requested: Entry,
    #[serde(rename = "next.key", skip_serializing_if = "Option::is_none")]
    next_key: Entry,
    #[serde(rename = "current.key", skip_serializing_if = "Option::is_none")]
    current_key: Entry,
    /// One id a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    promoted: Entry,
    #[serde(skip_serializing_if = "Option::is_none")]
    turn: Entry,
}

/// One value of the Secret. In a patch, `None` leaves it as it is, and [`REMOVE`] removes it.
type Entry = Option<Option<SecretValue>>;
const REMOVE: Entry = Some(None);

fn encode(text: &str) -> Entry {
    Some(Some(SecretValue::new(text)))
}

/// `None` for a value that is absent or empty.
fn decode(entry: &Entry) -> Option<Zeroizing<String>> {
    Some(entry.as_ref()?.as_ref()?.text()).filter(|text| !text.is_empty())
}

impl KeyState {
    /// Creates the ConfigMap and the Secret, with no keys.
    pub async fn create_if_absent(client: &mut AdminClient) -> Result<(), ApiError> {
        let manifest =
            |kind, format| Manifest::new(kind, Some(SYSTEM_NAMESPACE), NAME).with_data([("v", format)]);
        stored::create_if_absent(client, manifest(Kind::ConfigMap, FORMAT)).await?;
        stored::create_if_absent(client, manifest(Kind::Secret, &BASE64_STANDARD.encode(FORMAT))).await
    }

    /// Reads both objects. Before the first `rotate` there are none, and the state is empty.
    pub async fn load(client: &mut AdminClient) -> Result<Self, AdminError> {
        let secret = client.get(SECRET_PATH).await?;
        Ok(Self::parse(secret, client.get(CONFIG_MAP_PATH).await?)?)
    }

    fn parse(
        secret: Option<DataObject<SecretData>>,
        config_map: Option<DataObject<PublicData>>,
    ) -> Result<Self, Problem> {
        let (secret_version, secret) = secret.map(|it| (it.metadata.resource_version, it.data)).unzip();
        let (config_map_version, public) =
            config_map.map(|it| (it.metadata.resource_version, it.data)).unzip();
        let (secret, public) = (secret.unwrap_or_default(), public.unwrap_or_default());
        stored::check_format(SECRET, decode(&secret.format).as_ref().map(|format| format.trim()))?;
        stored::check_format(CONFIG_MAP, public.format.as_deref())?;
        let private_key = |name, entry| {
            let key = decode(entry).map(|pem| PrivateKey::from_pem(pem.as_bytes())).transpose();
            key.map_err(|error| damaged(SECRET, &format_args!("{name}: {error}")))
        };
        let ids = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        Ok(Self {
            is_requested: decode(&secret.requested).is_some(),
            next: private_key("next.key", &secret.next_key)?,
            current: private_key("current.key", &secret.current_key)?,
            promoted: ids(&decode(&secret.promoted).unwrap_or_default()),
            turn: decode(&secret.turn).map(|host| host.to_string()),
            published: PublicKey::all_in_pem(public.keys_pem.unwrap_or_default().as_bytes())
                .map_err(|error| damaged(CONFIG_MAP, &error))?,
            pruned: ids(&public.pruned.unwrap_or_default()),
            secret_version,
            config_map_version,
        })
    }

    /// Fails unless both objects exist.
    pub fn require_set_up(&self) -> Result<(), Problem> {
        let missing = match (&self.secret_version, &self.config_map_version) {
            (None, _) => SECRET,
            (_, None) => CONFIG_MAP,
            _ => return Ok(()),
        };
        Err(Problem::new(
            Reason::NotFound,
            format_args!("there is no {missing}"),
            "run `keylet signing-key rotate`",
        ))
    }

    /// Whether a key has been requested and not yet promoted.
    pub fn is_rotating(&self) -> bool {
        self.is_requested || self.next.is_some()
    }

    pub fn next_public(&self) -> Option<PublicKey> {
        self.next.as_ref().map(PublicKey::of)
    }

    pub fn current_public(&self) -> Option<PublicKey> {
        self.current.as_ref().map(PublicKey::of)
    }

    /// Adds to `published` the current key and those of `found` that were not pruned. Returns whether any was new.
    pub fn add_missing(&mut self, found: &[PublicKey]) -> bool {
        let (before, current) = (self.published.len(), self.current_public());
        for key in found.iter().filter(|key| !self.pruned.contains(&key.id)).chain(&current) {
            key.add_to(&mut self.published);
        }
        self.published.len() > before
    }

    /// Writes `published` and `pruned` to the ConfigMap.
    pub async fn store_public_keys(&self, client: &mut AdminClient) -> Result<(), ApiError> {
        let metadata = ObjectMeta::at_version(self.config_map_version.clone().unwrap_or_default());
        let data = PublicData {
            format: None,
            keys_pem: Some(public_key::to_pem(&self.published)),
            pruned: Some(self.pruned.join("\n")),
        };
        client.patch(CONFIG_MAP_PATH, &DataObject { metadata, data }).await
    }

    /// Asks the controller for a new key.
    pub async fn request_rotation(&self, client: &mut AdminClient) -> Result<(), ApiError> {
        let requested = encode(&timestamp(client.clock().now().cluster.seconds()));
        self.patch_secret(client, SecretData { requested, ..SecretData::default() }).await
    }

    /// Stores the key that was requested.
    pub async fn store_next(&self, client: &mut AdminClient, key: &PrivateKey) -> Result<(), ApiError> {
        let next_key = encode(key.to_pem().expose());
        self.patch_secret(client, SecretData { next_key, requested: REMOVE, ..SecretData::default() }).await
    }

    /// Makes `next` the current key.
    pub async fn promote(&self, client: &mut AdminClient, next: &PrivateKey) -> Result<(), ApiError> {
        let data = SecretData {
            current_key: encode(next.to_pem().expose()),
            next_key: REMOVE,
            promoted: encode(&[&self.promoted[..], &[PublicKey::of(next).id]].concat().join("\n")),
            ..SecretData::default()
        };
        self.patch_secret(client, data).await
    }

    /// Gives the turn to `host`, or with `None` releases it.
    pub async fn set_turn(&self, client: &mut AdminClient, host: Option<&str>) -> Result<(), ApiError> {
        self.patch_secret(client, SecretData { turn: host.map_or(REMOVE, encode), ..SecretData::default() })
            .await
    }

    async fn patch_secret(&self, client: &mut AdminClient, data: SecretData) -> Result<(), ApiError> {
        let metadata = ObjectMeta::at_version(self.secret_version.clone().unwrap_or_default());
        client.patch(SECRET_PATH, &DataObject { metadata, data }).await
    }
}

#[cfg(test)]
mod tests {
    use keylet_kube::pki::{FileKeys, KeyProvider};

    use super::*;

    #[test]
    fn the_stored_form_stays_readable() {
        let (current, next) = (FileKeys.generate().unwrap(), FileKeys.generate().unwrap());
        let encode = |key: &PrivateKey| BASE64_STANDARD.encode(key.to_pem().expose());
        let secret = format!(
            r#"{{"data": {{"v": "MQ==", "requested": "eA==", "turn": "aG9zdA==", "promoted": "YQpi",
                "current.key": "{}", "next.key": "{}", "later": "eA=="}}}}"#,
            encode(&current),
            encode(&next)
        );
        let pem = public_key::to_pem(&[PublicKey::of(&current)]);
        let config_map = format!(r#"{{"data": {{"v": "1", "keys.pem": {pem:?}, "pruned": "c\nd"}}}}"#);
        let state = KeyState::parse(
            serde_json::from_str(&secret).unwrap(),
            serde_json::from_str(&config_map).unwrap(),
        )
        .unwrap();
        assert!(state.is_requested);
        assert_eq!(state.published, [PublicKey::of(&current)]);
        assert_eq!((state.current, state.next, state.turn), (Some(current), Some(next), Some("host".into())));
        assert_eq!([state.promoted, state.pruned], [["a", "b"], ["c", "d"]]);
    }

    #[test]
    fn a_patch_names_only_what_it_sets_or_removes() {
        let patch = SecretData { next_key: encode("x"), requested: REMOVE, ..SecretData::default() };
        assert_eq!(serde_json::to_string(&patch).unwrap(), r#"{"requested":null,"next.key":"eA=="}"#);
    }
}
