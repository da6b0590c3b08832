//! One attempt to hand one event to one receiver.

use keylet_core::limits;
use keylet_core::route::Destination;
use keylet_kube::clock::with_timeout;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::http::HttpError;
use keylet_kube::transport::url::ProxyUrl;
use keylet_kube::transport::{DialError, Dialer, Endpoint, ResolvedRoute, VerifyError, route_to};

use crate::settings::Webhook;
use crate::status::IdentityStatus;

pub struct DeliveryError {
    pub problem: Problem,
    /// The receiver has judged the event itself, so sending it again would only hold the next ones up.
    pub is_final: bool,
}

/// Where `webhook` is dialled, and as what. The API server's own Service stands for `active_endpoint`.
pub fn target(
    webhook: &Webhook,
    tunnel: Option<&ProxyUrl>,
    active_endpoint: Option<&Endpoint>,
) -> (Destination, Endpoint) {
    let endpoint = Endpoint { proxy: tunnel.cloned(), ..webhook.endpoint.clone() };
    match (route_to(webhook.destination, &endpoint), active_endpoint) {
        (Ok(ResolvedRoute::AsApiServer), Some(active_endpoint)) => {
            (Destination::ApiServer, active_endpoint.clone())
        }
        _ => (webhook.destination, endpoint),
    }
}

pub async fn deliver(
    webhook: &Webhook,
    body: &str,
    report: &IdentityStatus,
    tunnel: Option<&ProxyUrl>,
    dialer: &Dialer,
) -> Result<(), DeliveryError> {
    let failed = |cause: &dyn std::fmt::Display, remedy: &str| DeliveryError {
        problem: Problem::new(
            Reason::WebhookFailed,
            format_args!("cannot deliver events to {webhook}: {cause}"),
            remedy,
        ),
        is_final: false,
    };
    let (destination, endpoint) = target(webhook, tunnel, report.active_endpoint.as_ref());
    // One that has ended would fail the handshake even with a receiver that does not insist on it.
    let pair = report.client_config(dialer.clock.now()).and_then(|access| access.login.credential.pair);
    let dialled = match webhook.is_plain {
        true => Box::pin(keylet_kube::transport::dial_loopback(&endpoint.server.address)).await,
        false => Box::pin(dialer.dial_other(destination, &endpoint, pair.as_ref())).await,
    };
    let mut reader = dialled.map_err(|error| failed(&error, remedy(&error)))?;
    let server = &endpoint.server;
    let request = format!(
        "POST {}{} HTTP/1.1\r\nHost: {}\r\nUser-Agent: keylet/{}\r\nConnection: close\r\n\
         Content-Type: application/cloudevents+json; charset=utf-8\r\nContent-Length: {}\r\n\r\n{body}",
        server.prefix(),
        webhook.path,
        server.address,
        env!("CARGO_PKG_VERSION"),
        body.len()
    );
    let exchange = async {
        reader.stream.send(request.as_bytes()).await.map_err(HttpError::Io)?;
        reader.response().await
    };
    let see_logs = "see the receiver's logs";
    let reply = with_timeout(limits::REQUEST_TIMEOUT, exchange)
        .await
        .ok_or_else(|| failed(&"it did not answer", see_logs))?;
    match reply.map_err(|error| failed(&error, see_logs))?.start.code {
        200..300 => Ok(()),
        code @ 300..400 => Err(failed(
            &format_args!("it answered {code}, and redirects are not followed"),
            "give the final URL",
        )),
        code => Err(DeliveryError {
            is_final: matches!(code, 400 | 413 | 415 | 422),
            ..failed(&format_args!("it answered {code}"), see_logs)
        }),
    }
}

fn remedy(error: &DialError) -> &'static str {
    match error {
        DialError::Untrusted {
            cause: VerifyError::Ended { .. } | VerifyError::EndedByOurClock { .. },
            ..
        } => "renew the receiver's certificate, or set this box's clock if that is ahead",
        DialError::Untrusted { .. } => {
            "give the receiver's CA as `caBundle`, and check its certificate's name"
        }
        DialError::Proxy { .. } | DialError::ProxyVariable(_) => {
            "check the hop that is named, and its URL in `serviceTunnel` or HTTPS_PROXY"
        }
        _ => "check that the receiver is up; `keylet doctor` shows the route to it",
    }
}
