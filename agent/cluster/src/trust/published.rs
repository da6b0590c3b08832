//! The CAs that a cluster publishes: in `cluster-info` for boxes that join, and in `keylet-trust` for the rest.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits::rollout::BUNDLE_BYTES;
use keylet_kube::api::cluster_info::ROLLOUT;
use keylet_kube::api::object::ObjectMeta;
use keylet_kube::json::Shape;
use keylet_kube::pki::{CaBundle, Certificate};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml;

use super::record::RolloutRecord;
use crate::rollout::stored::{DataObject, damaged};
use crate::{AdminClient, AdminError};

const COLLECTION: &str = "/api/v1/namespaces/kube-public/configmaps";
const KUBECONFIG: &str = "kubeconfig";
/// Each ConfigMap's name and key, in the order of writing: a box that joins never gets fewer CAs than the fleet has.
const LOCATIONS: [(&str, &str); 2] = [("cluster-info", KUBECONFIG), ("keylet-trust", "ca.crt")];
const SHAPE: Shape = Shape::Members(&[
    (
        "metadata",
        Shape::Members(&[
            ("resourceVersion", Shape::ShortText),
            ("annotations", Shape::Members(&[(ROLLOUT, Shape::All)])),
        ]),
    ),
    ("data", Shape::Members(&[(KUBECONFIG, Shape::All), ("ca.crt", Shape::All)])),
]);

type ConfigMap = DataObject<BTreeMap<String, String>>;

/// The cluster's published CAs and the record of their rollout, as read from both ConfigMaps.
#[derive(Default)]
pub struct PublishedCas {
    /// Every CA that is in either ConfigMap, and is not withdrawn.
    pub cas: Vec<Certificate>,
    /// Those that `trust remove` has withdrawn, and that a ConfigMap has all the same, as after a stale `kubectl apply`.
    pub withdrawn: Vec<Certificate>,
    pub record: RolloutRecord,
    /// Whether one ConfigMap lacks a CA of the other, as after an interrupted command or an edit by hand.
    pub copies_differ: bool,
    copies: Vec<StoredCopy>,
}

/// One ConfigMap's copy of the CAs, with what is needed to replace it.
struct StoredCopy {
    name: &'static str,
    key: &'static str,
    resource_version: String,
    /// The key's whole value: a kubeconfig, or PEM.
    value: String,
    /// The part of `value` that holds the CAs. Only this is replaced, so a kubeconfig keeps its other text.
    encoded_cas: String,
}

impl PublishedCas {
    pub async fn load(client: &mut AdminClient) -> Result<Self, AdminError> {
        let mut published = Self::default();
        for (name, key) in LOCATIONS {
            if let Some(found) =
                client.get_shaped(&format!("{COLLECTION}/{name}"), SHAPE, BUNDLE_BYTES).await?
            {
                published.merge(name, key, found)?;
            }
        }
        if published.copies.is_empty() {
            let message =
                "the cluster publishes no CA: kube-public has neither cluster-info nor keylet-trust";
            return Err(Problem::new(Reason::NotFound, message, "run `keylet cluster init`").into());
        }
        published.set_withdrawn_aside();
        Ok(published)
    }

    fn set_withdrawn_aside(&mut self) {
        let RolloutRecord { new, removed, .. } = &self.record;
        let is_withdrawn =
            |ca: &Certificate| removed.contains(&ca.pin.short()) && !new.contains(&ca.pin.short());
        (self.withdrawn, self.cas) = std::mem::take(&mut self.cas).into_iter().partition(is_withdrawn);
        self.copies_differ |= !self.withdrawn.is_empty();
    }

    /// Adds what one ConfigMap holds.
    fn merge(&mut self, name: &'static str, key: &'static str, mut found: ConfigMap) -> Result<(), Problem> {
        let object = format!("ConfigMap kube-public/{name}");
        let value = found.data.remove(key).unwrap_or_default();
        let (encoded_cas, pem) = match key {
            KUBECONFIG => inline_cas(&object, &value)?,
            _ => (value.clone(), value.clone().into_bytes()),
        };
        let bundle = CaBundle::from_pem(&pem).map_err(|error| damaged(&object, &error))?;
        self.copies_differ |= self.cas.iter().any(|ca| !bundle.certificates().contains(ca));
        for ca in bundle.certificates() {
            if !self.cas.contains(ca) {
                self.copies_differ |= !self.copies.is_empty();
                self.cas.push(ca.clone());
            }
        }
        // Either may have the older record: the second after an interrupted command, the first after a stale apply.
        if let Some(text) = found.metadata.annotations.get(ROLLOUT) {
            let record = RolloutRecord::parse(&object, text)?;
            let progress = |record: &RolloutRecord| (record.published_at, record.removed.len());
            if progress(&record) >= progress(&self.record) {
                self.record = record;
            }
        }
        let resource_version = found.metadata.resource_version;
        self.copies.push(StoredCopy { name, key, resource_version, value, encoded_cas });
        Ok(())
    }

    /// Writes `cas` and `record` to both ConfigMaps. It is a 409 if one has changed since it was read.
    pub async fn store(&self, client: &mut AdminClient) -> Result<(), AdminError> {
        let pem = CaBundle::new(self.cas.clone()).map(|all| all.to_pem()).unwrap_or_default();
        for copy in &self.copies {
            let encoded = if copy.key == KUBECONFIG { BASE64_STANDARD.encode(&pem) } else { pem.clone() };
            let patch = ConfigMap {
                metadata: ObjectMeta {
                    annotations: [(ROLLOUT.to_owned(), self.record.to_json())].into(),
                    ..ObjectMeta::at_version(&copy.resource_version)
                },
                data: [(copy.key.to_owned(), copy.value.replace(&copy.encoded_cas, &encoded))].into(),
            };
            client.patch(&format!("{COLLECTION}/{}", copy.name), &patch).await?;
        }
        for ca in self.withdrawn.iter().filter(|ca| self.cas.iter().all(|kept| kept.pin != ca.pin)) {
            log::warn!(
                "{} was withdrawn, and is dropped again; correct whatever applies the old ConfigMap",
                ca.pin.short()
            );
        }
        if self.copies_differ {
            let pins: Vec<_> = self.cas.iter().map(|ca| ca.pin.short()).collect();
            log::warn!("cluster-info and keylet-trust differed; both now have {}", pins.join(", "));
        }
        if self.copies.len() < LOCATIONS.len() {
            log::warn!("kube-public lacks cluster-info or keylet-trust; `keylet cluster init` makes both");
        }
        Ok(())
    }

    /// The published CAs that have one of these short pins. `None` if none has.
    pub fn bundle_of(&self, short_pins: &[String]) -> Option<CaBundle> {
        CaBundle::new(self.cas.iter().filter(|ca| short_pins.contains(&ca.pin.short())).cloned().collect())
    }

    /// The short pins of the CAs that are to stay, and of those to be removed. Outside a rollout, all stay.
    pub fn new_and_old(&self) -> (Vec<String>, Vec<String>) {
        let (mut new, mut old) = (Vec::new(), Vec::new());
        for pin in self.cas.iter().map(|ca| ca.pin.short()) {
            let side = if self.record.new.contains(&pin) { &mut new } else { &mut old };
            if !side.contains(&pin) {
                side.push(pin);
            }
        }
        if new.is_empty() { (old, new) } else { (new, old) }
    }
}

/// The `certificate-authority-data` of a kubeconfig's only cluster: as it stands in the text, and decoded.
fn inline_cas(object: &str, kubeconfig: &str) -> Result<(String, Vec<u8>), Problem> {
    let config = yaml::parse(kubeconfig.as_bytes()).map_err(|error| damaged(object, &error))?;
    let encoded = match config.get("clusters").items() {
        [only] => only.get("cluster").text_at("certificate-authority-data").map(str::trim),
        _ => None,
    };
    encoded
        .filter(|encoded| kubeconfig.contains(encoded))
        .and_then(|encoded| Some((encoded.to_owned(), BASE64_STANDARD.decode(encoded).ok()?)))
        .ok_or_else(|| damaged(object, &"it needs one cluster, with certificate-authority-data on one line"))
}
