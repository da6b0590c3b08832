//! The cause and the remedy of each way in which an identity can be held up.

use keylet_core::protocol::{Auth, RenewalBlocker};
use keylet_core::time::{ClusterTime, Now};
use keylet_kube::api::ApiError;
use keylet_kube::calendar::timestamp;
use keylet_kube::pki::{CertificateSpec, MismatchError};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Endpoint;

use super::{CertificateManager, ManagerConfig};

const NEW_TOKEN: &str = "run the line that `keylet token create --print-join-command` prints (or kubeadm's, with \
                         `keylet` as its first word), or put the token in the bootstrap kubeconfig";

pub(super) fn blocker(blocker: RenewalBlocker<Problem>, keeper: &CertificateManager, now: Now) -> Problem {
    let (name, signer) = (keeper.request_name().unwrap_or_default(), &keeper.orders.spec.signer);
    match blocker {
        RenewalBlocker::Failed(_, _, problem)
        | RenewalBlocker::Refused(problem)
        | RenewalBlocker::Elsewhere(problem) => problem,
        RenewalBlocker::NoCredential => {
            let ended = keeper.held.current.as_ref().map(|current| current.validity.not_after);
            no_credential(ended.filter(|ended| *ended <= now.cluster))
        }
        RenewalBlocker::Pending => Problem::new(
            Reason::ApprovalPending,
            format_args!("the request {name} is waiting for approval"),
            format_args!(
                "approve it with `kubectl certificate approve {name}`, or set up automatic approval"
            ),
        ),
        RenewalBlocker::Unsigned => Problem::new(
            Reason::NotSigned,
            format_args!("the request {name} is approved, but its signer {signer} has not signed it"),
            "check that kube-controller-manager runs with its signing CA, and that this CA has not expired",
        ),
        RenewalBlocker::Stale => Problem::new(
            Reason::CertificateUnusable,
            format_args!(
                "the certificate from {signer} ended, or was refused for an hour, before it could be used"
            ),
            "keylet asks again; if this lasts, check the signer's clock, and that the API server trusts its CA",
        ),
    }
}

/// `ended` is the end of the certificate, if the box has had one.
pub fn no_credential(ended: Option<ClusterTime>) -> Problem {
    let cause = match ended {
        Some(ended) => format!("the certificate ended {}", timestamp(ended.seconds())),
        None => "this box has not joined a cluster".to_owned(),
    };
    Problem::new(Reason::TokenNeeded, format_args!("{cause}, and it has no bootstrap token"), NEW_TOKEN)
}

/// `auth` is `None` for a candidate.
pub fn failed_request(
    error: &ApiError,
    endpoint: &Endpoint,
    auth: Option<Auth>,
    orders: &ManagerConfig,
) -> Problem {
    let (server, problem) = (&endpoint.server, error.to_problem(&endpoint.server));
    match (error, auth) {
        (ApiError::Status { code: 401, .. }, Some(Auth::Fallback(index))) => rejected_fallback(
            endpoint,
            orders.fallbacks.get(index).map_or("the token", |fallback| &fallback.label),
        ),
        (ApiError::Status { code: 401, .. }, Some(Auth::Own)) => Problem::new(
            Reason::CertificateRejected,
            format_args!("{server} does not accept this box's certificate (401)"),
            format_args!("if the cluster was rebuilt or its client CA replaced, {NEW_TOKEN}"),
        ),
        (ApiError::Status { code: 401, .. }, None) => Problem::new(
            Reason::CandidateRejected,
            format_args!(
                "{server} does not accept the certificate that was just issued (401), so it is kept aside"
            ),
            "check that the API server's --client-ca-file holds the signer's CA, and that their clocks agree",
        ),
        (ApiError::Status { code: 403, message, .. }, _) if message.contains("\"system:anonymous\"") => {
            Problem {
                remedy:
                    "the credential did not reach the API server: any balancer in front must pass TLS through"
                        .to_owned(),
                ..problem
            }
        }
        (ApiError::Status { code: 403, message, .. }, _) if message.contains("keylet-retired") => Problem {
            remedy: "if that was a mistake, `keylet fleet forget` it and join again".to_owned(),
            ..problem
        },
        (ApiError::Status { code: 403, .. }, Some(auth)) => {
            let own = orders.spec.subject.organizations.last().filter(|_| auth == Auth::Own);
            let group = own.map_or("system:bootstrappers", String::as_str);
            let remedy = format!(
                "the RBAC is missing: run `keylet cluster init`, or `kubectl create clusterrolebinding keylet-{} \
                 --clusterrole=system:node-bootstrapper --group={group}`",
                group.rsplit(':').next().unwrap_or_default()
            );
            Problem { remedy, ..problem }
        }
        _ => problem,
    }
}

pub fn rejected_fallback(endpoint: &Endpoint, label: &str) -> Problem {
    let cause =
        format_args!("{} does not accept {label} (401): it is wrong, unknown or expired", endpoint.server);
    Problem::new(Reason::TokenRejected, cause, NEW_TOKEN)
}

pub(super) fn denied(name: &str, why: &str) -> Problem {
    let remedy =
        "ask the cluster's administrator, or see the approver's rules; a running keylet asks again by itself";
    Problem::new(Reason::RequestDenied, format_args!("the request {name} was denied: {why}"), remedy)
}

pub(super) fn failed(name: &str, spec: &CertificateSpec, why: &str) -> Problem {
    let cause = format_args!("the signer {} failed the request {name}: {why}", spec.signer);
    Problem::new(Reason::RequestFailed, cause, "see the signer's logs; a running keylet asks again by itself")
}

pub(super) fn mismatch(name: &str, spec: &CertificateSpec, mismatch: &MismatchError) -> Problem {
    let cause = format_args!("the certificate issued for {name} cannot be used: {mismatch}");
    Problem::new(Reason::CertificateUnusable, cause, format_args!("check what signs for {}", spec.signer))
}

pub(super) fn unusable_endpoint(problem: &Problem) -> Problem {
    let cause = format_args!(
        "the newly configured server or CA does not work, so the old one stays: {}",
        problem.message
    );
    Problem::new(Reason::NewServerUnusable, cause, &problem.remedy)
}

pub fn no_server() -> Problem {
    let remedy =
        "name a kubeconfig for the cluster with --kubeconfig or --bootstrap-kubeconfig, or join again";
    Problem::new(Reason::ServerUnreachable, "the cluster's address is not known", remedy)
}
