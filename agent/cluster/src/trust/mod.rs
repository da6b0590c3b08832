//! `keylet trust`: replaces the cluster's CA without locking a box out.
//!
//! [`add`] publishes the new CA beside the old one. [`status`] says which step is safe next, from what the boxes
//! report and the API servers show. [`remove`] withdraws the old CA once nothing depends on it.
//!
//! With a link certificate, a box that misses all that can follow later.
//!
//! A CA is named by its short pin throughout, as it is in a box's check-in.

mod client_cas;
mod edit;
mod links;
mod observe;
mod plan;
mod published;
mod record;
mod status;
mod warnings;

use keylet_kube::pki::Certificate;

use crate::rollout::roster::Roster;
use crate::{AdminClient, AdminError};
pub use links::LinkSource;
use links::PublishedLinks;
pub use observe::CheckOptions;
use observe::observe;
pub use plan::SilentBox;
use published::PublishedCas;
pub use status::{CaStatus, TrustStatus, status};

/// Publishes `cas` beside the present CAs, as the ones to move to, and any `link` to them.
///
/// Returns the message for the administrator.
pub async fn add(
    client: &mut AdminClient,
    cas: &[Certificate],
    link: Option<&LinkSource>,
) -> Result<String, AdminError> {
    let (mut published, now) = (PublishedCas::load(client).await?, client.clock().now().cluster.seconds());
    let message = if let Some(source) = link {
        let mut links = PublishedLinks::load(client).await?;
        let (new, mut message) = links.add(&published, cas, source)?;
        // A link that is made late must not turn a later rollout round.
        if !published.cas.contains(&new) {
            message += &edit::add(&mut published, &[new], now)?;
        }
        links.store(client).await?;
        message
    } else {
        edit::add(&mut published, cas, now)?
    };
    published.store(client).await?;
    Roster::warn_if_incomplete(client).await;
    Ok(message)
}

/// Withdraws the CA whose pin starts with `pin_prefix`, unless a server or a box depends on it.
pub async fn remove(
    client: &mut AdminClient,
    pin_prefix: &str,
    options: &CheckOptions,
) -> Result<String, AdminError> {
    let mut published = PublishedCas::load(client).await?;
    let pin = edit::find_removable(&published, pin_prefix)?;
    let observed = Box::pin(observe(client, &published, options)).await?;
    observed.check_removal(&pin.short())?;
    for warning in warnings::unmanaged_clients(client, &observed).await {
        log::warn!("{warning}");
    }
    let own_and_removed = client.credential.pair.as_ref().zip(published.bundle_of(&[pin.short()]));
    if own_and_removed.is_some_and(|(own, removed)| removed.issuer_of(own.leaf()).is_some()) {
        log::warn!("your own certificate is of that CA: replace it before the CA leaves --client-ca-file");
    }
    edit::remove(&mut published, pin);
    let mut links = PublishedLinks::load(client).await?;
    if links.drop_abandoned(pin, &published.cas) {
        links.store(client).await?;
    }
    published.store(client).await?;
    Ok(format!("removed {pin}; each box drops it at its next check-in"))
}
