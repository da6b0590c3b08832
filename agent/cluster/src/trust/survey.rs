//! Gathers the evidence: what each box last reported, and what each API server shows now.

use keylet_core::promotion::VerifierState;
use keylet_kube::api::lease::{self, CheckIn};
use keylet_kube::api::{ApiError, Client, list_watch};
use keylet_kube::identity::NodeName;
use keylet_kube::pki::{CaBundle, CertifiedKey, Usage};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{Dialer, Endpoint, Trust};

use super::authority::Loaded;
use super::published::Published;
use crate::AdminError;
use crate::api::bootstrap_token::{self, Token, TokenSecret};
use crate::api::record;
use crate::rollout::readiness::some_of;
use crate::rollout::roster::Roster;
use crate::rollout::stored;

/// What the operator adds to the evidence.
#[derive(Default)]
pub struct Given {
    pub ignore: Vec<NodeName>,
    /// A client certificate of the new CA.
    pub probe: Option<CertifiedKey>,
}

pub struct Survey {
    pub published: Published,
    pub roster: Roster,
    pub loaded: Loaded,
    /// Those that are waited for.
    pub boxes: Vec<Member>,
    /// The names of the retired and the ignored.
    pub excused: Vec<String>,
    pub servers: Vec<Server>,
}

pub struct Member {
    pub name: String,
    pub check_in: Option<CheckIn>,
}

pub struct Server {
    pub url: ServerUrl,
    /// Why nothing is known of it.
    pub fault: Option<String>,
    /// The short pin of each published CA that verifies its certificate alone.
    pub verified_by: Vec<String>,
    /// Whether it takes client certificates of the new CA.
    pub accepts_new: VerifierState,
}

impl Survey {
    pub async fn take(
        client: &mut Client,
        dialer: &Dialer,
        published: Published,
        given: &Given,
    ) -> Result<Self, AdminError> {
        const LOADED: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
        let probe = choose_probe(&published, given, client, dialer)?;
        let roster = Roster::load(client).await?;
        let mut servers = Vec::new();
        for url in &roster.servers {
            let endpoint = Endpoint { server: url.clone(), ..client.endpoint.clone() };
            servers.push(Box::pin(visit(dialer, endpoint, &published, probe.as_ref())).await);
        }
        // After the servers, so that it has every CA which they showed.
        let found = stored::get(client, LOADED).await?.unwrap_or_default();
        let cas = |key| {
            let bundle = CaBundle::from_pem(found.get("data").text_at(key).unwrap_or_default().as_bytes());
            bundle.map(|bundle| bundle.certificates().to_vec()).unwrap_or_default()
        };
        let loaded =
            Loaded { for_clients: cas("client-ca-file"), for_proxies: cas("requestheader-client-ca-file") };
        let (new, _) = published.new_and_old();
        let judge = |(mut server, names): (Server, Vec<Vec<u8>>)| {
            if server.accepts_new == VerifierState::Unseen && server.fault.is_none() {
                let new = published.cas.iter().filter(|ca| new.contains(&ca.pin.short()));
                let mut each = new.map(|ca| loaded.accepts(ca, &names));
                server.accepts_new =
                    each.find(|seen| *seen != VerifierState::Ready).unwrap_or(VerifierState::Ready);
            }
            server
        };
        let servers = servers.into_iter().map(judge).collect();
        let (boxes, excused) =
            members(lease::list(client).await?, record::list(client).await?, &given.ignore);
        Ok(Self { published, roster, loaded, boxes, excused, servers })
    }

    /// Of those who depend on an old CA and cannot say so.
    pub async fn warnings(&self, client: &mut Client, now: i64) -> Vec<String> {
        const TOKENS: &str = bootstrap_token::ALL;
        let mut kept: Vec<_> =
            self.boxes.iter().map(|member| &member.name).chain(&self.excused).cloned().collect();
        kept.sort_unstable();
        let mut warnings = Vec::new();
        for (path, what, remedy) in [
            ("/api/v1/nodes", "Nodes that keylet does not keep", "give their kubelets the new CA yourself"),
            (
                TOKENS,
                "live tokens older than the new CA",
                "a box on a shelf with one knows only the old CA or its pin",
            ),
        ] {
            let mut names = Vec::new();
            let keep = |object: TokenSecret| {
                let name = object.metadata.name.clone();
                if path == TOKENS {
                    names.extend(shelved_id(&object, self.published.rollout.at, now));
                } else if kept.binary_search(&name).is_err() {
                    names.push(name);
                }
            };
            match list_watch::list(client, path, keep).await {
                Err(error) => warnings.push(format!("cannot look for {what}: {error}")),
                Ok(_) if names.is_empty() => {}
                Ok(_) => warnings.push(format!("{what}: {}; {remedy}", some_of(&names))),
            }
        }
        warnings
    }
}

/// The fleet's recovery token is on no shelf: only boxes that check in have it.
fn shelved_id(secret: &TokenSecret, published_at: i64, now: i64) -> Option<String> {
    let token = Token::from(secret);
    let is_older = secret.metadata.created() <= Some(published_at);
    (is_older && token.is_valid_at(now) && !token.is_in(bootstrap_token::RECOVERY_GROUP)).then_some(token.id)
}

/// Those with a check-in or a record, less the retired and the ignored; and the names of those.
fn members(
    leases: Vec<lease::Lease>,
    records: Vec<record::Record>,
    ignore: &[NodeName],
) -> (Vec<Member>, Vec<String>) {
    let mut heard: Vec<_> = leases.iter().map(|lease| lease.name.clone()).collect();
    heard.sort_unstable();
    let mut excused: Vec<_> = ignore.iter().map(NodeName::to_string).collect();
    let mut boxes: Vec<_> =
        leases.into_iter().map(|lease| Member { name: lease.name, check_in: lease.check_in }).collect();
    for record in records {
        if record.is_retired {
            excused.push(record.name);
        } else if heard.binary_search(&record.name).is_err() {
            boxes.push(Member { name: record.name, check_in: None });
        }
    }
    excused.sort_unstable();
    boxes.retain(|member| excused.binary_search(&member.name).is_err());
    (boxes, excused)
}

/// The one that was given, else the administrator's own if it will do. A refusal must be about the CA alone.
fn choose_probe(
    published: &Published,
    given: &Given,
    client: &Client,
    dialer: &Dialer,
) -> Result<Option<CertifiedKey>, Problem> {
    let (now, (new, _)) = (dialer.clock.now().cluster, published.new_and_old());
    let new = published.bundle(&|pin| new.contains(pin));
    let flaw = |pair: &CertifiedKey| match pair.leaf() {
        leaf if new.as_ref().and_then(|new| new.issuer_of(leaf)).is_none() => Some("is not of the new CA"),
        leaf if now < leaf.not_before || now > leaf.not_after => Some("is not valid at present"),
        leaf if !leaf.purpose.allows(Usage::CLIENT[2]) => Some("is not for client auth"),
        leaf if leaf.subject.common_name.is_empty() => Some("has no common name"),
        _ => None,
    };
    match given.probe.as_ref().map(flaw) {
        None => Ok(client.credential.pair.clone().filter(|own| flaw(own).is_none())),
        Some(None) => Ok(given.probe.clone()),
        Some(Some(flaw)) => Err(Problem::new(
            Reason::BadConfiguration,
            format_args!("the certificate in --probe {flaw}"),
            "issue a client certificate with the CA that `trust add` published",
        )),
    }
}

/// Sends no credential but the probe. Also returns the names of the CAs whose clients the server asks for.
async fn visit(
    dialer: &Dialer,
    endpoint: Endpoint,
    published: &Published,
    probe: Option<&CertifiedKey>,
) -> (Server, Vec<Vec<u8>>) {
    let url = endpoint.server.clone();
    let mut server = Server { url, fault: None, verified_by: Vec::new(), accepts_new: VerifierState::Unseen };
    let (mut names, mut verified, mut distrust) = (Vec::new(), None, None);
    for pin in published.cas.iter().map(|ca| ca.pin.short()) {
        let Some(alone) = published.bundle(&|other| *other == pin) else { continue };
        let endpoint = endpoint.trusting(Trust::Roots(alone));
        match dialer.dial(&endpoint, None).await {
            Ok(connection) => {
                (names, verified) = (connection.client_ca_names, Some(endpoint));
                server.verified_by.push(pin);
            }
            Err(error) if error.is_untrusted() => {
                distrust = Some(format!("no published CA verifies it: {error}"))
            }
            Err(error) => {
                server.fault = Some(error.to_string());
                return (server, names);
            }
        }
    }
    match (verified, probe) {
        (None, _) => server.fault = distrust,
        (Some(endpoint), Some(probe)) => {
            match Client::new(dialer, endpoint, probe.clone().into()).authenticate("").await {
                Ok(()) => server.accepts_new = VerifierState::Ready,
                // A 403 that gets here is for the anonymous user.
                Err(ApiError::Status { code: 401 | 403, .. }) => server.accepts_new = VerifierState::Unready,
                Err(error) => server.fault = Some(error.to_string()),
            }
        }
        (Some(_), None) => {}
    }
    (server, names)
}
