//! `webhooks`: the HTTP receivers to which the identity's events are sent.

use std::fmt::{self, Display};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_core::route::{self, Destination};
use keylet_kube::identity::NodeName;
use keylet_kube::pki::CaBundle;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{Endpoint, Trust};

use super::reader::{Field, FieldError, Reader, Section};

/// One entry of `webhooks`: the address of a receiver, and how to verify it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    pub destination: Destination,
    pub endpoint: Endpoint,
    /// The path and any query. It may hold a secret, so it is never shown.
    pub path: String,
    /// Whether to use HTTP without TLS, which is allowed only to loopback.
    pub is_plain_http: bool,
}

impl Reader<'_> {
    pub fn webhooks(&mut self, list: Field) -> Result<Vec<Webhook>, FieldError> {
        let mut webhooks = Vec::new();
        for item in list.items_up_to(limits::WEBHOOKS)? {
            let mut section = Section::new(item)?;
            let url = section.field("url");
            let service = section.field("service");
            let ca_bundle = section.field("caBundle");
            self.check_keys(section)?;

            let (destination, (server, path, is_plain_http)) =
                match (url.read(parse_url)?, service.value.is_null()) {
                    (Some(url), true) => (Destination::Url, url),
                    (None, false) => (Destination::Service, self.service(service)?),
                    _ => return Err(item.error("each needs either `url` or `service`")),
                };
            let trust = ca_bundle.read(parse_bundle)?.map_or(Trust::System, Trust::Roots);
            webhooks.push(Webhook {
                destination,
                endpoint: Endpoint::new(server, trust),
                path,
                is_plain_http,
            });
        }
        Ok(webhooks)
    }

    fn service(&mut self, service: Field) -> Result<(ServerUrl, String, bool), FieldError> {
        let mut section = Section::new(service)?;
        let namespace = section.field("namespace");
        let name = section.field("name");
        let port = section.field("port");
        let path = section.field("path");
        self.check_keys(section)?;

        let (Some(namespace), Some(name)) = (namespace.read(parse_label)?, name.read(parse_label)?) else {
            return Err(service.error("it needs `namespace` and `name`"));
        };
        let port = port.read(|text| text.parse::<u16>().map_err(|_| "expected a number from 1 to 65535"))?;
        let path = path.text()?.unwrap_or_default();
        let url = format!(
            "https://{name}.{namespace}.svc:{}/{}",
            port.unwrap_or(443),
            path.trim_start_matches('/')
        );
        parse_url(&url).map_err(|cause| service.error(cause))
    }
}

fn parse_label(text: &str) -> Result<NodeName, &'static str> {
    text.parse().ok().filter(|_| !text.contains('.')).ok_or("expected letters, digits and `-`")
}

/// The server, the path, and whether the scheme is plain `http`.
fn parse_url(text: &str) -> Result<(ServerUrl, String, bool), String> {
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    let is_plain_http = scheme.eq_ignore_ascii_case("http");
    if !is_plain_http && !scheme.eq_ignore_ascii_case("https") {
        return Err("expected a URL that starts with https://, or http:// for loopback".to_owned());
    }
    let (server, path) = ServerUrl::parse_file_at(rest, if is_plain_http { 80 } else { 443 })
        .map_err(|error| error.to_string())?;
    if is_plain_http && !route::is_loopback(&server.address.host.to_string()) {
        return Err("plain http is for localhost and loopback addresses only; use https".to_owned());
    }
    Ok((server, path, is_plain_http))
}

/// Accepts PEM, or PEM in base64 as Kubernetes writes a `caBundle`.
fn parse_bundle(text: &str) -> Result<CaBundle, String> {
    let decoded = BASE64_STANDARD.decode(text.replace(char::is_whitespace, ""));
    CaBundle::from_pem(decoded.as_deref().unwrap_or(text.as_bytes()))
        .map_err(|cause| format!("expected CA certificates in PEM, or that in base64, but {cause}"))
}

impl Display for Webhook {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{}://{}",
            if self.is_plain_http { "http" } else { "https" },
            self.endpoint.server.address
        )
    }
}
