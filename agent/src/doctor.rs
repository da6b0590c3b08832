//! `keylet doctor`: tests each step of a renewal in turn, without changing anything.

use std::sync::Arc;

use keylet_core::protocol::Auth;
use keylet_core::route::Destination;
use keylet_kube::api::record::{self, RecordState};
use keylet_kube::api::{ApiError, Client, access_review};
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::clock::local_time;
use keylet_kube::credential::Credential;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::pki::{BootstrapToken, EndorsementKey, KeyStore, PrivateKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{self, DialStage, Dialer, Endpoint, ResolvedRoute};
use keylet_platform::tpm::{self, Tpm, TpmError};

use crate::handoff::webhooks;
use crate::manager::{Inputs, Plan};
use crate::renewal::{AsyncStore, ManagerConfig, problems};
use crate::settings::{Settings, Webhook};
use crate::store::{self, Store, StoredCertificate};
use crate::system::System;

/// Is called for each step with its name, and with what was found or `None` if it failed.
pub type StepReporter<'a> = &'a mut dyn FnMut(&str, Option<&str>);

const CSR_ROLE: &str = "system:certificates.k8s.io:certificatesigningrequests";

/// Reports one step, whose `result` is a value for later steps and a description of what was found.
pub fn step<T>(report: StepReporter, name: &str, result: Result<(T, String), Problem>) -> Result<T, Problem> {
    report(name, result.as_ref().ok().map(|(_, found)| found.as_str()));
    result.map(|(value, _)| value)
}

/// Runs the steps that follow the configuration, up to the first that fails.
pub async fn examine(
    store: Result<Store, Problem>,
    inputs: Inputs,
    report: StepReporter<'_>,
) -> Result<(), Problem> {
    let system = System::default();
    let (dialer, state) = (&system.dialer, async { read_state(store?, &inputs, &system).await }.await);
    let has_no_name = state.as_ref().is_err_and(|problem| problem.reason == Reason::InvalidName);
    let (inputs, config, current) =
        step(report, if has_no_name { "name" } else { "state directory" }, state)?;

    let key = current.as_ref().map(|current| current.pair.key()).filter(|key| key.store() == KeyStore::Tpm);
    if key.is_some() || config.key_store == KeyStore::Tpm {
        step(report, "TPM", try_tpm(key, &system).await.map(|found| ((), found)))?;
    }

    for webhook in &inputs.settings.webhooks {
        let route = route_of(webhook, &inputs.settings, config.endpoints.first());
        step(report, &format!("route to {webhook}"), route.map(|found| ((), found)))?;
    }

    // One request shows how far a connection gets, and the cluster's time.
    let mut first_failure = None;
    let mut reached = None;
    for endpoint in &config.endpoints {
        match Client::new(dialer, endpoint.clone(), Credential::default()).authenticate("").await {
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
        (None, None) => return Err(problems::no_server()),
    };
    connection_steps(endpoint, failure, dialer, report)?;

    let now = dialer.clock.now();
    let current =
        current.filter(|current| !current.validity.has_ended(now.cluster) || config.fallbacks.is_empty());
    let mut client =
        step(report, "authentication", authenticate(dialer, endpoint, current.as_ref(), &config).await)?;
    let identity = Identity::of(&config.spec.subject);
    // An access review tells what the stock approver would do, but not what keylet's controller would.
    let by_controller = identity.as_ref().is_some_and(|own| own.kind != IdentityKind::Node)
        || (current.is_none()
            && config.fallbacks.iter().any(|fallback| {
                fallback.recovery_key.is_some() || fallback.auth_info.intended != Default::default()
            }));
    let permission = async {
        if let Some(identity) = identity.filter(|_| current.is_some()) {
            check_record(&mut client, &identity).await?;
        }
        may_renew(&mut client, current.is_some(), by_controller).await
    };
    step(report, "permission to renew", permission.await)
}

/// Fails for a box that is retired or whose record is lost. Access reviews show neither.
async fn check_record(client: &mut Client, identity: &Identity) -> Result<(), Problem> {
    match record::state(client, &identity.name).await {
        Ok(RecordState::Retired) => Err(problems::retired(Reason::Forbidden, "renew")),
        Ok(RecordState::Missing) if identity.kind != IdentityKind::Node => {
            Err(problems::no_record(&identity.name))
        }
        // Without `cluster init` there are no records, and no box may read one.
        Ok(_) | Err(ApiError::Status { code: 403, .. }) => Ok(()),
        Err(error) => Err(error.to_problem(&client.endpoint.server)),
    }
}

/// Signs with the box's `key`, or with a new one that is not kept, and reads the endorsement key.
async fn try_tpm(key: Option<&PrivateKey>, system: &System) -> Result<String, Problem> {
    let (key, which) = match key {
        Some(key) => (key.clone(), "the box's key"),
        None => (system.generate_key(KeyStore::Tpm).await?, "a new key"),
    };
    key.check().await?;
    // A name that is not bound needs no endorsement key, so the step passes without one.
    let usable = Tpm::open()?.check_endorsement_hierarchy();
    let ek = match usable.and_then(|()| EndorsementKey::all()).as_deref() {
        Ok([ek, ..]) => format!("is {}", ek.pin()),
        Ok([]) => "cannot be read".to_owned(),
        Err(TpmError::Locked) => {
            "is locked by a password, so a name that is bound to it gets no certificate".to_owned()
        }
        Err(error) => return Err(error.clone().into()),
    };
    Ok(format!("{} signs with {which}; its endorsement key {ek}", tpm::device().display()))
}

fn route_of(
    webhook: &Webhook,
    settings: &Settings,
    active_endpoint: Option<&Endpoint>,
) -> Result<String, Problem> {
    let (destination, endpoint) =
        webhooks::target(webhook, settings.service_tunnel.as_ref(), active_endpoint);
    let route = match transport::route_to(destination, &endpoint).map_err(|error| error.to_problem())? {
        ResolvedRoute::Through(proxy) => format!("through {proxy}"),
        _ => "direct".to_owned(),
    };
    Ok(if destination == Destination::ApiServer {
        format!("as the API server {}, {route}", endpoint.server)
    } else {
        route
    })
}

async fn read_state(
    store: Store,
    inputs: &Inputs,
    system: &System,
) -> Result<((Inputs, ManagerConfig, Option<StoredCertificate>), String), Problem> {
    let layout = store.layout().clone();
    let inputs = inputs.reread(&AsyncStore::new(Arc::new(store), system), system, true).await;
    let floor = inputs.stored.clone()?.time_floor;
    system.clock().with(|clock, _| clock.set_floor(floor));
    let plan = Plan::new(&inputs);
    for dir in [&layout.state_dir, &layout.cert_dir].into_iter().filter(|dir| dir.exists()) {
        system.disk.check_writable(dir).map_err(store::cannot_write(dir))?;
    }
    let found = match (&plan.identity.current, plan.config.fallbacks.first()) {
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
            return Err(plan.obstacle.or(unread).unwrap_or_else(none));
        }
    };
    Ok(((inputs, plan.config, plan.identity.current), format!("{}: {found}", layout.state_dir.display())))
}

fn connection_steps(
    endpoint: &Endpoint,
    failure: Option<ApiError>,
    dialer: &Dialer,
    report: StepReporter,
) -> Result<(), Problem> {
    let problem = failure.as_ref().map(|error| error.to_problem(&endpoint.server));
    let stage =
        failure.map(|error| if let ApiError::Dial(error) = error { error.stage() } else { DialStage::Tls });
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
    step(report, "clock", is_clock.map_or(Ok(((), clock)), Err))?;

    let (address, proxy) = (&endpoint.server.address, transport::proxy_for(endpoint).ok().flatten());
    let lookup = match (&proxy, address.host.ip()) {
        (_, Some(_)) => format!("{} is an address", address.host),
        (Some(_), None) => format!("{} is left to the proxy", address.host),
        (None, None) => format!("{} resolves", address.host),
    };
    let name = endpoint.tls_name.as_ref().unwrap_or(&address.host);
    for (this, name, found) in [
        (DialStage::Lookup, "name lookup", lookup),
        (DialStage::Route, "route", proxy.map_or("direct".to_owned(), |proxy| format!("through {proxy}"))),
        (DialStage::Tcp, "TCP", format!("{address} answers")),
        (DialStage::Tls, "TLS", format!("verified as {name}")),
    ] {
        step(report, name, problem.clone().filter(|_| stage == Some(this)).map_or(Ok(((), found)), Err))?;
    }
    Ok(())
}

/// Authenticates with the certificate, or else with each credential that would ask at this server, until one is accepted.
async fn authenticate(
    dialer: &Dialer,
    endpoint: &Endpoint,
    current: Option<&StoredCertificate>,
    config: &ManagerConfig,
) -> Result<(Client, String), Problem> {
    let mut problem = problems::no_credential(current.map(|current| current.validity.not_after));
    let own = current.filter(|current| !current.validity.has_ended(dialer.clock.now().cluster));
    let own = own.map(|own| {
        (
            Auth::Own,
            AuthInfo { credential: own.pair.clone().into(), ..AuthInfo::default() },
            "the certificate",
        )
    });
    let fallbacks = config
        .fallbacks
        .iter()
        .enumerate()
        .filter(|(_, fallback)| current.is_none() && fallback.endpoints.contains(endpoint));
    for (auth, login, who) in own.into_iter().chain(
        fallbacks
            .map(|(index, fallback)| (Auth::Fallback(index), fallback.auth_info.clone(), &*fallback.label)),
    ) {
        let mut client =
            Client::new(dialer, endpoint.clone(), keylet_kube::exec_plugin::obtain(&login).await?.credential);
        match client.authenticate("").await {
            Ok(()) => return Ok((client, format!("the server accepts {who}"))),
            Err(error) => problem = problems::failed_request(&error, endpoint, Some(auth), config),
        }
    }
    Err(problem)
}

async fn may_renew(
    client: &mut Client,
    has_certificate: bool,
    by_controller: bool,
) -> Result<((), String), Problem> {
    let (group, approval, otherwise) = if has_certificate {
        (Identity::NODES, "selfnodeclient", "on a bare cluster `keylet cluster init`")
    } else {
        let otherwise = "use a token from `keylet token create --for`, which the controller approves";
        (BootstrapToken::KUBEADM_GROUP, "nodeclient", otherwise)
    };
    let (asking, approving) = ("system:node-bootstrapper".to_owned(), format!("{CSR_ROLE}:{approval}"));
    for (verb, subresource, role, lack) in [
        ("create", "", &asking, "may not create a CSR"),
        ("get", "", &asking, "may not read its CSR"),
        ("create", approval, &approving, "has no automatic approval, so each request waits for a person"),
    ] {
        if by_controller && !subresource.is_empty() {
            return Ok((
                (),
                "it may ask, and `keylet controller` decides; `keylet status` shows if it is waiting"
                    .to_owned(),
            ));
        }
        let is_allowed = access_review::may_on_csrs(client, verb, subresource).await;
        if !is_allowed.map_err(|error| error.to_problem(&client.endpoint.server))? {
            if by_controller {
                let cause = format_args!("this box {lack}");
                return Err(Problem::new(Reason::Forbidden, cause, "run `keylet cluster init`"));
            }
            let name = role.rsplit(':').next().unwrap_or_default();
            let remedy = format!(
                "`kubectl create clusterrolebinding keylet-{name} --clusterrole={role} --group={group}`, or \
                 {otherwise}"
            );
            return Err(Problem::new(Reason::Forbidden, format_args!("this box {lack}"), remedy));
        }
    }
    Ok(((), "it may ask, and is approved automatically".to_owned()))
}
