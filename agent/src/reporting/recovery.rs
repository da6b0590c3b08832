//! Providing for the day when the certificate has ended: a registered key, and the fleet's token.

use keylet_kube::api::csr::{self, Progress};
use keylet_kube::api::{Client, record, recovery_token};
use keylet_kube::credential::Credential;
use keylet_kube::identity::Identity;
use keylet_kube::pki::{CertificateSpec, PkiError, PrivateKey, RecoveryClaim, RecoveryKey, RecoveryProof};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;

use super::Setback;
use crate::daemon::report::IdentityStatus;
use crate::daemon::{Change, Handle};
use crate::store::{Recovery, Registration};

/// Succeeds where the box could recover now, or the cluster offers no recovery. Nothing held is ever given up.
pub async fn provide(
    (handle, dialer): (&Handle, &Dialer),
    client: &mut Client,
    identity: &Identity,
    report: &IdentityStatus,
) -> Result<(), Setback> {
    let Some(token) = recovery_token::get(client).await? else { return Ok(()) };
    let record = record::get(client, &identity.name).await?;
    let registered = record.and_then(|record| record.recovery_key);
    let is_registered = |key: &PrivateKey| registered.is_some() && RecoveryKey::of(key).ok() == registered;
    let mut recovery = match &report.recovery {
        Some(recovery) => recovery.clone(),
        None => {
            let hardware = report.current.as_ref().and_then(|current| current.hardware.clone());
            let key = PrivateKey::generate()?;
            Recovery { key, next_key: None, hardware, registration: None }
        }
    };
    if let Some(next) = recovery.next_key.take_if(|next| is_registered(next)) {
        recovery.key = next;
    }
    let is_held = is_registered(&recovery.key);
    let wanted = is_held.then(|| Registration { identity: identity.clone(), token: token.clone() });
    if wanted.is_some() && wanted != recovery.registration {
        // The token that works is not given up for one that may not.
        let mut trial = Client::new(dialer, client.endpoint.clone(), Credential::from(&token));
        trial.authenticate("").await.map_err(|error| match error.is_status(401) {
            true => Setback::Waiting(unavailable("the server does not accept the fleet's token", RUN_INIT)),
            false => error.into(),
        })?;
    }
    // A record that has lost its key may be restored while the box is off.
    if registered.is_some() {
        recovery.registration = wanted;
    }
    if report.recovery.as_ref() != Some(&recovery) {
        // Before a key is sent, so that a power cut cannot leave the cluster with one that the box has lost.
        handle.change(Change::Recovery { from: report.recovery.clone(), to: recovery.clone() }).await?;
    }
    match (&recovery.next_key, is_held) {
        (None, true) => Ok(()),
        (Some(next), true) => register(dialer, client, identity, next, Some(&recovery.key)).await,
        (_, false) if registered.is_none() => register(dialer, client, identity, &recovery.key, None).await,
        (_, false) => Err(Setback::Refused(unavailable(
            "the cluster holds another recovery key for its name",
            &format!(
                "unless this box was wiped or replaced, someone else has had its identity; to have it register anew: \
                 kubectl -n keylet-fleet patch configmap {} -p '{{\"data\": {{\"recoveryKey\": null}}}}'",
                identity.name
            ),
        ))),
    }
}

const RUN_INIT: &str = "run `keylet cluster init --recovery`, and check that `keylet controller` is running";

/// Always a setback: only the record, at the next look, shows that the key is registered.
async fn register(
    dialer: &Dialer,
    client: &mut Client,
    identity: &Identity,
    key: &PrivateKey,
    replaces: Option<&PrivateKey>,
) -> Result<(), Setback> {
    let spec =
        CertificateSpec { signer: RecoveryKey::SIGNER.to_owned(), ..CertificateSpec::of(identity, None) };
    let now = dialer.clock.now().cluster.seconds();
    // A CSR that has been answered lingers for a day, and must not stand in for a new one that long.
    let name = format!("{}-{}", spec.request_name(key), now / 3600);
    let claim = RecoveryClaim { signer: &spec.signer, subject: &spec.subject, key: key.pin() };
    let proof = replaces.map(|old| RecoveryProof::sign(old, claim, now)).transpose()?;
    let request = match csr::create(client, &name, &spec, &spec.request_pem(key)?, proof.as_ref()).await {
        Err(error) if error.is_status(409) => csr::get(client, &name).await?,
        // The controller is given its moment before anything is said.
        created => return created.map_err(Setback::from).and(Err(Setback::Again)),
    };
    Err(match request.progress {
        Progress::Denied(why) | Progress::Failed(why) => {
            Setback::Refused(unavailable(&format!("the request {name} was denied: {why}"), "see the reason"))
        }
        _ => Setback::Waiting(unavailable("its recovery key has not been registered yet", RUN_INIT)),
    })
}

fn unavailable(cause: &str, remedy: &str) -> Problem {
    let message = format_args!("this box may not be able to recover after expiry: {cause}");
    Problem::new(Reason::RecoveryUnavailable, message, remedy)
}

impl From<PkiError> for Setback {
    fn from(error: PkiError) -> Self {
        Self::Refused(unavailable(&error.to_string(), "restart keylet, and report this if it comes back"))
    }
}
