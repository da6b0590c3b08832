//! The message and the remedy for each way in which getting a certificate can fail.

use keylet_core::protocol::Auth;
use keylet_core::time::ClusterTime;
use keylet_kube::api::{ApiError, UNRETIRE};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::NodeName;
use keylet_kube::pki::{BootstrapToken, CertificateSpec, MismatchError};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Endpoint;

use super::config::ManagerConfig;

const NEW_TOKEN: &str = "run the line that `keylet token create --for NAME --identity device --print-join-command` \
                         prints for this box's name and identity (a node can run kubeadm's, with `keylet` as its first \
                         word), or put the token in the bootstrap kubeconfig";

/// The CSR `name` has been neither approved nor denied.
pub(super) fn approval_pending(name: &str) -> Problem {
    Problem::new(
        Reason::ApprovalPending,
        format_args!("the request {name} is waiting for approval"),
        format_args!(
            "if the cluster has `keylet controller`, check that it runs, and use `keylet fleet add` if `keylet fleet \
             list` shows this box as waiting; otherwise run `kubectl certificate approve {name}`"
        ),
    )
}

/// A device or a component has a certificate, and no record.
pub fn no_record(name: &NodeName) -> Problem {
    Problem::new(
        Reason::NoRecord,
        "this box is waiting to be taken back: it has a certificate, but the cluster has no record of it, as after a \
         restore of etcd",
        format_args!(
            "unless it was retired, run `keylet fleet add {name}` in the cluster, or join with a new token"
        ),
    )
}

/// The box's record says that it is retired, which is why it cannot do `task`.
pub fn retired(reason: Reason, task: &str) -> Problem {
    Problem::new(reason, format_args!("cannot {task}: this box has been retired"), UNRETIRE)
}

/// The CSR `name` is approved, and has no certificate.
pub(super) fn not_signed(name: &str, signer: &str) -> Problem {
    Problem::new(
        Reason::NotSigned,
        format_args!("the request {name} is approved, but its signer {signer} has not signed it"),
        "check that kube-controller-manager runs with its signing CA, and that this CA has not expired",
    )
}

/// A certificate was issued, and given up before it could be used.
pub(super) fn never_usable(signer: &str) -> Problem {
    Problem::new(
        Reason::CertificateUnusable,
        format_args!(
            "the certificate from {signer} ended, or was refused for an hour, before it could be used"
        ),
        "keylet asks again; if this lasts, check the signer's clock, and that the API server trusts its CA",
    )
}

/// There is nothing to request a certificate with. `ended` is the end of the last one, if the box has had one.
pub fn no_credential(ended: Option<ClusterTime>) -> Problem {
    let cause = match ended {
        Some(ended) => format!("the certificate ended {}", timestamp(ended.seconds())),
        None => "this box has not joined a cluster".to_owned(),
    };
    Problem::new(Reason::TokenNeeded, format_args!("{cause}, and it has no bootstrap token"), NEW_TOKEN)
}

/// A request failed. `auth` is the credential that it carried, or `None` for a certificate that is being proven.
pub fn failed_request(
    error: &ApiError,
    endpoint: &Endpoint,
    auth: Option<Auth>,
    config: &ManagerConfig,
) -> Problem {
    let (server, problem) = (&endpoint.server, error.to_problem(&endpoint.server));
    match (error, auth) {
        (ApiError::Status { code: 401, .. }, Some(Auth::Fallback(index))) => rejected_fallback(
            endpoint,
            config.fallbacks.get(index).map_or("the token", |fallback| &fallback.label),
        ),
        (ApiError::Status { code: 401, .. }, Some(Auth::Own)) => Problem::new(
            Reason::CertificateRejected,
            format_args!("{server} does not accept this box's certificate (401)"),
            match config.fallbacks.is_empty() {
                true => format!("if the cluster was rebuilt or its client CA replaced, {NEW_TOKEN}"),
                false => format!(
                    "wait, since the box asks for a new one with its token or by recovery; if that fails, {NEW_TOKEN}"
                ),
            },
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
        (ApiError::Status { code: 403, .. }, Some(auth)) if problem.remedy != UNRETIRE => {
            let own = config.spec.subject.organizations.last().filter(|_| auth == Auth::Own);
            let group = own.map_or(BootstrapToken::KUBEADM_GROUP, String::as_str);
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

/// The server answered 401 to the bootstrap credential that `label` names.
pub fn rejected_fallback(endpoint: &Endpoint, label: &str) -> Problem {
    let cause =
        format_args!("{} does not accept {label} (401): it is wrong, unknown or expired", endpoint.server);
    Problem::new(Reason::TokenRejected, cause, NEW_TOKEN)
}

/// The approver denied the CSR `name`.
pub(super) fn denied(name: &str, why: &str) -> Problem {
    let remedy = match why.ends_with(" is retired") {
        true => UNRETIRE,
        false => {
            "ask the cluster's administrator, or see the approver's rules; a running keylet asks again by itself"
        }
    };
    Problem::new(Reason::RequestDenied, format_args!("the request {name} was denied: {why}"), remedy)
}

/// The signer marked the CSR `name` as failed.
pub(super) fn signer_failed(name: &str, spec: &CertificateSpec, why: &str) -> Problem {
    let cause = format_args!("the signer {} failed the request {name}: {why}", spec.signer);
    Problem::new(Reason::RequestFailed, cause, "see the signer's logs; a running keylet asks again by itself")
}

/// The certificate that was issued is not the one that was requested.
pub(super) fn mismatch(name: &str, spec: &CertificateSpec, mismatch: &MismatchError) -> Problem {
    let cause = format_args!("the certificate issued for {name} cannot be used: {mismatch}");
    Problem::new(Reason::CertificateUnusable, cause, format_args!("check what signs for {}", spec.signer))
}

/// The certificate works, but not at the endpoint that the operator has newly configured.
pub(super) fn unusable_endpoint(problem: &Problem) -> Problem {
    let cause = format_args!(
        "the newly configured server or CA does not work, so the old one stays: {}",
        problem.message
    );
    Problem::new(Reason::NewServerUnusable, cause, &problem.remedy)
}

/// No file names an API server.
pub fn no_server() -> Problem {
    let remedy =
        "name a kubeconfig for the cluster with --kubeconfig or --bootstrap-kubeconfig, or join again";
    Problem::new(Reason::ServerUnreachable, "the cluster's address is not known", remedy)
}
