//! `webhooks/HASH.json`: the stored [`DeliveryState`] of one receiver.

use std::io;
use std::path::{Path, PathBuf};

use keylet_core::limits;
use keylet_kube::json;
use keylet_kube::pki::sha256;
use keylet_kube::text::hex;
use keylet_platform::disk::{self, Disk, RealDisk};
use serde::{Deserialize, Serialize};

use super::state::DeliveryState;
use crate::settings::Webhook;
use crate::store::{Member, UnknownMembers};

/// The contents of a receiver's file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct DeliveryFile {
    version: Member<i64>,
    serial: Member<String>,
    /// Joined by commas.
    alarms: Member<String>,
    cas: Member<String>,
    round: Member<i64>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl DeliveryFile {
    /// A missing or damaged file reads as an empty one.
    fn read(path: &Path) -> Self {
        let bytes = RealDisk.read(path, limits::DISCOVERY_BYTES).unwrap_or_default();
        json::from_bytes(&bytes).unwrap_or_default()
    }

    fn to_state(&self) -> DeliveryState {
        let text = |member: &Member<String>| member.get().cloned().unwrap_or_default();
        DeliveryState {
            serial: text(&self.serial),
            alarms: text(&self.alarms).split_terminator(',').map(str::to_owned).collect(),
            cas: text(&self.cas),
            round: self.round.get().copied().unwrap_or(0),
        }
    }

    /// The file's version and unknown members stay.
    fn with_state(self, state: &DeliveryState) -> Self {
        Self {
            version: Member::Present(self.version.get().copied().unwrap_or(1)),
            serial: Member::Present(state.serial.clone()),
            alarms: Member::Present(state.alarms.join(",")),
            cas: Member::Present(state.cas.clone()),
            round: Member::Present(state.round),
            unknown: self.unknown,
        }
    }
}

/// The directory that holds each receiver's file.
pub fn delivery_state_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("webhooks")
}

/// The file is named after a hash of the receiver's URL, since that may hold a secret.
pub fn path(state_dir: &Path, webhook: &Webhook) -> PathBuf {
    let hash = sha256(format!("{webhook}{}", webhook.path).as_bytes());
    delivery_state_dir(state_dir).join(format!("{}.json", hex(&hash[..8])))
}

/// Reads a receiver's state. This blocks.
pub fn load(path: &Path) -> DeliveryState {
    DeliveryFile::read(path).to_state()
}

/// Writes a receiver's state. This blocks.
pub fn save(path: &Path, state: &DeliveryState) -> io::Result<()> {
    let file = DeliveryFile::read(path).with_state(state);
    disk::ensure_dir(&RealDisk, disk::parent(path), 0o700)?;
    disk::replace_file(&RealDisk, path, json::to_pretty(&file).as_bytes(), 0o600)
}

#[cfg(test)]
mod tests {
    use super::super::event::EventKind;
    use super::*;

    #[test]
    fn version_1_of_the_file_opens_whole() {
        let sample = r#"{"version":1,"serial":"5f3a","alarms":"renewal-failing,expired","cas":"sha256:ab","round":2,"later":[1]}"#;
        let file: DeliveryFile = json::from_bytes(sample.as_bytes()).unwrap();
        let state = file.to_state();
        assert!(state.has_sent(EventKind::Expired) && !state.has_sent(EventKind::ExpiringSoon));
        assert_eq!((&*state.serial, &*state.cas, state.round), ("5f3a", "sha256:ab", 2));
        assert_eq!(json::to_string(&file.with_state(&state)), sample);
    }
}
