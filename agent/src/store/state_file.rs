//! `state.json`: the cluster, the name, a lower bound on the time, and the facts that a certificate does not carry.

use std::path::Path;

use keylet_core::time::ClusterTime;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::json;
use keylet_kube::pki::{CaBundle, CertifiedKey, KeyPin};
use keylet_kube::transport::{ClusterMatch, Endpoint};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::endpoint::StoredEndpoint;
use super::error::StoreError;
use super::format::{self, StoredSerial, VERSION};
use super::layout::Layout;
use super::member::{Member, UnknownMembers};
use super::servers::{KnownServer, StoredServer};
use super::{Store, StoredCertificate, StoredState};
use crate::settings::BoxLabels;

/// How many retired CAs are remembered. A box does not live to see more changes of CA than this.
const MAX_RETIRED_CAS: usize = 16;

type List<T> = Member<Vec<Member<T>>>;

/// The contents of `state.json`. It is read, changed and written back, so a newer keylet's members survive.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct StateFile {
    version: Member<i64>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    certificates: List<CertificateEntry>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    cluster: Member<StoredEndpoint>,
    /// While the endpoint changes: the earlier endpoints, which `kubeconfig` and `ca.crt` may still name.
    #[serde(rename = "leaving", skip_serializing_if = "Member::is_absent")]
    superseded_endpoints: List<StoredEndpoint>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    servers: List<StoredServer>,
    /// Each value is text, or null for a label that the box lacks.
    #[serde(skip_serializing_if = "Member::is_absent")]
    labels: Member<Value>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    node_name: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    name_was_given: Member<bool>,
    /// The kind of identity. It is absent for a node.
    #[serde(skip_serializing_if = "Member::is_absent")]
    identity: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    time_floor: Member<i64>,
    /// Pins of the CAs that an operator gave and the cluster has not published.
    #[serde(rename = "ownCas", skip_serializing_if = "Member::is_absent")]
    operator_cas: List<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    retired_cas: List<String>,
    /// Those of `retired_cas` that belong to a cluster which the box has left.
    #[serde(skip_serializing_if = "Member::is_absent")]
    foreign_cas: List<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    cert_dir: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    kubeconfig: Member<String>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

/// What `state.json` holds about one certificate on disk.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CertificateEntry {
    /// The pin of the certificate's key, which identifies the entry.
    #[serde(skip_serializing_if = "Member::is_absent")]
    key: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    sha256: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    issued_at_millis: Member<i64>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    capped: Member<bool>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    hardware: Member<StoredSerial>,
    /// Set only if the certificate belongs to another endpoint than the file's `cluster`.
    #[serde(skip_serializing_if = "Member::is_absent")]
    cluster: Member<StoredEndpoint>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl Store {
    /// A missing or damaged file reads as an empty one.
    pub(super) fn read_state_file(&self, damage: &mut Vec<String>) -> Result<StateFile, StoreError> {
        let path = self.layout.state_file();
        let empty = || StateFile { version: Member::Present(VERSION), ..StateFile::default() };
        let Some(bytes) = self.read(&path, damage)? else { return Ok(empty()) };
        let file = json::from_bytes::<StateFile>(&bytes).filter(|file| file.version.get().is_some());
        Ok(file.unwrap_or_else(|| {
            damage.push(format!("{} is damaged", path.display()));
            empty()
        }))
    }

    pub(super) fn write_state_file(&self, file: &mut StateFile) -> Result<(), StoreError> {
        let (layout, default) = (&self.layout, Layout::in_dir(&self.layout.state_dir));
        let unless_default = |path: &Path, default: &Path| {
            Member::from((path != default).then(|| path.to_string_lossy().into_owned()))
        };
        file.cert_dir = unless_default(&layout.cert_dir, &default.cert_dir);
        file.kubeconfig = unless_default(&layout.kubeconfig, &default.kubeconfig);
        self.write_json(&layout.state_file(), json::to_pretty(file))
    }
}

impl StateFile {
    pub fn layout(&self, state_dir: &Path) -> Layout {
        let default = Layout::in_dir(state_dir);
        Layout {
            cert_dir: self.cert_dir.get().map_or(default.cert_dir, Into::into),
            kubeconfig: self.kubeconfig.get().map_or(default.kubeconfig, Into::into),
            ..default
        }
    }

    pub fn identity(&self) -> Option<Identity> {
        let kind = self.identity.as_str().map_or(Ok(IdentityKind::Node), str::parse).ok()?;
        Some(Identity { kind, name: self.node_name.get()?.parse().ok()? })
    }

    pub fn set_identity(&mut self, identity: Option<&Identity>) {
        self.node_name = identity.map(|identity| identity.name.to_string()).into();
        let kind = identity.map(|identity| &identity.kind).filter(|kind| **kind != IdentityKind::Node);
        self.identity = kind.map(IdentityKind::to_string).into();
    }

    pub fn name_was_given(&self) -> bool {
        self.name_was_given.get() == Some(&true)
    }

    pub fn set_name_was_given(&mut self, was_given: bool) {
        self.name_was_given = was_given.then_some(true).into();
    }

    pub fn time_floor(&self) -> Option<ClusterTime> {
        self.time_floor.get().copied().map(ClusterTime::from_seconds)
    }

    /// The endpoint that was recorded last.
    pub fn endpoint(&self) -> Option<Endpoint> {
        self.cluster.get()?.to_endpoint()
    }

    /// The endpoint at which `pair` works. A certificate from before a change of cluster keeps its own.
    pub fn endpoint_for(&self, pair: Option<&CertifiedKey>) -> Option<Endpoint> {
        self.entry_endpoint(pair).or_else(|| self.endpoint())
    }

    /// Every endpoint that keylet itself may have written to `kubeconfig` and `ca.crt` while `current` is in use.
    pub fn known_endpoints(&self, current: Option<&CertifiedKey>) -> Vec<Endpoint> {
        let mut known = Vec::from_iter(self.entry_endpoint(current));
        known.extend(self.endpoint());
        known.extend(self.superseded_endpoints());
        known
    }

    /// What `kubeconfig` and `ca.crt` named before the endpoint changed. Kept only until both are rewritten.
    pub fn superseded_endpoints(&self) -> Vec<Endpoint> {
        items(&self.superseded_endpoints).filter_map(StoredEndpoint::to_endpoint).collect()
    }

    pub fn set_superseded_endpoints(&mut self, endpoints: &[Endpoint]) {
        self.superseded_endpoints = list(endpoints.iter().map(StoredEndpoint::new));
    }

    pub fn known_servers(&self) -> Vec<KnownServer> {
        items(&self.servers).filter_map(StoredServer::to_known).collect()
    }

    pub fn set_known_servers(&mut self, servers: &[KnownServer]) {
        self.servers = list(servers.iter().map(|known| StoredServer::replacing(items(&self.servers), known)));
    }

    pub fn labels(&self) -> BoxLabels {
        let labels = self.labels.get().and_then(Value::as_object).into_iter().flatten();
        labels.map(|(key, value)| (key.clone(), value.as_str().map(str::to_owned))).collect()
    }

    pub fn set_labels(&mut self, labels: &BoxLabels) {
        let mut object = UnknownMembers::new();
        for (key, value) in labels {
            object.insert(key.clone(), value.clone().map_or(Value::Null, Value::String));
        }
        self.labels = Member::Present(Value::Object(object));
    }

    pub fn is_another_cluster(&self, endpoint: &Endpoint) -> bool {
        self.endpoint().is_some_and(|former| former.compare_cluster(endpoint, &[]) == ClusterMatch::Different)
    }

    /// Records that `current` works at `endpoint`, and retires the CAs that `endpoint` no longer trusts.
    pub fn set_endpoint(&mut self, current: Option<&CertifiedKey>, endpoint: &Endpoint) {
        let (before, after) = (ca_pins(self.endpoint().as_ref()), ca_pins(Some(endpoint)));
        self.retire(&before, endpoint);

        // A lone CA has verified the server, so it is the cluster's. Of several, an operator may have added any
        // for later use.
        let operator_cas = self.operator_cas();
        let is_operators =
            |pin: &KeyPin| after.len() > 1 && (operator_cas.contains(pin) || !before.contains(pin));
        self.operator_cas = pin_list(&after.iter().copied().filter(is_operators).collect::<Vec<_>>());

        self.cluster = Member::Present(StoredEndpoint::replacing(self.cluster.get(), endpoint));
        if let Some(current) = current {
            self.put_entry(CertificateEntry { cluster: Member::Absent, ..self.entry_or_new(current) });
        }
    }

    /// Retires those of `cas` that `endpoint` does not trust.
    pub fn retire(&mut self, cas: &[KeyPin], endpoint: &Endpoint) {
        let (mut retired, in_use) = (self.retired_cas(Some(endpoint)), ca_pins(Some(endpoint)));
        for pin in cas {
            if !in_use.contains(pin) && !retired.contains(pin) {
                retired.push(*pin);
            }
        }
        self.retired_cas = pin_list(&retired[retired.len().saturating_sub(MAX_RETIRED_CAS)..]);
    }

    /// The CAs of `active_endpoint` are left out, because a box can fall back to a certificate from before a move.
    pub fn retired_cas(&self, active_endpoint: Option<&Endpoint>) -> Vec<KeyPin> {
        let in_use = ca_pins(active_endpoint);
        parse_pins(&self.retired_cas).into_iter().filter(|pin| !in_use.contains(pin)).collect()
    }

    /// The retired CAs that belong to the present cluster.
    pub fn replaced_cas(&self, active_endpoint: Option<&Endpoint>) -> Vec<KeyPin> {
        let foreign = parse_pins(&self.foreign_cas);
        self.retired_cas(active_endpoint).into_iter().filter(|pin| !foreign.contains(pin)).collect()
    }

    pub fn operator_cas(&self) -> Vec<KeyPin> {
        parse_pins(&self.operator_cas)
    }

    /// A CA that the cluster has published stops being the operator's, so the cluster may later withdraw it.
    pub fn mark_published(&mut self, published: &CaBundle) {
        let mut unpublished = self.operator_cas();
        unpublished.retain(|pin| published.certificates().iter().all(|ca| ca.pin != *pin));
        self.operator_cas = pin_list(&unpublished);
    }

    /// `pair`, with what is recorded about it.
    pub fn certificate(&self, pair: CertifiedKey) -> StoredCertificate {
        let entry = self.entry_or_new(&pair);
        StoredCertificate {
            validity: format::validity(&pair, &entry.issued_at_millis, &entry.capped),
            hardware: entry.hardware.to_serial(),
            pair,
        }
    }

    pub fn set_certificate(&mut self, certificate: &StoredCertificate) {
        let mut entry = self.entry_or_new(&certificate.pair);
        entry.sha256 = Member::Present(certificate.pair.leaf().fingerprint());
        entry.issued_at_millis = Member::Present(certificate.validity.issued_at.0);
        entry.capped = certificate.validity.capped.then_some(true).into();
        entry.hardware.set_serial(certificate.hardware.as_ref());
        self.put_entry(entry);
    }

    /// Whether the certificate differs from the one that was promoted with this key. Nothing else reveals a
    /// flipped bit in its signature.
    pub fn has_other_fingerprint(&self, pair: &CertifiedKey) -> bool {
        let recorded = self.entry(pair).and_then(|entry| entry.sha256.get());
        recorded.is_some_and(|recorded| *recorded != pair.leaf().fingerprint())
    }

    /// Whether `pair` was made on other hardware than `current` was.
    pub fn is_from_other_hardware(&self, pair: &CertifiedKey, current: &StoredCertificate) -> bool {
        self.entry(pair).is_some_and(|entry| entry.is_from_other_hardware(current))
    }

    /// Makes `next` the current certificate. Only the entries of `previous` and of other hardware stay beside it.
    pub fn promote(
        &mut self,
        next: &StoredCertificate,
        endpoint: &Endpoint,
        previous: Option<&CertifiedKey>,
    ) {
        let previous = previous.map(|pair| {
            let entry = self.entry_or_new(pair);
            let former = self.endpoint_for(Some(pair)).filter(|former| former != endpoint);
            let cluster = former.map(|former| StoredEndpoint::replacing(entry.cluster.get(), &former));
            CertificateEntry { cluster: cluster.into(), ..entry }
        });
        let previous_key = previous.as_ref().and_then(|entry| entry.key.get());
        let mut kept: Vec<_> = items(&self.certificates)
            .filter(|entry| entry.is_from_other_hardware(next) && entry.key.get() != previous_key)
            .cloned()
            .collect();
        kept.extend(previous);
        self.certificates = list(kept);
        self.set_certificate(next);

        let changes_cluster = self.is_another_cluster(endpoint);
        self.set_endpoint(Some(&next.pair), endpoint);
        if changes_cluster {
            self.foreign_cas = pin_list(&self.retired_cas(Some(endpoint)));
            (self.servers, self.labels) = (Member::Absent, Member::Absent);
        }
        self.set_identity(Identity::held_by(&next.pair.leaf().subject).as_ref());
        self.time_floor = Member::Present(next.validity.not_before.seconds());
    }

    /// If the endpoint was lost, fills it and the identity in from what the other files say.
    pub fn restore(&mut self, state: &StoredState) {
        if let (Some(current), Some(endpoint), None) =
            (&state.current, &state.active_endpoint, self.endpoint())
        {
            self.set_endpoint(Some(&current.pair), endpoint);
            self.set_identity(state.identity.as_ref());
        }
    }

    fn entry(&self, pair: &CertifiedKey) -> Option<&CertificateEntry> {
        let key = pair.key().pin().to_string();
        items(&self.certificates).find(|entry| entry.key.get() == Some(&key))
    }

    fn entry_or_new(&self, pair: &CertifiedKey) -> CertificateEntry {
        self.entry(pair).cloned().unwrap_or_else(|| CertificateEntry {
            key: Member::Present(pair.key().pin().to_string()),
            ..CertificateEntry::default()
        })
    }

    fn entry_endpoint(&self, pair: Option<&CertifiedKey>) -> Option<Endpoint> {
        self.entry(pair?)?.cluster.get()?.to_endpoint()
    }

    /// Puts `entry` last, and removes any other entry for its key.
    fn put_entry(&mut self, entry: CertificateEntry) {
        let mut entries = self.certificates.get().cloned().unwrap_or_default();
        entries.retain(|other| other.get().is_none_or(|other| other.key.get() != entry.key.get()));
        entries.push(Member::Present(entry));
        self.certificates = Member::Present(entries);
    }
}

impl CertificateEntry {
    /// Serials from different sources cannot be compared, so they count as the same hardware.
    fn is_from_other_hardware(&self, current: &StoredCertificate) -> bool {
        let serials = self.hardware.to_serial().zip(current.hardware.as_ref());
        serials.is_some_and(|(serial, own)| serial.source == own.source && serial.value != own.value)
    }
}

/// The items of `list` that have the right type.
fn items<T>(list: &List<T>) -> impl Iterator<Item = &T> {
    list.get().into_iter().flatten().filter_map(Member::get)
}

/// An empty list is left out of the file.
fn list<T>(items: impl IntoIterator<Item = T>) -> List<T> {
    let items: Vec<_> = items.into_iter().map(Member::Present).collect();
    if items.is_empty() { Member::Absent } else { Member::Present(items) }
}

fn parse_pins(list: &List<String>) -> Vec<KeyPin> {
    items(list).filter_map(|pin| pin.parse().ok()).collect()
}

fn pin_list(pins: &[KeyPin]) -> List<String> {
    list(pins.iter().map(KeyPin::to_string))
}

fn ca_pins(endpoint: Option<&Endpoint>) -> Vec<KeyPin> {
    let roots = endpoint.and_then(|endpoint| endpoint.trust.roots());
    roots.iter().flat_map(|roots| roots.certificates()).map(|ca| ca.pin).collect()
}
