//! Finding out whether a DNS name or an address is an API server's, so that no box gets a certificate for it.

use std::net::IpAddr;

use keylet_core::limits::controller;
use keylet_core::time::BootTime;
use keylet_kube::api::{ApiError, Filtered};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{DialError, Dialer, Endpoint, VerifyError};
use serde::Deserialize;

use crate::client::{AdminClient, AdminError};
use crate::rollout::roster::Roster;

/// Checks names against the certificates of the API servers in the stored roster.
#[derive(Default)]
pub struct RosterCheck {
    /// The last failure to reach a server, and until when it is repeated without a new attempt.
    failure: Option<(Problem, BootTime)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Service {
    spec: ServiceSpec,
}

#[derive(Default, Deserialize)]
struct ServiceSpec {
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct EndpointSlice {
    endpoints: Option<Vec<SliceEndpoint>>,
}

#[derive(Deserialize)]
struct SliceEndpoint {
    addresses: Option<Vec<String>>,
}

impl Filtered for Service {
    const SHAPE: Shape<'static> = Shape::Members(&[("spec", Shape::Members(&[("clusterIPs", Shape::All)]))]);
}

impl Filtered for EndpointSlice {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("endpoints", Shape::Members(&[("addresses", Shape::All)]))]);
}

impl RosterCheck {
    /// Whether any server of the roster has a certificate that is valid for `name`.
    ///
    /// A server that cannot be reached fails only the CSR at hand, and costs its timeout only now and then.
    pub async fn any_serves(&mut self, client: &mut AdminClient, name: &str) -> Result<bool, AdminError> {
        if let Some((problem, _)) =
            self.failure.as_ref().filter(|(_, until)| client.clock().now().boot < *until)
        {
            return Err(problem.clone().into());
        }
        for server in Roster::stored(client).await? {
            let endpoint = Endpoint { server, ..client.endpoint.clone() };
            match serves(client.dialer(), &endpoint, name).await {
                Ok(false) => {}
                Ok(true) => return Ok(true),
                Err(error) => {
                    let cause =
                        format_args!("new serving names wait for every server of the roster: {error}");
                    let remedy = "start it, or name the others with `keylet trust status --api-server URL`";
                    let problem = Problem::new(Reason::ServerUnreachable, cause, remedy);
                    self.failure =
                        Some((problem.clone(), client.clock().now().boot + controller::ROSTER_RETRY));
                    return Err(problem.into());
                }
            }
        }
        Ok(false)
    }
}

/// The addresses of the Service `kubernetes` and of every server behind it, in [`canonical`] form.
pub async fn service_addresses(client: &mut AdminClient) -> Result<Vec<String>, ApiError> {
    const SERVICE: &str = "/api/v1/namespaces/default/services/kubernetes";
    const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
    let cluster_ips = client.get::<Service>(SERVICE).await?.and_then(|service| service.spec.cluster_ips);
    let endpoints = client.get::<EndpointSlice>(SLICE).await?.and_then(|slice| slice.endpoints);
    let servers = endpoints.into_iter().flatten().filter_map(|endpoint| endpoint.addresses);
    Ok(cluster_ips.into_iter().chain(servers).flatten().map(|address| canonical(&address)).collect())
}

/// Whether the certificate of the API server at `endpoint` is valid for `name`. `name` itself is never dialled.
pub async fn serves(dialer: &Dialer, endpoint: &Endpoint, name: &str) -> Result<bool, ApiError> {
    let Ok(host) = name.parse() else { return Ok(false) };
    if host == endpoint.server.address.host {
        return Ok(true);
    }
    match Box::pin(dialer.dial(&Endpoint { tls_name: Some(host), ..endpoint.clone() }, None)).await {
        Ok(_) => Ok(true),
        Err(DialError::Untrusted { cause: VerifyError::WrongName(_), .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// An address or a DNS name in the one spelling in which they are compared.
pub fn canonical(text: &str) -> String {
    text.parse::<IpAddr>()
        .map_or_else(|_| text.to_ascii_lowercase(), |address| address.to_canonical().to_string())
}
