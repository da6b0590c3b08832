//! Asks kube-controller-manager which key it signs with.
//!
//! Its token controller signs the tokens in Secrets, with a key that it reads once, when it becomes the leader.
//! So the probe is an empty token Secret, which the leader fills in.

use keylet_core::key_rollout::VerifierState;
use keylet_core::limits::rollout::{MANAGER_FIRST_WAIT, MANAGER_POLL, MANAGER_WAIT};
use keylet_kube::api::Pending;
use keylet_kube::api::{Filtered, ObjectMeta};
use keylet_kube::json::Shape;
use serde::{Deserialize, Serialize};

use super::public_key;
use super::server::PROBE_ACCOUNT;
use crate::AdminClient;
use crate::api::SYSTEM_NAMESPACE;
use crate::api::manifest::{Kind, Manifest};
use crate::api::secret::SecretValue;
use crate::rollout::readiness::Readiness;

/// Set on the probe's service account once the token controller has signed. From then on its silence blocks.
const SEEN: &str = "keylet/token-controller";

/// The remedy for a controller manager that does not sign with the current key.
pub const RESTART: &str = "restart kube-controller-manager on each control-plane host, and see that its \
                           --service-account-private-key-file is the file that `keylet signing-key sync` writes";

/// What the controller manager answered.
#[derive(Debug, PartialEq, Eq)]
pub enum ManagerKey {
    /// It signed with the key of this id.
    Signs(String),
    /// It signed nothing, or a token that names no key. It has signed before.
    Unknown,
    /// It has never been seen to sign: the cluster has no token controller.
    Absent,
}

/// A Secret that holds a long-lived service-account token.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TokenSecret {
    pub metadata: ObjectMeta,
    pub data: TokenData,
}

/// The `data` of a [`TokenSecret`].
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TokenData {
    /// Only the start of the token. That has the header, and is no secret.
    pub token: SecretValue,
}

#[derive(Serialize)]
struct SecretType {
    r#type: &'static str,
}

/// The probe's service account, or a merge patch of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Account {
    metadata: ObjectMeta,
}

impl Filtered for TokenSecret {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", Shape::Members(&[("name", Shape::ShortText), ("namespace", Shape::ShortText)])),
        ("data", Shape::Members(&[("token", Shape::ShortText)])),
    ]);
}

impl Filtered for Account {
    const SHAPE: Shape<'static> = Shape::Members(&[(
        "metadata",
        Shape::Members(&[("annotations", Shape::Members(&[(SEEN, Shape::ShortText)]))]),
    )]);
}

impl ManagerKey {
    /// A check that passes unless the manager signs with a key that `is_wrong`, or its key is unknown.
    pub fn check(&self, is_wrong: impl Fn(&str) -> bool) -> Readiness {
        let (state, reason) = match self {
            Self::Signs(id) if is_wrong(id) => (VerifierState::Unready, format!("it still signs with {id}")),
            Self::Unknown => (VerifierState::Unseen, "it has signed no token when asked to".to_owned()),
            Self::Signs(_) | Self::Absent => (VerifierState::Ready, String::new()),
        };
        let mut readiness = Readiness::expecting(Some(1));
        readiness.record("controller", &"kube-controller-manager", state, &reason);
        readiness
    }
}

/// Has the controller manager sign a token for an account without rights, and deletes that again.
pub fn ask<'a>(client: &'a mut AdminClient) -> Pending<'a, ManagerKey> {
    Box::pin(async move {
        let account = Manifest::new(Kind::ServiceAccount, Some(SYSTEM_NAMESPACE), PROBE_ACCOUNT);
        let was_seen = match client.get::<Account>(&account.path()).await? {
            Some(found) => found.metadata.annotations.contains_key(SEEN),
            None => account.apply(client).await.map(|_| false)?,
        };
        let mut secret = Manifest::new(Kind::Secret, Some(SYSTEM_NAMESPACE), PROBE_ACCOUNT)
            .with_body(SecretType { r#type: "kubernetes.io/service-account-token" });
        secret.metadata.annotations.insert("kubernetes.io/service-account.name".into(), PROBE_ACCOUNT.into());
        // A token that an interrupted command left says nothing of the present.
        client.delete(&secret.path(), None).await?;
        let clock = client.clock().clone();
        let deadline = clock.now().boot + if was_seen { MANAGER_WAIT } else { MANAGER_FIRST_WAIT };
        let token = loop {
            match client.get::<TokenSecret>(&secret.path()).await? {
                Some(found) if !found.data.token.is_empty() => break Some(found.data.token.text()),
                Some(_) if clock.now().boot >= deadline => break None,
                Some(_) => {}
                None if clock.now().boot >= deadline + MANAGER_WAIT => break None,
                // Another command may be probing too. A Secret that it makes from now on serves as well.
                None => drop(client.create(&secret.collection(), &secret).await?),
            }
            clock.sleep(MANAGER_POLL).await;
        };
        client.delete(&secret.path(), None).await?;
        Ok(match token {
            Some(token) => {
                if !was_seen {
                    let annotations = [(SEEN.to_owned(), "seen".to_owned())].into();
                    let metadata = ObjectMeta { annotations, ..ObjectMeta::default() };
                    client.patch(&account.path(), &Account { metadata }).await?;
                }
                public_key::signer_id(&token).map_or(ManagerKey::Unknown, ManagerKey::Signs)
            }
            None if was_seen => ManagerKey::Unknown,
            None => {
                log::warn!(
                    "kube-controller-manager has never signed a token when asked to, so its key is not checked"
                );
                ManagerKey::Absent
            }
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_key_or_no_token_controller_passes() {
        for (key, passes) in [
            (ManagerKey::Signs("new".into()), true),
            (ManagerKey::Signs("old".into()), false),
            (ManagerKey::Unknown, false),
            (ManagerKey::Absent, true),
        ] {
            assert_eq!(key.check(|id| id == "old").is_ready(), passes, "{key:?}");
        }
    }
}
