//! The next key, durable before its CSR is sent, and its certificate while that awaits proof.

use std::path::PathBuf;

use keylet_core::schedule::Validity;
use keylet_kube::pki::{Certificate, CertifiedKey, PrivateKey};
use keylet_kube::yaml::{self, Value};
use keylet_platform::disk;
use keylet_platform::machine::Serial;
use zeroize::Zeroizing;

use super::record::{VERSION, hardware_node, is_newer, read_hardware, read_term, write_term};
use super::{PRIVATE, Store, StoreError, cannot_write};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingKey {
    pub key: PrivateKey,
    pub candidate: Option<(CertifiedKey, Validity)>,
    /// Where the key was made. A copy of the disk must not go on with it.
    pub hardware: Option<Serial>,
}

impl Store {
    pub fn save_pending(&self, pending: &PendingKey) -> Result<(), StoreError> {
        let _busy = self.lock();
        let mut node = match self.pending_node()? {
            Some(old) if parse(&old).is_some_and(|old| old.key == pending.key) => old,
            old => {
                self.set_aside_if_newer(old.as_ref())?;
                Value::map([("version", VERSION.into())])
            }
        };
        node.set("key", pending.key.to_pem().expose().into());
        node.set("hardware", hardware_node(node.get("hardware"), pending.hardware.as_ref()));
        if let Some((pair, validity)) = &pending.candidate {
            node.set("certificate", pair.chain_pem().into());
            write_term(&mut node, validity);
        }
        self.write(&self.layout.pending(), Zeroizing::new(node.to_indented()).as_bytes(), PRIVATE)
    }

    pub(super) fn read_pending(&self, damage: &mut Vec<String>) -> Result<Option<PendingKey>, StoreError> {
        let Some(bytes) = self.read(&self.layout.pending(), damage)? else { return Ok(None) };
        let node = yaml::parse(&bytes).unwrap_or_default();
        let pending = parse(&node);
        if pending.is_none() && !is_newer(&node) {
            damage.push(format!("{} is damaged", self.layout.pending().display()));
        }
        Ok(pending)
    }

    pub(super) fn discard_pending_for(&self, key: &PrivateKey) -> Result<(), StoreError> {
        let (file, node) = (self.layout.pending(), self.pending_node()?);
        if node.as_ref().and_then(parse).is_some_and(|pending| pending.key == *key) {
            self.set_aside_if_newer(node.as_ref())?;
            disk::remove_if_present(&*self.disk, &file).map_err(cannot_write(&file))?;
        }
        Ok(())
    }

    pub(super) fn set_aside_keys(&self) -> Result<Vec<PathBuf>, StoreError> {
        let start = format!("{}-next.v", self.layout.prefix);
        let names =
            self.names()?.into_iter().filter(|name| name.starts_with(&start) && name.ends_with(".json"));
        Ok(names.map(|name| self.layout.cert_dir.join(name)).collect())
    }

    fn pending_node(&self) -> Result<Option<Value>, StoreError> {
        Ok(self.read(&self.layout.pending(), &mut Vec::new())?.and_then(|bytes| yaml::parse(&bytes).ok()))
    }

    /// A newer keylet's file may mean more than this one can see, so it is never destroyed.
    fn set_aside_if_newer(&self, node: Option<&Value>) -> Result<(), StoreError> {
        let Some(version) = node.filter(|node| is_newer(node)).and_then(|node| node.get("version").integer())
        else {
            return Ok(());
        };
        let aside = self.layout.certificate_file(&format!("next.v{version}.json"));
        self.disk.rename(&self.layout.pending(), &aside).map_err(cannot_write(&aside))
    }
}

fn parse(node: &Value) -> Option<PendingKey> {
    let key = PrivateKey::from_pem(node.text_at("key")?.as_bytes()).ok()?;
    // A damaged certificate can be fetched again.
    let chain = node.text_at("certificate").and_then(|pem| Certificate::chain_from_pem(pem.as_bytes()).ok());
    let candidate = chain.and_then(|chain| CertifiedKey::new(chain, key.clone()).ok()).map(|pair| {
        let validity = read_term(node, &pair);
        (pair, validity)
    });
    Some(PendingKey { key, candidate, hardware: read_hardware(node) })
}
