//! Working out from the inputs which certificate to request, at which servers, and with which credentials.

use keylet_kube::credential::Credential;
use keylet_kube::identity::{Identity, IdentityKind, NodeName};
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::pki::{CertificateSpec, KeyPin};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Endpoint};

use super::inputs::Inputs;
use super::{endpoints, hardware};
use crate::renewal::{CurrentIdentity, FallbackCredential, ManagerConfig};
use crate::settings::OnHardwareChange;
use crate::store::RecoveryCredentials;

/// What the [`Inputs`] mean for the certificate manager of the box's own identity.
pub struct Plan {
    pub config: ManagerConfig,
    pub identity: CurrentIdentity,
    /// Why no certificate can be requested, where that is more than the lack of a token.
    pub obstacle: Option<Problem>,
    pub warnings: Vec<Problem>,
}

impl Plan {
    pub fn new(inputs: &Inputs) -> Self {
        let (settings, stored) = (&inputs.settings, inputs.stored.clone().unwrap_or_default());
        let (mut current, mut warnings) = (stored.current, Vec::new());
        let (mut kind, mut enrolled_name) =
            stored.identity.map(|identity| (identity.kind, identity.name)).unzip();
        let mut obstacle = inputs.stored.as_ref().err().cloned();
        let mut may_request = obstacle.is_none();

        let policy = settings.on_hardware_change;
        let moved = current.as_ref().and_then(|current| hardware::change(current, &inputs.serials, policy));
        if moved.is_some() && policy != OnHardwareChange::Warn {
            may_request = policy == OnHardwareChange::Enroll;
            (current, enrolled_name, obstacle) = (None, None, moved);
        } else {
            warnings.extend(moved);
        }

        if enrolled_name.is_none() {
            kind = inputs.intended().kind.or(kind);
        }
        let name = match (enrolled_name, inputs.configured_name.clone()) {
            (Some(enrolled), Some(Ok(configured)))
                if configured != enrolled
                    && (!stored.name_was_given || inputs.options.node_name.is_some()) =>
            {
                warnings.push(name_changed(&enrolled, &configured));
                enrolled
            }
            (Some(name), _) | (None, Some(Ok(name))) => name,
            (None, failed) => {
                // Without a token the name does not matter yet, and `join` may bring its own.
                let matters = may_request && !inputs.bootstraps.is_empty();
                obstacle = failed.and_then(Result::err).filter(|_| matters).or(obstacle);
                may_request = false;
                NodeName::placeholder()
            }
        };
        let identity = Identity { kind: kind.unwrap_or_default(), name };

        let bootstraps = if may_request { &inputs.bootstraps[..] } else { &[] };
        let ranking = endpoints::rank(endpoints::Known {
            active: stored.active_endpoint.as_ref(),
            edited: &stored.edited_endpoints,
            configured: &settings.servers,
            learned: &stored.known_servers,
            bootstrap: &bootstraps
                .iter()
                .map(|(_, bootstrap)| bootstrap.endpoint.clone())
                .collect::<Vec<_>>(),
            retired_cas: &stored.retired_cas,
        });
        let fallbacks = bootstraps.iter().map(|(file, bootstrap)| FallbackCredential {
            label: format!("the credential in {}", file.display()),
            auth_info: bootstrap.login.clone(),
            endpoints: of_same_cluster(&ranking.endpoints, &bootstrap.endpoint, &stored.replaced_cas),
            recovery_key: None,
        });
        // The certificate keeps its recorded hardware serial, even if that differs from this machine's or cannot be
        // checked. Only `keylet adopt` replaces it.
        let tied_to = current.as_ref().and_then(|current| current.hardware.as_ref());
        let mut config = ManagerConfig {
            spec: CertificateSpec::of(&identity, settings.expiration_seconds),
            key_store: inputs.key_store(),
            policy: inputs.policy(),
            fallbacks: fallbacks.collect(),
            hardware: tied_to.or(inputs.serials.first()).cloned(),
            endpoints: ranking.endpoints,
            preferred_endpoints: ranking.preferred,
        };
        if let (Some(recovery), Some(active), true) =
            (inputs.own_recovery(&config), &stored.active_endpoint, may_request)
        {
            let endpoints = of_same_cluster(&config.endpoints, active, &stored.replaced_cas);
            // A stock token that works needs no controller, so it comes before recovery. A `--for` token enrols a
            // name only once, so it comes after.
            let is_named = |token: &FallbackCredential| {
                identity.kind != IdentityKind::Node || token.auth_info.intended.kind.is_some()
            };
            let first =
                config.fallbacks.iter().rposition(|token| !is_named(token)).map_or(0, |last| last + 1);
            for (at, fallback) in (first..).zip(recovery_fallbacks(recovery, &identity, &endpoints)) {
                config.fallbacks.insert(at, fallback);
            }
        }

        warnings.extend(inputs.warnings.iter().cloned());
        let pending = stored.pending.filter(|pending| may_request && inputs.may_resume(pending, &config));
        let identity = CurrentIdentity { current, pending, active_endpoint: stored.active_endpoint };
        Self { config, identity, obstacle, warnings }
    }
}

/// Those of `endpoints` that a credential which came with `origin` may be sent to.
fn of_same_cluster(endpoints: &[Endpoint], origin: &Endpoint, replaced_cas: &[KeyPin]) -> Vec<Endpoint> {
    let is_allowed =
        |endpoint: &&Endpoint| origin.compare_cluster(endpoint, replaced_cas) != ClusterMatch::Different;
    endpoints.iter().filter(is_allowed).cloned().collect()
}

/// Each recovery token with each key that the cluster may hold. None unless the key is registered for `identity`.
fn recovery_fallbacks(
    recovery: RecoveryCredentials,
    identity: &Identity,
    endpoints: &[Endpoint],
) -> Vec<FallbackCredential> {
    let Some(registration) = recovery.registration.filter(|registration| registration.identity == *identity)
    else {
        return Vec::new();
    };
    let mut fallbacks = Vec::new();
    for token in [&registration.token].into_iter().chain(&registration.former_token) {
        for key in [&recovery.key].into_iter().chain(&recovery.next_key) {
            fallbacks.push(FallbackCredential {
                label: format!("the fleet's recovery token {}", token.id()),
                auth_info: AuthInfo { credential: Credential::from(token), ..AuthInfo::default() },
                endpoints: endpoints.to_vec(),
                recovery_key: Some(key.clone()),
            });
        }
    }
    fallbacks
}

fn name_changed(enrolled: &NodeName, given: &NodeName) -> Problem {
    Problem::new(
        Reason::NameChanged,
        format_args!(
            "this box keeps its enrolled name {enrolled}, though its host name or settings now give {given}"
        ),
        format_args!("set `nodeName: {enrolled}`, or join again with --node-name {given} to change the name"),
    )
}
