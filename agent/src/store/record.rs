//! `state.json`: the cluster, the name, the time floor, and what a certificate does not say of itself.
//!
//! The document is changed in place, so members that a newer keylet added survive.

use std::path::Path;

use keylet_core::schedule::Validity;
use keylet_core::time::ClusterTime;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::pki::{CaBundle, CaPin, CertifiedKey};
use keylet_kube::transport::{ClusterMatch, Endpoint, Trust};
use keylet_kube::yaml::{self, Value};
use keylet_platform::machine::Serial;

use super::{Layout, PRIVATE, Store, StoreError, StoredCertificate, StoredState};

pub(super) const VERSION: i64 = 1;

/// More changes of CA than a box lives to see.
const RETIRED_CAS: usize = 16;

pub(super) struct Record(Value);

impl Store {
    pub(super) fn read_record(&self, damage: &mut Vec<String>) -> Result<Record, StoreError> {
        let file = self.layout.record();
        let fresh = || Record(Value::map([("version", VERSION.into())]));
        let Some(bytes) = self.read(&file, damage)? else { return Ok(fresh()) };
        match yaml::parse(&bytes) {
            Ok(node) if node.get("version").integer().is_some() => Ok(Record(node)),
            _ => {
                damage.push(format!("{} is damaged", file.display()));
                Ok(fresh())
            }
        }
    }

    pub(super) fn write_record(&self, Record(node): &mut Record) -> Result<(), StoreError> {
        let (layout, usual) = (&self.layout, Layout::in_dir(&self.layout.state_dir));
        let unusual = |path: &Path, usual: &Path| {
            Value::from((path != usual).then(|| path.to_string_lossy().into_owned()))
        };
        node.set("certDir", unusual(&layout.cert_dir, &usual.cert_dir));
        node.set("kubeconfig", unusual(&layout.kubeconfig, &usual.kubeconfig));
        self.write(&layout.record(), node.to_indented().as_bytes(), PRIVATE)
    }
}

impl Record {
    pub fn layout(&self, state_dir: &Path) -> Layout {
        let usual = Layout::in_dir(state_dir);
        Layout {
            cert_dir: self.0.text_at("certDir").map_or(usual.cert_dir.clone(), Into::into),
            kubeconfig: self.0.text_at("kubeconfig").map_or(usual.kubeconfig.clone(), Into::into),
            ..usual
        }
    }

    pub fn identity(&self) -> Option<Identity> {
        let kind = self.0.text_at("identity").map_or(Ok(IdentityKind::Node), str::parse).ok()?;
        Some(Identity { kind, name: self.0.text_at("nodeName")?.parse().ok()? })
    }

    pub fn name_was_given(&self) -> bool {
        self.0.get("nameWasGiven").boolean() == Some(true)
    }

    pub fn set_name_was_given(&mut self, was_given: bool) {
        self.0.set("nameWasGiven", was_given.then_some(true).into());
    }

    pub fn time_floor(&self) -> Option<ClusterTime> {
        self.0.get("timeFloor").integer().map(ClusterTime::from_seconds)
    }

    /// Where `pair` works. A certificate from before a change of cluster keeps its own.
    pub fn active_endpoint(&self, pair: Option<&CertifiedKey>) -> Option<Endpoint> {
        let own = pair
            .and_then(|pair| self.entry(pair))
            .and_then(|entry| Endpoint::from_node(entry.get("cluster")));
        own.or_else(|| Endpoint::from_node(self.0.get("cluster")))
    }

    /// Every endpoint that keylet may itself have left in the client files, while `current` is current.
    pub fn endpoints(&self, current: Option<&CertifiedKey>) -> Vec<Endpoint> {
        let holders = current.and_then(|pair| self.entry(pair)).into_iter().chain([&self.0]);
        holders
            .filter_map(|holder| Endpoint::from_node(holder.get("cluster")))
            .chain(self.leaving())
            .collect()
    }

    /// What the client files named before a move. It is recorded only until they have been rewritten.
    pub fn leaving(&self) -> Vec<Endpoint> {
        self.0.get("leaving").items().iter().filter_map(Endpoint::from_node).collect()
    }

    pub fn set_leaving(&mut self, endpoints: &[Endpoint]) {
        let nodes =
            || endpoints.iter().map(|endpoint| endpoint.to_node(&Value::default())).collect::<Value>();
        self.0.set("leaving", (!endpoints.is_empty()).then(nodes).into());
    }

    /// Those of `active_endpoint` are left out: a box can fall back to a certificate from before a move.
    pub fn retired_cas(&self, active_endpoint: Option<&Endpoint>) -> Vec<CaPin> {
        let in_use = pins(active_endpoint);
        self.pin_list("retiredCas").into_iter().filter(|pin| !in_use.contains(pin)).collect()
    }

    pub fn replaced_cas(&self, active_endpoint: Option<&Endpoint>) -> Vec<CaPin> {
        let foreign = self.pin_list("foreignCas");
        self.retired_cas(active_endpoint).into_iter().filter(|pin| !foreign.contains(pin)).collect()
    }

    pub fn own_cas(&self) -> Vec<CaPin> {
        self.pin_list("ownCas")
    }

    /// What the cluster publishes is the cluster's to withdraw.
    pub fn note_published(&mut self, published: &CaBundle) {
        let mut own = self.own_cas();
        own.retain(|pin| published.certificates().iter().all(|ca| ca.pin != *pin));
        self.set_pin_list("ownCas", &own);
    }

    pub fn generation(&self, pair: CertifiedKey) -> StoredCertificate {
        let entry = self.entry(&pair).cloned().unwrap_or_default();
        StoredCertificate { validity: read_term(&entry, &pair), hardware: read_hardware(&entry), pair }
    }

    /// Whether this key was promoted with other bytes. A flipped bit in a signature shows in no other way.
    pub fn contradicts(&self, pair: &CertifiedKey) -> bool {
        let serial = self.entry(pair).and_then(|entry| entry.text_at("sha256"));
        serial.is_some_and(|recorded| recorded != pair.leaf().fingerprint())
    }

    /// Whether `pair` was made on other hardware than `own` was.
    pub fn is_foreign(&self, pair: &CertifiedKey, own: &StoredCertificate) -> bool {
        self.entry(pair).is_some_and(|entry| is_foreign(entry, own))
    }

    pub fn is_another_cluster(&self, active_endpoint: &Endpoint) -> bool {
        self.active_endpoint(None)
            .is_some_and(|former| former.compare_cluster(active_endpoint, &[]) == ClusterMatch::Different)
    }

    pub fn promote(
        &mut self,
        generation: &StoredCertificate,
        active_endpoint: &Endpoint,
        previous: Option<&CertifiedKey>,
    ) {
        let kept = previous.map(|pair| {
            let mut entry = self.entry_or_new(pair);
            let former = self.active_endpoint(Some(pair)).filter(|former| former != active_endpoint);
            entry.set("cluster", former.map(|former| former.to_node(entry.get("cluster"))).into());
            entry
        });
        let kept_key = kept.as_ref().and_then(|entry| entry.text_at("key"));
        let foreign = self.entries().iter().filter(|entry| is_foreign(entry, generation));
        let foreign: Vec<_> = foreign.filter(|entry| entry.text_at("key") != kept_key).cloned().collect();
        self.0.set("certificates", foreign.into_iter().chain(kept).collect());
        self.describe(generation);
        let has_left = self.is_another_cluster(active_endpoint);
        self.set_active_endpoint(&generation.pair, active_endpoint);
        if has_left {
            self.set_pin_list("foreignCas", &self.retired_cas(Some(active_endpoint)));
        }
        self.set_identity(Identity::held_by(&generation.pair.leaf().subject).as_ref());
        self.0.set("timeFloor", generation.validity.not_before.seconds().into());
    }

    /// Fills a lost record in from the other files.
    pub fn restore(&mut self, snapshot: &StoredState) {
        if let (Some(current), Some(active_endpoint), None) =
            (&snapshot.current, &snapshot.active_endpoint, self.active_endpoint(None))
        {
            self.set_active_endpoint(&current.pair, active_endpoint);
            self.set_identity(snapshot.identity.as_ref());
        }
    }

    pub fn set_active_endpoint(&mut self, current: &CertifiedKey, active_endpoint: &Endpoint) {
        let (mut retired, in_use) = (self.retired_cas(Some(active_endpoint)), pins(Some(active_endpoint)));
        let (before, own) = (pins(self.active_endpoint(None).as_ref()), self.own_cas());
        for pin in &before {
            if !in_use.contains(pin) && !retired.contains(pin) {
                retired.push(*pin);
            }
        }
        self.set_pin_list("retiredCas", &retired[retired.len().saturating_sub(RETIRED_CAS)..]);
        // A lone CA has verified the server, so it is the cluster's. Of several, any may be meant for later.
        let is_own = |pin: &&CaPin| in_use.len() > 1 && (own.contains(pin) || !before.contains(pin));
        self.set_pin_list("ownCas", &in_use.iter().filter(is_own).copied().collect::<Vec<_>>());
        self.0.set("cluster", active_endpoint.to_node(self.0.get("cluster")));
        self.change_entry(current, |entry| entry.set("cluster", Value::default()));
    }

    pub fn describe(&mut self, generation: &StoredCertificate) {
        self.change_entry(&generation.pair, |entry| {
            entry.set("sha256", generation.pair.leaf().fingerprint().into());
            write_term(entry, &generation.validity);
            entry.set("hardware", hardware_node(entry.get("hardware"), generation.hardware.as_ref()));
        });
    }

    pub fn set_identity(&mut self, identity: Option<&Identity>) {
        self.0.set("nodeName", identity.map(|identity| identity.name.to_string()).into());
        let kind = identity.map(|identity| &identity.kind).filter(|kind| **kind != IdentityKind::Node);
        self.0.set("identity", kind.map(IdentityKind::to_string).into());
    }

    fn pin_list(&self, member: &str) -> Vec<CaPin> {
        self.0.get(member).items().iter().filter_map(|pin| pin.text()?.parse().ok()).collect()
    }

    fn set_pin_list(&mut self, member: &str, pins: &[CaPin]) {
        let list: Value = pins.iter().map(|pin| Value::from(pin.to_string())).collect();
        self.0.set(member, (!pins.is_empty()).then_some(list).into());
    }

    fn change_entry(&mut self, pair: &CertifiedKey, change: impl FnOnce(&mut Value)) {
        let mut entry = self.entry_or_new(pair);
        change(&mut entry);
        let others = self.entries().iter().filter(|other| other.text_at("key") != entry.text_at("key"));
        let others: Vec<_> = others.cloned().collect();
        self.0.set("certificates", others.into_iter().chain([entry]).collect());
    }

    fn entry_or_new(&self, pair: &CertifiedKey) -> Value {
        self.entry(pair)
            .cloned()
            .unwrap_or_else(|| Value::map([("key", pair.key().pin().to_string().into())]))
    }

    fn entry(&self, pair: &CertifiedKey) -> Option<&Value> {
        let key = pair.key().pin().to_string();
        self.entries().iter().find(|entry| entry.text_at("key") == Some(&key))
    }

    fn entries(&self) -> &[Value] {
        self.0.get("certificates").items()
    }
}

/// Whether a state file is from a newer keylet.
pub(super) fn is_newer(node: &Value) -> bool {
    node.get("version").integer() > Some(VERSION)
}

fn pins(endpoint: Option<&Endpoint>) -> Vec<CaPin> {
    match endpoint.map(|endpoint| &endpoint.trust) {
        Some(Trust::Roots(bundle)) => bundle.certificates().iter().map(|ca| ca.pin).collect(),
        _ => Vec::new(),
    }
}

fn is_foreign(entry: &Value, own: &StoredCertificate) -> bool {
    let serials = read_hardware(entry).zip(own.hardware.as_ref());
    serials.is_some_and(|(serial, own)| serial.source == own.source && serial.value != own.value)
}

pub(super) fn read_term(holder: &Value, pair: &CertifiedKey) -> Validity {
    let validity = pair.leaf().validity();
    let issued_at =
        holder.get("issuedAtMillis").integer().map(ClusterTime).filter(|time| *time <= validity.not_after);
    Validity {
        issued_at: issued_at.unwrap_or(validity.issued_at),
        capped: holder.get("capped").boolean() == Some(true),
        ..validity
    }
}

pub(super) fn write_term(holder: &mut Value, validity: &Validity) {
    holder.set("issuedAtMillis", validity.issued_at.0.into());
    holder.set("capped", validity.capped.then_some(true).into());
}

pub(super) fn read_hardware(holder: &Value) -> Option<Serial> {
    let node = holder.get("hardware");
    Some(Serial { source: node.text_at("source")?.to_owned(), value: node.text_at("serial")?.to_owned() })
}

pub(super) fn hardware_node(before: &Value, serial: Option<&Serial>) -> Value {
    let Some(serial) = serial else { return Value::default() };
    let mut node = before.clone();
    node.set("source", serial.source.as_str().into());
    node.set("serial", serial.value.as_str().into());
    node
}
