//! The certificates that have been issued to boxes, as their CSRs show them for about an hour.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::api::{Filtered, ObjectMeta};
use keylet_kube::identity::{AppName, NodeName};
use keylet_kube::json::Shape;
use keylet_kube::pki::{Certificate, KeyPin};
use serde::Deserialize;

use super::record::Record;

/// A certificate of a box, or of one of its apps.
#[derive(Clone, PartialEq)]
pub struct IssuedCertificate {
    pub box_name: NodeName,
    /// Unix seconds.
    pub not_after: i64,
    pub key: KeyPin,
}

/// A CSR with nothing but its certificate, which only a signer can write.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SignedCsr {
    metadata: ObjectMeta,
    status: Status,
}

#[derive(Default, Deserialize)]
struct Status {
    certificate: Option<String>,
}

impl IssuedCertificate {
    /// Whether this is the first that `record` learns of, though the box did not enrol with its key.
    pub fn may_follow_unseen(&self, record: &Record) -> bool {
        record.not_after.is_none() && record.enrolled_key != self.key.to_string()
    }
}

impl SignedCsr {
    pub fn is_signed(&self) -> bool {
        self.status.certificate.is_some()
    }

    /// `None` if it has no certificate yet, or that is not a box's.
    pub fn certificate(&self) -> Option<IssuedCertificate> {
        let pem = BASE64_STANDARD.decode(self.status.certificate.as_ref()?).ok()?;
        let chain = Certificate::chain_from_pem(&pem).ok()?;
        let leaf = chain.first()?;
        let box_name = NodeName::of(&leaf.subject).or_else(|| Some(AppName::of(&leaf.subject)?.1))?;
        Some(IssuedCertificate { box_name, not_after: leaf.not_after.seconds(), key: leaf.pin })
    }
}

impl Filtered for SignedCsr {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("status", Shape::Members(&[("certificate", Shape::All)])),
    ]);
    const MAX_BYTES: usize = limits::CSR_BYTES;
}

impl AsRef<ObjectMeta> for SignedCsr {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}
