//! Tests whether the API server refuses a retired box's writes, by a dry run of its renewal. Nothing is stored.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits::{self, retirement};
use keylet_kube::api::{ApiError, Client, ObjectMeta};
use keylet_kube::identity::Identity;
use keylet_kube::pki::{CertificateSpec, FileKeys, KeyProvider};
use keylet_kube::retry::Retry;
use serde::Serialize;

use super::{admission_policy, policy_spec};
use crate::AdminClient;
use crate::api::{csr, record};

/// Whether retired boxes can write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Enforcement {
    /// A dry run as a retired box was refused by the admission policy.
    Enforced,
    /// The cluster has no ValidatingAdmissionPolicies, as before Kubernetes 1.30.
    Unsupported,
    /// The cluster has them, but no box is retired, so there is nothing to test.
    NothingRetired,
    /// These retired boxes are in no policy. Retiring any one of them again adds them all.
    MissingNames(Vec<String>),
    /// A dry run as this retired box was accepted, although a policy names it.
    NotEnforced(String),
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

/// Whether every retired box is in an admission policy, and each of those policies refuses writes.
pub async fn enforcement(client: &mut AdminClient) -> Result<Enforcement, ApiError> {
    if !admission_policy::is_supported(client).await? {
        return Ok(Enforcement::Unsupported);
    }
    let mut retired = record::list(client).await?;
    retired.retain(|record| record.is_retired);
    let policies = admission_policy::read(client).await?;
    let is_missing = |name: &String| !policies.iter().any(|policy| policy.names.contains(name));
    let missing: Vec<_> = retired.iter().map(|record| record.name.clone()).filter(is_missing).collect();
    if !missing.is_empty() {
        return Ok(Enforcement::MissingNames(missing));
    }
    let mut found = Enforcement::NothingRetired;
    for policy in &policies {
        let sample = retired.iter().filter(|record| policy.names.contains(&record.name)).find_map(|record| {
            Some(Identity { kind: record.kind.clone().unwrap_or_default(), name: record.name.parse().ok()? })
        });
        let Some(identity) = sample else { continue };
        found = try_renewal(&mut client.impersonating(&identity.subject()), &identity).await;
        if found != Enforcement::Enforced {
            break;
        }
    }
    Ok(found)
}

/// Waits until the API server refuses the writes of a box that has just been added to a policy.
pub async fn wait_until_enforced(client: &AdminClient, identity: &Identity) -> Enforcement {
    let (clock, mut as_box) = (client.clock(), client.impersonating(&identity.subject()));
    let deadline = clock.local().boot + retirement::ENFORCEMENT_TIMEOUT;
    let mut retry = Retry::new(clock, limits::RETRY_MIN, retirement::ENFORCEMENT_POLL_MAX);
    loop {
        match try_renewal(&mut as_box, identity).await {
            Enforcement::NotEnforced(_) if clock.local().boot < deadline => retry.back_off(None).await,
            found => return found,
        }
    }
}

/// Submits the CSR of a renewal as a dry run. RBAC allows that to every box, so it reaches admission.
async fn try_renewal(as_box: &mut Client, identity: &Identity) -> Enforcement {
    let request = FileKeys.generate().and_then(|key| CertificateSpec::of(identity, None).request_pem(&key));
    let request = match request {
        Ok(pem) => BASE64_STANDARD.encode(pem),
        Err(error) => return Enforcement::Unknown(error.to_string()),
    };
    let renewal = NewCsr {
        // The name is random, so that no box can take it beforehand.
        metadata: ObjectMeta::named(format!("keylet-dry-run-{:016x}", as_box.clock().random())),
        spec: NewCsrSpec {
            request,
            signer_name: identity.signer(),
            usages: ["digital signature", "client auth"],
        },
    };
    match as_box.create_new(&format!("{}?dryRun=All", csr::PATH), &renewal).await {
        Ok(()) => Enforcement::NotEnforced(identity.name.to_string()),
        Err(ApiError::Status { code: 403, message, .. })
            if message.contains(&format!("ValidatingAdmissionPolicy '{}", policy_spec::FIRST)) =>
        {
            Enforcement::Enforced
        }
        Err(error) => Enforcement::Unknown(error.to_string()),
    }
}
