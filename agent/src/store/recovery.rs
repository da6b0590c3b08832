//! `recovery.json`: the key and the token with which a box gets a certificate after its last one has expired.

use keylet_kube::identity::Identity;
use keylet_kube::json;
use keylet_kube::pki::{EnrolmentToken, KeyStore, PrivateKey};
use keylet_platform::machine::Serial;
use serde::{Deserialize, Serialize};

use super::Store;
use super::error::StoreError;
use super::format::{self, StoredSerial};
use super::member::{Member, UnknownMembers};

/// What a box needs to get a certificate after its own has expired: its recovery key, any key that is to replace
/// that and, once the cluster has registered the key, the fleet's recovery token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryCredentials {
    pub key: PrivateKey,
    /// The key that is to replace `key`. Until the box has seen which one the cluster holds, it needs both.
    pub next_key: Option<PrivateKey>,
    /// The machine on which the keys were made. A copy of the disk in another machine must not use them.
    pub hardware: Option<Serial>,
    /// Set once the cluster has been seen to hold the key.
    pub registration: Option<Registration>,
}

/// The identity for which the cluster holds a recovery key, and the token to send a recovery request with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub identity: Identity,
    /// The fleet's token, which the server has been seen to accept.
    pub token: EnrolmentToken,
    /// The token that `token` replaced. After a restore of etcd, the cluster may know only this one.
    pub former_token: Option<EnrolmentToken>,
}

/// The contents of `recovery.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RecoveryFile {
    #[serde(skip_serializing_if = "Member::is_absent")]
    version: Member<i64>,
    key: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    next_key: Member<String>,
    /// A next key that is in a TPM. A keylet that cannot read it would drop it from `next_key`.
    #[serde(skip_serializing_if = "Member::is_absent")]
    next_tpm_key: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    identity: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    node_name: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    token: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    former_token: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    hardware: Member<StoredSerial>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl RecoveryFile {
    fn to_recovery(&self) -> Option<RecoveryCredentials> {
        let parse_key = |pem: &Member<String>| PrivateKey::from_pem(pem.get()?.as_bytes()).ok();
        Some(RecoveryCredentials {
            key: parse_key(&self.key)?,
            next_key: parse_key(&self.next_tpm_key).or_else(|| parse_key(&self.next_key)),
            hardware: self.hardware.to_serial(),
            registration: self.registration(),
        })
    }

    fn registration(&self) -> Option<Registration> {
        let (kind, name) = (self.identity.get()?.parse().ok()?, self.node_name.get()?.parse().ok()?);
        let token = |text: &Member<String>| text.get()?.parse().ok();
        Some(Registration {
            identity: Identity { kind, name },
            token: token(&self.token)?,
            former_token: token(&self.former_token),
        })
    }

    fn set(&mut self, recovery: &RecoveryCredentials) {
        let pem = |key: &PrivateKey| key.to_pem().expose().to_owned();
        let text = |token: &EnrolmentToken| token.as_secret().expose().to_owned();
        let registration = recovery.registration.as_ref();
        let identity = registration.map(|registration| &registration.identity);
        self.key = Member::Present(pem(&recovery.key));
        self.version = format::version_for(&recovery.key, &self.version);
        let next_in = |store| recovery.next_key.as_ref().filter(|key| key.store() == store).map(pem).into();
        (self.next_key, self.next_tpm_key) = (next_in(KeyStore::File), next_in(KeyStore::Tpm));
        self.identity = identity.map(|identity| identity.kind.to_string()).into();
        self.node_name = identity.map(|identity| identity.name.to_string()).into();
        self.token = registration.map(|it| text(&it.token)).into();
        self.former_token = registration.and_then(|it| it.former_token.as_ref()).map(text).into();
        self.hardware.set_serial(recovery.hardware.as_ref());
    }
}

impl Store {
    /// Stores `recovery`. It fails rather than overwrite a key that only a newer keylet can read.
    pub fn save_recovery(&self, recovery: &RecoveryCredentials) -> Result<(), StoreError> {
        let _guard = self.lock();
        self.write_recovery(recovery)
    }

    pub(super) fn drop_recovery_token(&self) -> Result<(), StoreError> {
        let Some(recovery) = self.read_recovery(&mut Vec::new())? else { return Ok(()) };
        self.write_recovery(&RecoveryCredentials { registration: None, ..recovery })
    }

    fn write_recovery(&self, recovery: &RecoveryCredentials) -> Result<(), StoreError> {
        let path = self.layout.recovery();
        let mut file = self.read_recovery_file(&mut Vec::new())?.unwrap_or_default();
        if file.to_recovery().is_none() {
            if format::newer_version(&file.version).is_some() {
                let cause = std::io::Error::other("it is from a newer keylet");
                return Err(StoreError::Write { path, cause });
            }
            file = RecoveryFile::default();
        }
        file.set(recovery);
        self.write_json(&path, json::to_pretty(&file))
    }

    pub(super) fn read_recovery(
        &self,
        damage: &mut Vec<String>,
    ) -> Result<Option<RecoveryCredentials>, StoreError> {
        let Some(file) = self.read_recovery_file(damage)? else { return Ok(None) };
        let recovery = file.to_recovery();
        if recovery.is_none() && format::newer_version(&file.version).is_none() {
            damage.push(format!("{} is damaged", self.layout.recovery().display()));
        }
        Ok(recovery)
    }

    /// A file that is not a JSON object reads as an empty one.
    fn read_recovery_file(&self, damage: &mut Vec<String>) -> Result<Option<RecoveryFile>, StoreError> {
        Ok(self
            .read(&self.layout.recovery(), damage)?
            .map(|bytes| json::from_bytes(&bytes).unwrap_or_default()))
    }
}
