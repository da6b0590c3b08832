//! Each step of the way from the box to a renewal, tested without changing anything.

use keylet_core::protocol::Auth;
use keylet_core::route::Destination;
use keylet_kube::api::{ApiError, Client, access_review};
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::clock::local_time;
use keylet_kube::credential::Credential;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{self, Dialer, Endpoint, ResolvedRoute, Stage};
use keylet_platform::disk;

use crate::daemon::Inputs;
use crate::handoff::webhooks;
use crate::renewal::{self, ManagerConfig};
use crate::settings::{Settings, Webhook};
use crate::store::{self, Store, StoredCertificate};

/// Hears of each step: its name, and what was found or `None` if it failed.
pub type Tell<'a> = &'a mut dyn FnMut(&str, Option<&str>);

const CSR_ROLE: &str = "system:certificates.k8s.io:certificatesigningrequests";

/// Tells of one step, and stops the examination if it failed.
pub fn step<T>(tell: Tell, name: &str, result: Result<(T, String), Problem>) -> Result<T, Problem> {
    tell(name, result.as_ref().ok().map(|(_, found)| found.as_str()));
    result.map(|(value, _)| value)
}

/// The steps after the configuration.
pub async fn examine(
    store: Result<Store, Problem>,
    mut inputs: Inputs,
    tell: Tell<'_>,
) -> Result<(), Problem> {
    let dialer = Dialer::default();
    let (orders, current) =
        step(tell, "state directory", store.and_then(|store| read_state(&store, &mut inputs, &dialer)))?;

    for webhook in &inputs.settings.webhooks {
        let route = route_of(webhook, &inputs.settings, orders.endpoints.first());
        step(tell, &format!("route to {webhook}"), route.map(|found| ((), found)))?;
    }

    // One request shows how far a connection gets, and the cluster's time.
    let mut first_failure = None;
    let mut reached = None;
    for endpoint in &orders.endpoints {
        match Client::new(&dialer, endpoint.clone(), Credential::default()).authenticate("").await {
            Ok(()) | Err(ApiError::Status { .. }) => {
                reached = Some(endpoint);
                break;
            }
            Err(error) => drop(first_failure.get_or_insert((endpoint, error))),
        }
    }
    let (endpoint, failure) = match (reached, first_failure) {
        (Some(endpoint), _) => (endpoint, None),
        (None, Some((endpoint, error))) => (endpoint, Some(error)),
        (None, None) => return Err(renewal::no_server()),
    };
    connection_steps(endpoint, failure, &dialer, tell)?;

    let now = dialer.clock.now();
    let current =
        current.filter(|current| !current.validity.has_ended(now.cluster) || orders.fallbacks.is_empty());
    let mut client =
        step(tell, "authentication", authenticate(&dialer, endpoint, current.as_ref(), &orders).await)?;
    // Its rules cannot be asked about, as the stock approver's can.
    let by_controller = Identity::of(&orders.spec.subject).is_some_and(|own| own.kind != IdentityKind::Node)
        || (current.is_none()
            && orders.fallbacks.iter().any(|fallback| {
                fallback.recovery_key.is_some() || fallback.login.intended != Default::default()
            }));
    step(tell, "permission to renew", may_renew(&mut client, current.is_some(), by_controller).await)
}

fn route_of(
    webhook: &Webhook,
    settings: &Settings,
    active_endpoint: Option<&Endpoint>,
) -> Result<String, Problem> {
    let (destination, endpoint) =
        webhooks::target(webhook, settings.service_tunnel.as_ref(), active_endpoint);
    let way = match transport::route_to(destination, &endpoint).map_err(|error| error.to_problem())? {
        ResolvedRoute::Through(proxy) => format!("through {proxy}"),
        _ => "direct".to_owned(),
    };
    Ok(if destination == Destination::ApiServer {
        format!("as the API server {}, {way}", endpoint.server)
    } else {
        way
    })
}

fn read_state(
    store: &Store,
    inputs: &mut Inputs,
    dialer: &Dialer,
) -> Result<((ManagerConfig, Option<StoredCertificate>), String), Problem> {
    inputs.read(store, true);
    let floor = inputs.snapshot.clone()?.time_floor;
    dialer.clock.with(|clock, _| clock.set_floor(floor));
    let (assignment, layout) = (inputs.assignment(), store.layout());
    for dir in [&layout.state_dir, &layout.cert_dir].into_iter().filter(|dir| dir.exists()) {
        disk::check_writable(dir).map_err(store::cannot_write(dir))?;
    }
    let found = match (&assignment.held.current, assignment.orders.fallbacks.first()) {
        (Some(current), _) => current.pair.leaf().subject.common_name.clone(),
        (None, Some(fallback)) => format!("no identity yet, but there is {}", fallback.label),
        (None, None) => {
            let unread =
                inputs.warnings.iter().find(|warning| warning.reason == Reason::BadCredentialFile).cloned();
            let none = || {
                Problem::new(
                    Reason::TokenNeeded,
                    "this box has no identity and no token",
                    "run `keylet join`",
                )
            };
            return Err(assignment.obstacle.or(unread).unwrap_or_else(none));
        }
    };
    Ok(((assignment.orders, assignment.held.current), format!("{}: {found}", layout.state_dir.display())))
}

fn connection_steps(
    endpoint: &Endpoint,
    failure: Option<ApiError>,
    dialer: &Dialer,
    tell: Tell,
) -> Result<(), Problem> {
    let problem = failure.as_ref().map(|error| error.to_problem(&endpoint.server));
    let stage =
        failure.map(|error| if let ApiError::Dial(error) = error { error.stage() } else { Stage::Tls });
    let (wall, now) = (local_time().wall.seconds(), dialer.clock.now());
    let clock = match wall - now.cluster.seconds() {
        _ if !now.confirmed => format!("{}; it could not be compared with the cluster's", timestamp(wall)),
        -2..=2 => format!("{}, as the cluster's", timestamp(wall)),
        offset => format!(
            "{}, off by {}; keylet goes by the cluster's",
            timestamp(wall),
            span(offset.unsigned_abs())
        ),
    };
    let is_clock = problem.clone().filter(|problem| problem.reason == Reason::ClockWrong);
    step(tell, "clock", is_clock.map_or(Ok(((), clock)), Err))?;

    let (address, proxy) = (&endpoint.server.address, transport::proxy_for(endpoint).ok().flatten());
    let lookup = match (&proxy, address.host.ip()) {
        (_, Some(_)) => format!("{} is an address", address.host),
        (Some(_), None) => format!("{} is left to the proxy", address.host),
        (None, None) => format!("{} resolves", address.host),
    };
    let name = endpoint.tls_name.as_ref().unwrap_or(&address.host);
    for (this, name, found) in [
        (Stage::Lookup, "name lookup", lookup),
        (Stage::Route, "route", proxy.map_or("direct".to_owned(), |proxy| format!("through {proxy}"))),
        (Stage::Tcp, "TCP", format!("{address} answers")),
        (Stage::Tls, "TLS", format!("verified as {name}")),
    ] {
        step(tell, name, problem.clone().filter(|_| stage == Some(this)).map_or(Ok(((), found)), Err))?;
    }
    Ok(())
}

/// With the certificate, or else with each credential that would ask at this server, until one is accepted.
async fn authenticate(
    dialer: &Dialer,
    endpoint: &Endpoint,
    current: Option<&StoredCertificate>,
    orders: &ManagerConfig,
) -> Result<(Client, String), Problem> {
    let mut problem = renewal::no_credential(current.map(|current| current.validity.not_after));
    let own = current.filter(|current| !current.validity.has_ended(dialer.clock.now().cluster));
    let own = own.map(|own| {
        (
            Auth::Own,
            AuthInfo { credential: own.pair.clone().into(), ..AuthInfo::default() },
            "the certificate",
        )
    });
    let fallbacks = orders
        .fallbacks
        .iter()
        .enumerate()
        .filter(|(_, with)| current.is_none() && with.endpoints.contains(endpoint));
    for (auth, login, who) in own
        .into_iter()
        .chain(fallbacks.map(|(turn, with)| (Auth::Fallback(turn), with.login.clone(), &*with.label)))
    {
        let mut client =
            Client::new(dialer, endpoint.clone(), keylet_kube::exec_plugin::obtain(&login).await?.credential);
        match client.authenticate("").await {
            Ok(()) => return Ok((client, format!("the server accepts {who}"))),
            Err(error) => problem = renewal::failed_request(&error, endpoint, Some(auth), orders),
        }
    }
    Err(problem)
}

async fn may_renew(client: &mut Client, is_node: bool, by_controller: bool) -> Result<((), String), Problem> {
    let (group, approval) =
        if is_node { ("system:nodes", "selfnodeclient") } else { ("system:bootstrappers", "nodeclient") };
    let (asking, approving) = ("system:node-bootstrapper".to_owned(), format!("{CSR_ROLE}:{approval}"));
    for (verb, subresource, role, lack) in [
        ("create", "", &asking, "may not create a CSR"),
        ("get", "", &asking, "may not read its CSR"),
        ("create", approval, &approving, "has no automatic approval, so each request waits for a person"),
    ] {
        if by_controller && !subresource.is_empty() {
            return Ok(((), "it may ask, and `keylet controller` decides".to_owned()));
        }
        let is_allowed = access_review::may_on_csrs(client, verb, subresource).await;
        if !is_allowed.map_err(|error| error.to_problem(&client.endpoint.server))? {
            let name = role.rsplit(':').next().unwrap_or_default();
            let remedy = format!(
                "`kubectl create clusterrolebinding keylet-{name} --clusterrole={role} --group={group}`, or \
                 `keylet cluster init`"
            );
            return Err(Problem::new(Reason::Forbidden, format_args!("this box {lack}"), remedy));
        }
    }
    Ok(((), "it may ask, and is approved automatically".to_owned()))
}
