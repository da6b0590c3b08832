//! Collects the [`Observations`] for a CA rollout: what each box last reported, and what each API server shows.

use keylet_core::key_rollout::VerifierState;
use keylet_kube::api::{ApiError, Client, links};
use keylet_kube::identity::NodeName;
use keylet_kube::pki::{CaBundle, CertifiedKey, Links, Usage};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Endpoint, Trust};

use super::client_cas::ClientCas;
use super::links::PublishedLinks;
use super::plan::{LinkPath, Observations, ObservedServer};
use super::published::PublishedCas;
use crate::rollout::boxes::{self, Boxes};
use crate::rollout::roster::Roster;
use crate::{AdminClient, AdminError};

/// The flags that change how `trust status` and `trust remove` check the boxes and servers.
pub struct CheckOptions {
    /// The boxes not to wait for.
    pub ignore: Vec<NodeName>,
    /// A client certificate of the new CA, with which to test whether each server accepts that CA.
    pub probe: Option<CertifiedKey>,
}

/// Connects to each server of the roster, and lists the boxes.
pub async fn observe(
    client: &mut AdminClient,
    published: &PublishedCas,
    options: &CheckOptions,
) -> Result<Observations, AdminError> {
    let (new_cas, old_cas) = published.new_and_old();
    let new_bundle = published.bundle_of(&new_cas);
    let probe = choose_probe(client, new_bundle.as_ref(), options.probe.as_ref())?;
    let roster = Roster::load(client).await?;
    let mut checked = Vec::new();
    for url in &roster.servers {
        let endpoint = Endpoint { server: url.clone(), ..client.endpoint.clone() };
        checked.push(Box::pin(check_server(client.dialer(), endpoint, published, probe.as_ref())).await);
    }
    // Read after the servers, so that it lists every CA whose name they sent.
    let client_cas = ClientCas::load(client).await?;
    let mut servers = Vec::new();
    for (mut server, client_ca_names) in checked {
        if server.accepts_new_clients == VerifierState::Unseen && server.error.is_none() {
            let new = new_bundle.iter().flat_map(CaBundle::certificates);
            let mut states = new.map(|ca| client_cas.server_accepts(ca, &client_ca_names));
            server.accepts_new_clients =
                states.find(|state| *state != VerifierState::Ready).unwrap_or(VerifierState::Ready);
        }
        servers.push(server);
    }
    let (links, link_warnings) = Box::pin(served_links(client, published, &roster)).await?;
    let Boxes { waited_for, skipped, warning } = boxes::list(client, &options.ignore).await?;
    Ok(Observations {
        new_cas,
        old_cas,
        record: published.record.clone(),
        copies_differ: published.copies_differ,
        client_cas: client_cas.for_clients.iter().map(|ca| ca.pin.short()).collect(),
        roster,
        servers,
        boxes: waited_for,
        skipped_boxes: skipped,
        unenrolled_warning: warning,
        links,
        link_warnings,
        now: client.clock().now().cluster.seconds(),
    })
}

/// Where the links lead that every server gives to a box without a credential, and a warning for each that gives too few.
async fn served_links(
    client: &mut AdminClient,
    published: &PublishedCas,
    roster: &Roster,
) -> Result<(Vec<LinkPath>, Vec<String>), AdminError> {
    let stored = PublishedLinks::load(client).await?.certificates;
    let cas =
        CaBundle::new(stored.clone()).map(|cas| cas.with(CaBundle::new(published.cas.clone()).as_ref()));
    let paths = |links: &Links| {
        let mut paths = Vec::new();
        for ca in cas.iter().flat_map(CaBundle::certificates).filter(|ca| !ca.is_link()) {
            for successor in links.successors(std::slice::from_ref(ca), &[]) {
                paths.push(LinkPath { from: ca.pin.short(), to: successor.ca.pin.short() });
            }
        }
        paths
    };
    let all = paths(&Links::new(stored));
    let (mut common, mut warnings) = (all.clone(), Vec::new());
    for url in roster.servers.iter().filter(|_| !all.is_empty()) {
        let endpoint = Endpoint { server: url.clone(), ..client.endpoint.clone() };
        let served =
            links::fetch(client.dialer(), &endpoint).await.map(|it| paths(&it.links)).unwrap_or_default();
        if !all.iter().all(|path| served.contains(path)) {
            warnings.push(format!(
                "{url} does not give every link to an anonymous caller; append those in kube-public/keylet-links to its \
                 serving certificate's file"
            ));
        }
        common.retain(|path| served.contains(path));
    }
    Ok((common, warnings))
}

/// The certificate to test the servers with: the one in `--probe`, else the administrator's own if it is suitable.
///
/// It must be sound in every other way, so that a server that refuses it refuses its CA.
fn choose_probe(
    client: &Client,
    new_cas: Option<&CaBundle>,
    given: Option<&CertifiedKey>,
) -> Result<Option<CertifiedKey>, Problem> {
    let now = client.clock().now().cluster;
    let flaw = |probe: &CertifiedKey| match probe.leaf() {
        leaf if new_cas.and_then(|new| new.issuer_of(leaf)).is_none() => Some("is not of the new CA"),
        leaf if now < leaf.not_before || now > leaf.not_after => Some("is not valid at present"),
        leaf if !leaf.purpose.allows(Usage::CLIENT[2]) => Some("is not for client auth"),
        leaf if leaf.subject.common_name.is_empty() => Some("has no common name"),
        _ => None,
    };
    let Some(given) = given else {
        return Ok(client.credential.pair.clone().filter(|own| flaw(own).is_none()));
    };
    match flaw(given) {
        None => Ok(Some(given.clone())),
        Some(flaw) => Err(Problem::new(
            Reason::BadConfiguration,
            format_args!("the certificate in --probe {flaw}"),
            "issue a client certificate with the CA that `trust add` published",
        )),
    }
}

/// Connects to one server with each published CA in turn, and sends it no credential but the probe.
///
/// Also returns the CA names in the server's TLS certificate request.
async fn check_server(
    dialer: &Dialer,
    endpoint: Endpoint,
    published: &PublishedCas,
    probe: Option<&CertifiedKey>,
) -> (ObservedServer, Vec<Vec<u8>>) {
    let mut server = ObservedServer {
        url: endpoint.server.clone(),
        error: None,
        verified_by: Vec::new(),
        accepts_new_clients: VerifierState::Unseen,
    };
    let (mut client_ca_names, mut verified_endpoint, mut verify_error) = (Vec::new(), None, None);
    for pin in published.cas.iter().map(|ca| ca.pin.short()) {
        let Some(one_ca) = published.bundle_of(std::slice::from_ref(&pin)) else { continue };
        let endpoint = endpoint.trusting(Trust::Roots(one_ca));
        match dialer.dial(&endpoint, None).await {
            Ok(connection) => {
                (client_ca_names, verified_endpoint) = (connection.client_ca_names, Some(endpoint));
                server.verified_by.push(pin);
            }
            Err(error) if error.is_untrusted() => {
                verify_error = Some(format!("no published CA verifies it: {error}"))
            }
            Err(error) => {
                server.error = Some(error.to_string());
                return (server, client_ca_names);
            }
        }
    }
    match (verified_endpoint, probe) {
        (None, _) => server.error = verify_error,
        (Some(endpoint), Some(probe)) => {
            match Client::new(dialer, endpoint, probe.clone().into()).authenticate("").await {
                Ok(()) => server.accepts_new_clients = VerifierState::Ready,
                // `authenticate` fails with 403 only if the server took the probe for the anonymous user.
                Err(ApiError::Status { code: 401 | 403, .. }) => {
                    server.accepts_new_clients = VerifierState::Unready
                }
                Err(error) => server.error = Some(error.to_string()),
            }
        }
        (Some(_), None) => {}
    }
    (server, client_ca_names)
}
