//! Tests whether the API server refuses a retired box's writes, by a dry run of its renewal. Nothing is stored.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits::{self, retirement};
use keylet_kube::api::{ApiError, ObjectMeta};
use keylet_kube::identity::{Identity, NodeName};
use keylet_kube::pki::{CertificateSpec, FileKeys, KeyProvider};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use serde::Serialize;

use super::{admission_policy, policy_spec};
use crate::api::csr;
use crate::{AdminClient, AdminError};

/// What was seen of a retired box's writes.
pub enum Enforcement {
    /// A dry run as the box was refused by the admission policy.
    Enforced,
    /// The cluster has no ValidatingAdmissionPolicies, as before Kubernetes 1.30.
    Unsupported,
    /// The dry run failed for this other reason, such as that the credential may not impersonate.
    Unknown(String),
}

#[derive(Serialize)]
struct NewCsr {
    metadata: ObjectMeta,
    spec: NewCsrSpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NewCsrSpec {
    request: String,
    signer_name: &'static str,
    usages: [&'static str; 2],
}

/// Whether a retirement policy refuses a box's renewal. RBAC allows that to every box, so it reaches admission.
pub async fn is_renewal_refused(client: &AdminClient, identity: &Identity) -> Result<bool, AdminError> {
    let request = FileKeys.generate().and_then(|key| CertificateSpec::of(identity, None).request_pem(&key));
    let request = request.map_err(|error| Problem::system("make a CSR", std::io::Error::other(error)))?;
    let renewal = NewCsr {
        // The name is random, so that no box can take it beforehand.
        metadata: ObjectMeta::named(format!("keylet-dry-run-{:016x}", client.clock().random())),
        spec: NewCsrSpec {
            request: BASE64_STANDARD.encode(request),
            signer_name: identity.signer(),
            usages: ["digital signature", "client auth"],
        },
    };
    let mut as_box = client.impersonating(&identity.subject());
    // A refused impersonation is a 403 too, and quotes names that may contain the policy's.
    let refusal = format!("ValidatingAdmissionPolicy '{}", policy_spec::FIRST);
    match as_box.create_new(&format!("{}?dryRun=All", csr::PATH), &renewal).await {
        Ok(()) => Ok(false),
        Err(ApiError::Status { code: 403, message, .. }) if message.contains(&refusal) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

/// Waits until the API server refuses the writes of a box that has just been added to a policy.
///
/// It fails if the server goes on accepting them.
pub async fn wait_until_enforced(
    client: &AdminClient,
    identity: &Identity,
) -> Result<Enforcement, AdminError> {
    let clock = client.clock();
    let deadline = clock.local().boot + retirement::ENFORCEMENT_TIMEOUT;
    let mut retry = Retry::new(clock, limits::RETRY_MIN, retirement::ENFORCEMENT_POLL_MAX);
    loop {
        match Box::pin(is_renewal_refused(client, identity)).await {
            Ok(true) => return Ok(Enforcement::Enforced),
            Ok(false) if clock.local().boot < deadline => retry.back_off(None).await,
            Ok(false) => return Err(not_enforced(identity).into()),
            Err(AdminError::Api(error)) => return Ok(Enforcement::Unknown(error.to_string())),
            Err(error) => return Err(error),
        }
    }
}

/// Fails if a policy or binding exempts some writes. The dry run, being one write, cannot show that.
pub async fn ensure_not_narrowed(client: &mut AdminClient, names: &[NodeName]) -> Result<(), AdminError> {
    let narrowed = admission_policy::narrowed(client).await?;
    if narrowed.is_empty() {
        return Ok(());
    }
    let cause = format_args!(
        "{} is marked as retired, but retired boxes CAN STILL WRITE whatever these were edited to exempt: {}",
        crate::abbreviate(names),
        narrowed.join(", ")
    );
    Err(Problem::new(Reason::NotSafe, cause, "delete those with kubectl, and run this again").into())
}

fn not_enforced(Identity { name, .. }: &Identity) -> Problem {
    Problem::new(
        Reason::NotSafe,
        format_args!(
            "{name} is marked as retired, but CAN STILL WRITE: after {} s the API server still accepts a dry run \
             of its renewal",
            retirement::ENFORCEMENT_TIMEOUT.as_secs()
        ),
        "turn the admission plugin ValidatingAdmissionPolicy on, or delete any policy or binding keylet-retired* \
         that was edited; then run this again",
    )
}
