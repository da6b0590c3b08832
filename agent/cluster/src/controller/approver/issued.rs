//! Follows the serving certificates that are issued, and notes in their claims when they expire.
//!
//! Only the signer decides how long a certificate lasts, and Kubernetes deletes its CSR an hour later.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits::{self, controller};
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::json::Shape;
use keylet_kube::pki::{Certificate, CertificateSpec};
use keylet_kube::text::percent_encode;
use serde::Deserialize;

use super::serving::names_of;
use super::submitted_request::SubmittedRequest;
use crate::api::{csr, serving_claim};
use crate::client::get_object;
use crate::reconciler::{CacheEntry, Reflector};

/// The UID of a serving CSR that has its certificate.
#[derive(PartialEq)]
pub struct Issued(String);

/// A CSR as the watch shows it, with only the start of its certificate.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WatchedCsr {
    metadata: ObjectMeta,
    status: Status,
}

/// A CSR with its whole request and certificate.
#[derive(Default, Deserialize)]
#[serde(default)]
struct IssuedCsr {
    metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    request: String,
    username: String,
}

#[derive(Default, Deserialize)]
struct Status {
    certificate: Option<String>,
}

/// A cache of the issued serving CSRs. They are apart from the pending ones, whose room they must not take.
pub fn reflector() -> Reflector<Issued> {
    let signer = percent_encode(CertificateSpec::SERVING_SIGNER);
    Reflector::new(format!("{}?fieldSelector=spec.signerName%3D{signer}", csr::PATH))
}

/// Notes some of the certificates that are new since the last call. The rest, and any that fail, are left for the next.
pub async fn note_new(client: &mut Client, issued: &Reflector<Issued>) -> Result<(), ApiError> {
    let mut names = issued.take_changed(controller::CSRS_PER_TURN).into_iter();
    while let Some(name) = names.next() {
        match note(client, &name).await {
            // keylet approves no CSR that it cannot read.
            Ok(()) | Err(ApiError::Json(_)) => {}
            Err(error) => {
                names.chain([name]).for_each(|name| issued.requeue(&name));
                return Err(error);
            }
        }
    }
    Ok(())
}

async fn note(client: &mut Client, csr_name: &str) -> Result<(), ApiError> {
    let path = format!("{}/{}", csr::PATH, percent_encode(csr_name));
    let Some(csr) = get_object::<IssuedCsr>(client, &path).await? else { return Ok(()) };
    let Some((node, names, not_after)) = csr.parse() else { return Ok(()) };
    for name in names {
        if let Some(claim) = serving_claim::get(client, &name).await?.filter(|claim| claim.holder == node) {
            claim.note_issued(client, &csr.metadata.uid, not_after).await?;
        }
    }
    Ok(())
}

impl IssuedCsr {
    /// The node that asked, the names that it asked for, and the certificate's expiry in Unix seconds.
    fn parse(&self) -> Option<(&str, Vec<String>, i64)> {
        let request = SubmittedRequest::from_pem(&BASE64_STANDARD.decode(&self.spec.request).ok()?).ok()?;
        let pem = BASE64_STANDARD.decode(self.status.certificate.as_ref()?).ok()?;
        let not_after = Certificate::chain_from_pem(&pem).ok()?.first()?.not_after.seconds();
        let names = Some(names_of(&request.alt_names)).filter(|names| names.len() <= limits::ALT_NAMES)?;
        Some((self.spec.username.strip_prefix("system:node:")?, names, not_after))
    }
}

impl CacheEntry for Issued {
    type Object = WatchedCsr;

    fn from_object(WatchedCsr { metadata, status }: WatchedCsr) -> Option<Self> {
        let is_wanted = status.certificate.is_some() && metadata.name.len() <= controller::NAME_BYTES;
        is_wanted.then_some(Self(metadata.uid))
    }
}

impl Filtered for WatchedCsr {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("status", Shape::Members(&[("certificate", Shape::ShortText)])),
    ]);
}

impl Filtered for IssuedCsr {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("spec", Shape::Members(&[("request", Shape::All), ("username", Shape::All)])),
        ("status", Shape::Members(&[("certificate", Shape::All)])),
    ]);
    /// A request and a certificate, each of which is read on its own elsewhere.
    const MAX_BYTES: usize = 2 * limits::CSR_BYTES;
}

impl AsRef<ObjectMeta> for WatchedCsr {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}
