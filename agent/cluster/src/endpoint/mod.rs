//! `keylet endpoint`: moves the API server to another address without stranding a box.
//!
//! [`add`] publishes an address, which each box proves at its check-in. [`status`] names the boxes that have not.
//! [`remove`] withdraws an address once every box has another, and each box then leaves it.

mod plan;

use keylet_core::limits::OBJECT_BYTES;
use keylet_core::limits::rollout::ENDPOINTS;
use keylet_kube::api::cluster_info::TRUST_PATH;
use keylet_kube::api::endpoints::{ANNOTATION, PublishedEndpoints};
use keylet_kube::api::{ObjectMeta, PartialObjectMetadata};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{DialError, Endpoint};

use self::plan::Observations;
pub use self::plan::{AddressStatus, EndpointStatus};
use crate::rollout::boxes;
use crate::rollout::stored::damaged;
use crate::{AdminClient, AdminError};

const SHAPE: Shape = Shape::Members(&[(
    "metadata",
    Shape::Members(&[
        ("resourceVersion", Shape::ShortText),
        ("annotations", Shape::Members(&[(ANNOTATION, Shape::All)])),
    ]),
)]);

/// Publishes `server` as the address to move to. For one that is published, this has the boxes try it again.
pub async fn add(client: &mut AdminClient, server: &ServerUrl) -> Result<String, AdminError> {
    let (mut published, version) = load(client).await?;
    published.servers.retain(|other| other != server);
    published.servers.insert(0, server.clone());
    published.added_at = client.clock().now().cluster.seconds().max(published.added_at.saturating_add(1));
    if published.servers.len() > ENDPOINTS {
        let cause = format_args!("the limit is {ENDPOINTS} addresses");
        return Err(Problem::new(
            Reason::BadConfiguration,
            cause,
            "remove one with `keylet endpoint remove`",
        )
        .into());
    }
    store(client, &published, version).await?;
    // Boxes may well reach what this machine cannot.
    if let Err(error) = dial(client, server).await {
        log::warn!("it does not work from here: {error}");
    }
    Ok(format!("published {server}; next: `keylet endpoint status`"))
}

/// Says which boxes have not proven the latest address, or still use one that was removed.
pub async fn status(client: &mut AdminClient, ignore: &[NodeName]) -> Result<EndpointStatus, AdminError> {
    let (published, boxes) = (load(client).await?.0, boxes::list(client, ignore).await?);
    let warnings = boxes.warning.filter(|_| !published.servers.is_empty()).into_iter().collect();
    let observed = Observations { published, boxes: boxes.waited_for };
    Ok(EndpointStatus { warnings, ..observed.status(&client.endpoint.server) })
}

/// Withdraws `server`, unless a box may have no other address. It need not be published: boxes may have joined there.
pub async fn remove(
    client: &mut AdminClient,
    server: &ServerUrl,
    ignore: &[NodeName],
) -> Result<String, AdminError> {
    let (published, version) = load(client).await?;
    let boxes = boxes::list(client, ignore).await?;
    boxes.warning.inspect(|warning| log::warn!("{warning}"));
    let observed = Observations { published, boxes: boxes.waited_for };
    let (is_published, is_reported) =
        (observed.published.servers.contains(server), observed.is_reported(server));
    // An address that was mistyped has never worked for anyone, so no box is waited for.
    if is_reported || !is_published || dial(client, server).await.is_ok() {
        observed.check_removal(server)?;
    }
    if !is_published && !is_reported && !observed.published.removed.contains(server) {
        log::warn!("it is not published, and no box reports it: is it written as the boxes have it?");
    }
    let mut published = observed.published;
    published.servers.retain(|other| other != server);
    published.removed.retain(|other| other != server);
    published.removed.insert(0, server.clone());
    store(client, &published, version).await?;
    Ok(format!("removed {server}; each box leaves it at its next check-in"))
}

/// What is published, and the resourceVersion of the ConfigMap.
async fn load(client: &mut AdminClient) -> Result<(PublishedEndpoints, String), AdminError> {
    let Some(PartialObjectMetadata { metadata }) = client.get_shaped(TRUST_PATH, SHAPE, OBJECT_BYTES).await?
    else {
        let cause = "this cluster has no ConfigMap kube-public/keylet-trust, where boxes learn addresses";
        return Err(Problem::new(Reason::NotFound, cause, "run `keylet cluster init`").into());
    };
    let published = match metadata.annotations.get(ANNOTATION) {
        None => PublishedEndpoints::default(),
        Some(text) => PublishedEndpoints::from_annotation(text).ok_or_else(|| {
            damaged(
                "the annotation keylet/endpoints of kube-public/keylet-trust",
                &"it is damaged, or a newer keylet's",
            )
        })?,
    };
    Ok((published, metadata.resource_version))
}

async fn store(
    client: &mut AdminClient,
    published: &PublishedEndpoints,
    version: String,
) -> Result<(), AdminError> {
    let mut metadata = ObjectMeta::at_version(version);
    metadata.annotations.insert(ANNOTATION.to_owned(), published.to_annotation());
    Ok(client.patch(TRUST_PATH, &PartialObjectMetadata { metadata }).await?)
}

/// Verifies the server at `server` with the administrator's CAs. No credential is sent.
async fn dial(client: &AdminClient, server: &ServerUrl) -> Result<(), DialError> {
    let endpoint = Endpoint { server: server.clone(), ..client.endpoint.clone() };
    Box::pin(client.dialer().dial(&endpoint, None)).await.map(drop)
}
