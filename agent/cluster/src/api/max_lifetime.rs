//! The cluster's limit on the lifetime of boxes' certificates, which is an annotation of `keylet-trust`.

use keylet_core::limits;
use keylet_kube::api::cluster_info::{MAX_LIFETIME, TRUST_PATH};
use keylet_kube::api::{ApiError, Client, ObjectMeta, PartialObjectMetadata};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};

use crate::client::{AdminClient, AdminError};

const SHAPE: Shape = Shape::Members(&[(
    "metadata",
    Shape::Members(&[("annotations", Shape::Members(&[(MAX_LIFETIME, Shape::ShortText)]))]),
)]);

/// The limit in seconds, if there is one.
///
/// The `cluster init` that sets a limit also lets the controller read it, so where that is forbidden there is none.
pub async fn get(client: &mut AdminClient) -> Result<Option<u32>, AdminError> {
    let found =
        match client.get_shaped::<PartialObjectMetadata>(TRUST_PATH, SHAPE, limits::OBJECT_BYTES).await {
            Err(error) if error.is_status(403) => None,
            found => found?,
        };
    match found.as_ref().and_then(|map| map.metadata.annotations.get(MAX_LIFETIME)).map(|text| text.parse()) {
        None | Some(Ok(0)) => Ok(None),
        Some(Ok(seconds @ limits::LIFETIME_MIN_SECONDS..)) => Ok(Some(seconds)),
        Some(_) => Err(Problem::new(
            Reason::BadReply,
            format_args!(
                "the annotation {MAX_LIFETIME} of kube-public/keylet-trust is no lifetime in seconds"
            ),
            "set it with `keylet cluster init --max-lifetime`",
        )
        .into()),
    }
}

/// Sets the limit in seconds. Zero lifts it.
pub async fn set(client: &mut Client, seconds: u32) -> Result<(), ApiError> {
    let mut patch = PartialObjectMetadata::default();
    annotate(&mut patch.metadata, seconds);
    client.patch(TRUST_PATH, &patch).await
}

/// Puts the limit on the metadata of `keylet-trust`.
pub fn annotate(metadata: &mut ObjectMeta, seconds: u32) {
    metadata.annotations.insert(MAX_LIFETIME.to_owned(), seconds.to_string());
}
