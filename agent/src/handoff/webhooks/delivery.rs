//! One attempt to send one event to one receiver.

use std::time::Duration;

use keylet_core::limits;
use keylet_core::route::Destination;
use keylet_kube::calendar::parse_http_date;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::http::{Fields, HttpError};
use keylet_kube::transport::url::ProxyUrl;
use keylet_kube::transport::{DialError, Dialer, Endpoint, ResolvedRoute, VerifyError, route_to};

use crate::settings::Webhook;
use crate::status::IdentityStatus;

/// An event was not accepted by its receiver.
pub struct DeliveryError {
    pub problem: Problem,
    /// The receiver has rejected the event itself, so sending it again would only delay the next ones.
    pub is_permanent: bool,
    /// The pause that the receiver asked for.
    pub retry_after: Option<Duration>,
}

/// The kind of destination and the endpoint to connect to for `webhook`.
///
/// A webhook that names the API server's own Service is sent to `active_endpoint`.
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

/// Posts `body` to `webhook` over a new connection.
pub async fn deliver(
    webhook: &Webhook,
    body: &str,
    status: &IdentityStatus,
    tunnel: Option<&ProxyUrl>,
    dialer: &Dialer,
) -> Result<(), DeliveryError> {
    let failed = |cause: &dyn std::fmt::Display, remedy: &str| DeliveryError {
        problem: Problem::new(
            Reason::WebhookFailed,
            format_args!("cannot deliver events to {webhook}: {cause}"),
            remedy,
        ),
        is_permanent: false,
        retry_after: None,
    };
    let (destination, endpoint) = target(webhook, tunnel, status.active_endpoint.as_ref());
    // An expired certificate is not presented: it would fail the handshake even where one is optional.
    let pair = status.client_config(dialer.clock.now()).and_then(|config| config.login.credential.pair);
    let connected = match webhook.is_plain_http {
        true => Box::pin(keylet_kube::transport::dial_loopback(&endpoint.server.address)).await,
        false => Box::pin(dialer.dial_other(destination, &endpoint, pair.as_ref())).await,
    };
    let mut reader = connected.map_err(|error| failed(&error, remedy(&error)))?;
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
    let meter = reader.stream.meter.clone();
    let exchange = async {
        reader.stream.send(request.as_bytes()).await.map_err(HttpError::Io)?;
        reader.response().await
    };
    let see_logs = "see the receiver's logs";
    let reply = meter.unless_stalled(&dialer.clock, limits::REQUEST_TIMEOUT, exchange).await;
    let reply = reply.map_err(|_| failed(&"it did not answer", see_logs))?;
    let head = reply.map_err(|error| failed(&error, see_logs))?;
    match head.start.code {
        200..300 => Ok(()),
        code @ 300..400 => Err(failed(
            &format_args!("it answered {code}, and redirects are not followed"),
            "give the final URL",
        )),
        code => Err(DeliveryError {
            is_permanent: matches!(code, 400 | 413 | 415 | 422),
            retry_after: retry_after(&head.fields),
            ..failed(&format_args!("it answered {code}"), see_logs)
        }),
    }
}

/// `Retry-After` holds seconds or a date. A date counts from the reply's `Date`, since the box's clock may be wrong.
fn retry_after(fields: &Fields) -> Option<Duration> {
    let text = fields.get("retry-after")?;
    let until_date = || {
        let (until, sent) = (parse_http_date(text)?, parse_http_date(fields.get("date")?)?);
        u64::try_from(until.seconds() - sent.seconds()).ok()
    };
    text.parse().ok().or_else(until_date).map(Duration::from_secs)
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

#[cfg(test)]
mod tests {
    use keylet_kube::transport::Stream;
    use keylet_kube::transport::http::Reader;

    use super::*;

    #[test]
    fn retry_after_is_read_as_seconds_or_as_a_date() {
        for (fields, seconds) in [
            ("Retry-After: 7", Some(7)),
            ("Retry-After: Tue, 19 Jan 2038 03:15:08 GMT\r\nDate: Tue, 19 Jan 2038 03:14:08 GMT", Some(60)),
            ("Retry-After: Tue, 19 Jan 2038 03:13:08 GMT\r\nDate: Tue, 19 Jan 2038 03:14:08 GMT", None),
            ("Retry-After: Tue, 19 Jan 2038 03:15:08 GMT", None),
            ("Retry-After: -1", None),
        ] {
            let reply = format!("HTTP/1.1 429 Too Many Requests\r\n{fields}\r\n\r\n");
            let mut reader = Reader::new(Stream::new(smol::io::Cursor::new(reply.into_bytes())));
            let head = smol::future::block_on(reader.response()).unwrap();
            assert_eq!(retry_after(&head.fields), seconds.map(Duration::from_secs), "{fields}");
        }
    }
}
