//! `recovery.json`: the key and the token with which a box gets a certificate after its last one has expired.

use keylet_kube::identity::Identity;
use keylet_kube::json;
use keylet_kube::pki::{EnrolmentToken, PrivateKey};
use keylet_platform::machine::Serial;
use serde::{Deserialize, Serialize};

use super::Store;
use super::error::StoreError;
use super::format::{self, StoredSerial, VERSION};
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
    #[serde(skip_serializing_if = "Member::is_absent")]
    identity: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    node_name: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    token: Member<String>,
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
            next_key: parse_key(&self.next_key),
            hardware: self.hardware.to_serial(),
            registration: self.registration(),
        })
    }

    fn registration(&self) -> Option<Registration> {
        let (kind, name) = (self.identity.get()?.parse().ok()?, self.node_name.get()?.parse().ok()?);
        Some(Registration { identity: Identity { kind, name }, token: self.token.get()?.parse().ok()? })
    }

    fn set(&mut self, recovery: &RecoveryCredentials) {
        let pem = |key: &PrivateKey| key.to_pem().expose().to_owned();
        let identity = recovery.registration.as_ref().map(|registration| &registration.identity);
        let token = recovery.registration.as_ref().map(|registration| &registration.token);
        self.key = Member::Present(pem(&recovery.key));
        self.next_key = recovery.next_key.as_ref().map(pem).into();
        self.identity = identity.map(|identity| identity.kind.to_string()).into();
        self.node_name = identity.map(|identity| identity.name.to_string()).into();
        self.token = token.map(|token| token.as_secret().expose().to_owned()).into();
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
            file = RecoveryFile { version: Member::Present(VERSION), ..RecoveryFile::default() };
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
        Ok(self.read(&self.layout.recovery(), damage)?.map(|bytes| format::parse(&bytes).unwrap_or_default()))
    }
}
