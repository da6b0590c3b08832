//! What the JSON files have in common: the format version, the hardware serial and a certificate's issue time.

use keylet_core::schedule::Validity;
use keylet_core::time::ClusterTime;
use keylet_kube::json;
use keylet_kube::pki::{CertifiedKey, KeyStore, PrivateKey};
use keylet_platform::machine::Serial;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::member::{Member, UnknownMembers};

/// The `version` of the files that this keylet creates.
pub const VERSION: i64 = 1;
/// The `version` of a file whose `key` is in a TPM. A keylet that cannot read such a key then does not overwrite it.
const TPM_VERSION: i64 = 2;

/// The `version` for a file that is to hold `key`, and whose version has been `old`.
pub fn version_for(key: &PrivateKey, old: &Member<i64>) -> Member<i64> {
    let own = if key.store() == KeyStore::Tpm { TPM_VERSION } else { VERSION };
    Member::Present(newer_version(old).unwrap_or(own))
}

/// Whether two files hold the same JSON, whatever their layout and the order of their members.
pub fn is_same_json(old: &[u8], new: &[u8]) -> bool {
    old == new || json::from_bytes::<Value>(old).is_some_and(|old| Some(old) == json::from_bytes(new))
}

/// A file's `version`, if a newer keylet wrote the file.
pub fn newer_version(version: &Member<i64>) -> Option<i64> {
    version.get().copied().filter(|version| *version > TPM_VERSION)
}

/// The `hardware` member: the serial number of the machine on which a key was made.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredSerial {
    #[serde(skip_serializing_if = "Member::is_absent")]
    source: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    serial: Member<String>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl Member<StoredSerial> {
    pub fn to_serial(&self) -> Option<Serial> {
        let stored = self.get()?;
        Some(Serial { source: stored.source.get()?.clone(), value: stored.serial.get()?.clone() })
    }

    /// Keeps the unknown members of the old value, unless `serial` is `None`.
    pub fn set_serial(&mut self, serial: Option<&Serial>) {
        let stored = serial.map(|serial| StoredSerial {
            source: Member::Present(serial.source.clone()),
            serial: Member::Present(serial.value.clone()),
            unknown: self.get().map(|old| old.unknown.clone()).unwrap_or_default(),
        });
        *self = stored.into();
    }
}

/// The validity of `pair`, completed by the members `issuedAtMillis` and `capped` that were stored with it.
pub fn validity(pair: &CertifiedKey, issued_at_millis: &Member<i64>, capped: &Member<bool>) -> Validity {
    let validity = pair.leaf().validity();
    let issued_at =
        issued_at_millis.get().copied().map(ClusterTime).filter(|time| *time <= validity.not_after);
    Validity {
        issued_at: issued_at.unwrap_or(validity.issued_at),
        capped: capped.get() == Some(&true),
        ..validity
    }
}
