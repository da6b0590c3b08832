//! The CAs that a cluster publishes, in `cluster-info` for boxes that join and in `keylet-trust` for those that have.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits::rollout::{BUNDLE_BYTES, CAS};
use keylet_kube::api::cluster_info::ROLLOUT;
use keylet_kube::api::{Client, object};
use keylet_kube::json::Shape;
use keylet_kube::pki::{CaBundle, Certificate};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::{self, Value};

use crate::AdminError;
use crate::rollout::stored::{self, damaged};

const COLLECTION: &str = "/api/v1/namespaces/kube-public/configmaps";
/// Each ConfigMap with its key, in the order of writing: a box that joins never gets less than the fleet has.
const PLACES: [(&str, &str); 2] = [("cluster-info", "kubeconfig"), ("keylet-trust", "ca.crt")];

#[derive(Default)]
pub struct Published {
    /// Those of both ConfigMaps.
    pub cas: Vec<Certificate>,
    pub rollout: Rollout,
    /// Whether both have them all. They differ after a command that was cut short, or an edit by hand.
    pub is_in_step: bool,
    copies: Vec<Place>,
}

struct Place {
    name: &'static str,
    key: &'static str,
    object: Value,
    /// The part of the key's value that is the bundle.
    encoded: String,
}

/// What `trust add` and `trust remove` last did. CAs go by their short pins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rollout {
    pub new: Vec<String>,
    /// When those were published, in Unix seconds.
    pub at: i64,
    /// A CA that is also new was published before, so an older check-in that names it proves nothing.
    pub removed: Vec<String>,
}

impl Published {
    pub async fn load(client: &mut Client) -> Result<Self, AdminError> {
        const SHAPE: Shape = Shape::Members(&[
            (
                "metadata",
                Shape::Members(&[
                    ("resourceVersion", Shape::Message),
                    ("annotations", Shape::Members(&[(ROLLOUT, Shape::All)])),
                ]),
            ),
            ("data", Shape::Members(&[("kubeconfig", Shape::All), ("ca.crt", Shape::All)])),
        ]);
        let mut published = Self { is_in_step: true, ..Self::default() };
        for (name, key) in PLACES {
            if let Some(object) =
                object::get(client, &format!("{COLLECTION}/{name}"), SHAPE, BUNDLE_BYTES).await?
            {
                published.read(name, key, object)?;
            }
        }
        if published.copies.is_empty() {
            let message =
                "the cluster publishes no CA: kube-public has neither cluster-info nor keylet-trust";
            return Err(Problem::new(Reason::NotFound, message, "run `keylet cluster init`").into());
        }
        Ok(published)
    }

    fn read(&mut self, name: &'static str, key: &'static str, object: Value) -> Result<(), AdminError> {
        let what = format!("ConfigMap kube-public/{name}");
        let mut encoded = object.get("data").text_at(key).unwrap_or_default().to_owned();
        let mut pem = encoded.clone().into_bytes();
        if key == "kubeconfig" {
            let config = yaml::parse(&pem).map_err(|error| damaged(&what, &error))?;
            let inline = match config.get("clusters").items() {
                [only] => only.get("cluster").text_at("certificate-authority-data").map(str::trim),
                _ => None,
            };
            let lacking = "it needs one cluster, with certificate-authority-data on one line";
            let inline =
                inline.filter(|inline| encoded.contains(inline)).ok_or_else(|| damaged(&what, &lacking))?;
            pem = BASE64_STANDARD.decode(inline).map_err(|_| damaged(&what, &lacking))?;
            encoded = inline.to_owned();
        }
        let bundle = CaBundle::from_pem(&pem).map_err(|error| damaged(&what, &error))?;
        let theirs = bundle.certificates();
        self.is_in_step &= self.cas.iter().all(|ca| theirs.contains(ca));
        for ca in theirs {
            if !self.cas.contains(ca) {
                self.is_in_step &= self.copies.is_empty();
                self.cas.push(ca.clone());
            }
        }
        // The first is written first, so it is never the older.
        if let Some(text) = object.get("metadata").get("annotations").text_at(ROLLOUT)
            && self.rollout == Rollout::default()
        {
            self.rollout = Rollout::parse(&what, text)?;
        }
        self.copies.push(Place { name, key, object, encoded });
        Ok(())
    }

    /// Writes `cas` and `rollout` to both ConfigMaps, unless one has changed since it was read.
    pub async fn store(&self, client: &mut Client) -> Result<(), AdminError> {
        let pem = self.bundle(&|_| true).map(|all| all.to_pem()).unwrap_or_default();
        for Place { name, key, object, encoded } in &self.copies {
            let bundle = if *key == "kubeconfig" { BASE64_STANDARD.encode(&pem) } else { pem.clone() };
            let value = object.get("data").text_at(key).unwrap_or_default().replace(encoded, &bundle);
            let annotations = Value::map([(ROLLOUT, self.rollout.to_text().into())]);
            let patch = Value::map([
                ("metadata", Value::map([("annotations", annotations)])),
                ("data", Value::map([(key, value.into())])),
            ]);
            stored::swap(client, &format!("{COLLECTION}/{name}"), object, patch).await?;
        }
        if !self.is_in_step {
            let pins: Vec<_> = self.cas.iter().map(|ca| ca.pin.short()).collect();
            log::warn!("cluster-info and keylet-trust differed; both now have {}", pins.join(", "));
        }
        if self.copies.len() < PLACES.len() {
            log::warn!("kube-public lacks cluster-info or keylet-trust; `keylet cluster init` makes both");
        }
        Ok(())
    }

    /// The CAs whose short pins `keep` picks, if any.
    pub fn bundle(&self, keep: &dyn Fn(&String) -> bool) -> Option<CaBundle> {
        CaBundle::new(self.cas.iter().filter(|ca| keep(&ca.pin.short())).cloned().collect())
    }

    /// The short pins of the CAs that stay, and of those that go. With no rollout under way, all stay.
    pub fn new_and_old(&self) -> (Vec<String>, Vec<String>) {
        let (mut new, mut old) = (Vec::new(), Vec::new());
        for pin in self.cas.iter().map(|ca| ca.pin.short()) {
            let side = if self.rollout.new.contains(&pin) { &mut new } else { &mut old };
            if !side.contains(&pin) {
                side.push(pin);
            }
        }
        if new.is_empty() { (old, new) } else { (new, old) }
    }
}

impl Rollout {
    fn parse(object: &str, text: &str) -> Result<Self, AdminError> {
        let node = yaml::parse(text.as_bytes()).map_err(|error| damaged(object, &error))?;
        stored::check_format(object, node.text_at("v"))?;
        let pins =
            |key| node.text_at(key).unwrap_or_default().split_terminator(',').map(str::to_owned).collect();
        Ok(Self { new: pins("new"), at: node.get("at").integer().unwrap_or(0), removed: pins("removed") })
    }

    fn to_text(&self) -> String {
        let latest = &self.removed[self.removed.len().saturating_sub(CAS)..];
        let (new, removed) = (self.new.join(","), latest.join(","));
        let node =
            [("v", 1.into()), ("new", new.into()), ("at", self.at.into()), ("removed", removed.into())];
        Value::map(node).to_line().trim_end().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_stays_readable() {
        let sample =
            r#"{"v": 1,"new": "0123456789ab","at": 1798191903,"removed": "ba9876543210,00000000000e"}"#;
        let rollout = Rollout::parse("it", sample).ok().unwrap();
        assert_eq!((rollout.new.len(), rollout.at, rollout.removed.len()), (1, 1798191903, 2));
        assert_eq!(rollout.to_text(), sample);
        assert!(Rollout::parse("it", r#"{"v": 2}"#).is_err());
    }
}
