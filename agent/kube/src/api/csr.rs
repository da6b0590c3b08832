//! A box's own CertificateSigningRequests: creating one, and following it until it is issued.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use serde::Deserialize;
use smol::future::{self, FutureExt};

use super::client::{ShortText, in_time};
use super::list_watch::{EventType, ListWatch, WatchOptions};
pub use super::new_csr::NewCsr;
use super::{ApiError, Client, Verb};
use crate::json::{self, JsonError, Shape};
use crate::pki::TpmChallenge;
use crate::text::percent_encode;

const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

const CONDITION: Shape = Shape::Members(&[
    ("type", Shape::ShortText),
    ("reason", Shape::ShortText),
    ("message", Shape::ShortText),
]);
const CSR: Shape = Shape::Members(&[
    ("metadata", Shape::Members(&[("name", Shape::All), ("resourceVersion", Shape::All)])),
    ("status", Shape::Members(&[("conditions", CONDITION), ("certificate", Shape::All)])),
]);

/// A CSR as the server has it.
#[derive(Debug, PartialEq, Eq)]
pub struct Csr {
    pub progress: Progress,
    /// The resourceVersion.
    pub version: String,
}

/// How far a CSR has got towards a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    Pending,
    /// It is pending until the box has proven that its key is in its TPM.
    Challenged(Box<TpmChallenge>),
    Approved,
    /// It was signed. This is the certificate chain in PEM.
    Issued(Vec<u8>),
    /// An approver refused it, for this reason.
    Denied(String),
    /// The signer refused it, for this reason.
    Failed(String),
    Deleted,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: heapless::String<253>,
    #[serde(default)]
    resource_version: heapless::String<64>,
}

#[derive(Default, Deserialize)]
struct Status {
    /// On the heap, like the certificate: the filter's buffer bounds both, and the stack stays small.
    conditions: Option<Vec<Condition>>,
    certificate: Option<String>,
}

#[derive(Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    kind: ShortText,
    #[serde(default)]
    reason: ShortText,
    #[serde(default)]
    message: ShortText,
}

/// Creates `csr`. It is a 409 if there is one of that name.
pub async fn create(client: &mut Client, csr: &NewCsr) -> Result<Csr, ApiError> {
    let body = csr.to_json()?;
    let request = (Verb::PostWithMetadataReply, PATH, &body[..]);
    client.call::<Object>(request, CSR, limits::CSR_BYTES).await?.into_csr(&csr.name)
}

/// Gets the CSR `name`. It is a 404 if there is none.
pub async fn get(client: &mut Client, name: &str) -> Result<Csr, ApiError> {
    let path = format!("{PATH}/{}", percent_encode(name));
    client.call::<Object>((Verb::Get, &path, &[]), CSR, limits::CSR_BYTES).await?.into_csr(name)
}

/// Watches a CSR until its progress differs from `last`, for at most `span`, and returns its progress.
///
/// Pass `version` only if it was read a moment ago, since the server refuses an old one. Without it, the
/// watch starts at version 0, from the server's cache: no version at all needs a newer etcd than many have.
pub async fn watch(
    client: &mut Client,
    name: &str,
    version: Option<&str>,
    mut last: Progress,
    span: Duration,
) -> Result<Progress, ApiError> {
    let path = format!("{PATH}?fieldSelector=metadata.name%3D{}", percent_encode(name));
    let options = WatchOptions {
        verb: Verb::Get,
        resource_version: version.unwrap_or("0"),
        timeout: span,
        allow_bookmarks: false,
    };
    let clock = client.clock().clone();
    let one_csr = ListWatch { path: &path, shape: CSR, max_object_bytes: limits::CSR_BYTES };
    let mut watch = one_csr.watch(client, options).await?;
    let meter = watch.meter.clone();
    let follow = async {
        let mut is_newly_approved = false;
        loop {
            // An ERROR event holds no CSR, so it ends the watch here as the failure that it is.
            let unsigned = async {
                if !is_newly_approved {
                    return future::pending().await;
                }
                meter.stalled(&clock, limits::SIGNING_GRACE).await;
                Ok(None)
            };
            let Some(event) = watch.next::<Object>(json::decode).or(unsigned).await? else { return Ok(last) };
            match event.object.into_csr(name)?.progress {
                _ if event.kind == EventType::Deleted => return Ok(Progress::Deleted),
                Progress::Pending => {}
                same @ (Progress::Challenged(_) | Progress::Approved) if same == last => {}
                Progress::Approved => (last, is_newly_approved) = (Progress::Approved, true),
                end => return Ok(end),
            }
        }
    };
    let overdue = async {
        clock.sleep(span).await;
        span + meter.stalled(&clock, limits::WATCH_SLACK).await
    };
    in_time(follow, overdue).await
}

impl Object {
    fn into_csr(self, name: &str) -> Result<Csr, ApiError> {
        let Status { conditions, certificate } = self.status.unwrap_or_default();
        if self.metadata.name != name {
            return Err(JsonError::Unexpected.into());
        }
        let find = |kind: &str| conditions.iter().flatten().find(|condition| condition.kind == kind);
        let progress = match (find("Denied"), find("Failed"), certificate.filter(|text| !text.is_empty())) {
            (Some(denied), ..) => Progress::Denied(denied.explanation()),
            (_, Some(failed), _) => Progress::Failed(failed.explanation()),
            (.., Some(text)) => {
                Progress::Issued(BASE64_STANDARD.decode(text).map_err(|_| JsonError::Unexpected)?)
            }
            _ if find("Approved").is_some() => Progress::Approved,
            _ => find(TpmChallenge::CONDITION)
                .and_then(|condition| TpmChallenge::from_message(&condition.message))
                .map_or(Progress::Pending, |challenge| Progress::Challenged(challenge.into())),
        };
        Ok(Csr { progress, version: self.metadata.resource_version.to_string() })
    }
}

impl Condition {
    fn explanation(&self) -> String {
        let parts: Vec<_> =
            [self.reason.as_str(), &self.message].into_iter().filter(|part| !part.is_empty()).collect();
        if parts.is_empty() { "no reason was given".to_owned() } else { parts.join(": ") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::list_watch::WatchEvent;

    fn decode(object: &str) -> Result<Progress, ApiError> {
        let mut kept = vec![0; limits::CSR_BYTES];
        let mut filter =
            json::Filter::new(Shape::Members(&[("type", Shape::All), ("object", CSR)]), &mut kept);
        filter.feed(format!(r#"{{"type":"ADDED","object":{object}}}"#).as_bytes())?;
        Ok(filter.decode::<WatchEvent<Object>>()?.object.into_csr("a")?.progress)
    }

    #[test]
    fn a_member_of_the_wrong_type_is_an_error_and_no_panic() {
        let object =
            r#"{"metadata":{"name":@0},"status":{"conditions":[{"type":@1,"message":@2}],"certificate":@3}}"#;
        let fill = |values: [&str; 4]| {
            (0..4).fold(object.to_owned(), |text, at| text.replace(&format!("@{at}"), values[at]))
        };
        let sound = [r#""a""#, r#""Denied""#, r#""\u003c\ud83d\ude00""#, r#""""#];
        assert_eq!(decode(&fill(sound)).unwrap(), Progress::Denied("<😀".into()));
        for wrong in ["1", "-1e999", "true", "[]", "[[1]]", "{}", r#"{"name":{}}"#] {
            assert!(decode(wrong).is_err(), "{wrong}");
            for at in 0..4 {
                let mut values = sound;
                values[at] = wrong;
                assert!(decode(&fill(values)).is_err(), "{wrong} at {at}");
            }
        }
    }
}
