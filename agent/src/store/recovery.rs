//! `recovery.json`: the key and the token with which a box gets a certificate after its last one has ended.

use keylet_kube::identity::Identity;
use keylet_kube::pki::{BootstrapToken, PrivateKey};
use keylet_kube::yaml::{self, Value};
use keylet_platform::machine::Serial;
use zeroize::Zeroizing;

use super::record::{VERSION, hardware_node, is_newer, read_hardware};
use super::{PRIVATE, Store, StoreError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    pub key: PrivateKey,
    /// Is to replace `key`. Until the box has seen which of them the cluster holds, either may be the one.
    pub next_key: Option<PrivateKey>,
    /// Where the keys were made. A copy of the disk must not go on with them.
    pub hardware: Option<Serial>,
    /// Set once the cluster has been seen to hold the key.
    pub registration: Option<Registration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub identity: Identity,
    /// The fleet's token, which the server has been seen to accept.
    pub token: BootstrapToken,
}

impl Store {
    /// Members that a newer keylet added survive, and a key that only it can read is never overwritten.
    pub fn save_recovery(&self, recovery: &Recovery) -> Result<(), StoreError> {
        let _busy = self.lock();
        self.write_recovery(recovery)
    }

    pub(super) fn drop_recovery_token(&self) -> Result<(), StoreError> {
        let held = self.read_recovery(&mut Vec::new())?;
        held.map_or(Ok(()), |held| self.write_recovery(&Recovery { registration: None, ..held }))
    }

    fn write_recovery(&self, recovery: &Recovery) -> Result<(), StoreError> {
        let file = self.layout.recovery();
        let mut node = self.recovery_node(&mut Vec::new())?.unwrap_or_default();
        if parse(&node).is_none() {
            if is_newer(&node) {
                let cause = std::io::Error::other("it is from a newer keylet");
                return Err(StoreError::Write { path: file, cause });
            }
            node = Value::map([("version", VERSION.into())]);
        }
        let registration = recovery.registration.as_ref();
        for (member, text) in [
            ("key", Some(recovery.key.to_pem().expose().to_owned())),
            ("nextKey", recovery.next_key.as_ref().map(|key| key.to_pem().expose().to_owned())),
            ("identity", registration.map(|held| held.identity.kind.to_string())),
            ("nodeName", registration.map(|held| held.identity.name.to_string())),
            ("token", registration.map(|held| held.token.as_secret().expose().to_owned())),
        ] {
            node.set(member, text.into());
        }
        node.set("hardware", hardware_node(node.get("hardware"), recovery.hardware.as_ref()));
        self.write(&file, Zeroizing::new(node.to_indented()).as_bytes(), PRIVATE)
    }

    pub(super) fn read_recovery(&self, damage: &mut Vec<String>) -> Result<Option<Recovery>, StoreError> {
        let Some(node) = self.recovery_node(damage)? else { return Ok(None) };
        let recovery = parse(&node);
        if recovery.is_none() && !is_newer(&node) {
            damage.push(format!("{} is damaged", self.layout.recovery().display()));
        }
        Ok(recovery)
    }

    fn recovery_node(&self, damage: &mut Vec<String>) -> Result<Option<Value>, StoreError> {
        Ok(self.read(&self.layout.recovery(), damage)?.map(|bytes| yaml::parse(&bytes).unwrap_or_default()))
    }
}

fn parse(node: &Value) -> Option<Recovery> {
    let key = |member| PrivateKey::from_pem(node.text_at(member)?.as_bytes()).ok();
    let registration = || {
        let (kind, name) = (node.text_at("identity")?.parse().ok()?, node.text_at("nodeName")?.parse().ok()?);
        Some(Registration { identity: Identity { kind, name }, token: node.text_at("token")?.parse().ok()? })
    };
    Some(Recovery {
        key: key("key")?,
        next_key: key("nextKey"),
        hardware: read_hardware(node),
        registration: registration(),
    })
}
