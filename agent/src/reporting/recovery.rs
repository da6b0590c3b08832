//! Setting up recovery while the certificate is still valid: registering a key, and fetching the fleet's token.
//!
//! With those two a box gets a new certificate after its last one has ended.

use keylet_kube::api::csr::{self, NewCsr, Progress};
use keylet_kube::api::record::{self, RecoveryEntry};
use keylet_kube::api::{Client, recovery_token};
use keylet_kube::credential::Credential;
use keylet_kube::identity::Identity;
use keylet_kube::pki::{
    CertificateSpec, EnrolmentToken, KeyStore, PkiError, PrivateKey, RecoveryClaim, RecoveryKey,
    RecoveryProof,
};
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::tpm::TpmError;

use super::errors::{TaskError, allow_no_record};
use crate::manager::{CommandSender, StoreUpdate};
use crate::status::IdentityStatus;
use crate::store::{RecoveryCredentials, Registration};
use crate::system::System;

const RUN_INIT: &str = "run `keylet cluster init --recovery`, and check that `keylet controller` is running";

/// Keeps the box's recovery key registered with the cluster, and the fleet's recovery token stored.
pub(super) struct RecoverySetup {
    pub system: System,
    pub commands: CommandSender,
}

impl RecoverySetup {
    /// Succeeds if the box could recover now, or the cluster offers no recovery. A key that works is never discarded.
    pub async fn ensure(
        &self,
        client: &mut Client,
        identity: &Identity,
        own: &IdentityStatus,
    ) -> Result<(), TaskError> {
        let Some(token) = recovery_token::get(client).await? else { return Ok(()) };
        let entry = record::recovery_entry(client, &identity.name).await?;
        if entry.is_none() {
            // A key that was sent now would wait, and be denied if the box then joined with a token.
            allow_no_record(identity)?;
        }
        let RecoveryEntry { key: registered, is_bound_to_tpm } = entry.unwrap_or_default();
        let store = own.key_store().unwrap_or(KeyStore::File);
        let is_registered =
            |key: &PrivateKey| registered.is_some() && RecoveryKey::of(key).ok() == registered;
        let mut recovery = match &own.recovery {
            Some(recovery) => recovery.clone(),
            None => {
                let hardware = own.current.as_ref().and_then(|current| current.hardware.clone());
                RecoveryCredentials {
                    key: self.system.generate_key(store).await?,
                    next_key: None,
                    hardware,
                    registration: None,
                }
            }
        };
        if let Some(next) = recovery.next_key.take_if(|next| is_registered(next)) {
            recovery.key = next;
        }
        // The recovery key follows the certificate's key into a TPM or out of it, and is made anew with it.
        let is_key_lost = is_lost(&recovery.key).await?;
        let needs_next_key = match &recovery.next_key {
            // For a bound name, a key in a file can never be registered.
            Some(next) => (is_bound_to_tpm && next.store() != store) || is_lost(next).await?,
            None => is_key_lost || recovery.key.store() != store,
        };
        if needs_next_key {
            recovery.next_key = Some(self.system.generate_key(store).await?);
        }
        let has_registered_key = is_registered(&recovery.key);
        let former_token = recovery.registration.as_ref().and_then(|held| {
            if held.token == token { held.former_token.clone() } else { Some(held.token.clone()) }
        });
        let registration = has_registered_key.then(|| Registration {
            identity: identity.clone(),
            token: token.clone(),
            former_token,
        });
        if registration.is_some() && registration != recovery.registration {
            self.verify_token(client, &token).await?;
        }
        // If the cluster's record has no key, the registration stays: the record may be restored while the box is off.
        if registered.is_some() {
            recovery.registration = registration;
        }
        if own.recovery.as_ref() != Some(&recovery) {
            // A key is stored before it is sent, so that a power cut cannot leave the cluster with one that is lost.
            self.commands
                .store(StoreUpdate::Recovery { from: own.recovery.clone(), to: recovery.clone() })
                .await?;
        }
        let newest = recovery.next_key.as_ref().unwrap_or(&recovery.key);
        match has_registered_key {
            true if recovery.next_key.is_none() => Ok(()),
            true if !is_key_lost => register(client, identity, newest, Some(&recovery.key)).await,
            _ if registered.is_none() || is_bound_to_tpm => register(client, identity, newest, None).await,
            _ => Err(TaskError::Refused(other_key_registered(identity))),
        }
    }

    /// Tries a new token before it replaces one that works.
    async fn verify_token(&self, client: &Client, token: &EnrolmentToken) -> Result<(), TaskError> {
        let mut trial = Client::new(&self.system.dialer, client.endpoint.clone(), Credential::from(token));
        trial.authenticate("").await.map_err(|error| match error.is_status(401) {
            true => {
                TaskError::Transient(unavailable("the server does not accept the fleet's token", RUN_INIT))
            }
            false => error.into(),
        })
    }
}

/// Asks the controller, by a CSR, to register `key`. Replacing a registered key takes a proof signed with that one,
/// unless the name is bound to a TPM.
///
/// This never returns `Ok`: only the box's record, when it is next read, shows that the key is registered.
async fn register(
    client: &mut Client,
    identity: &Identity,
    key: &PrivateKey,
    replaces: Option<&PrivateKey>,
) -> Result<(), TaskError> {
    let spec =
        CertificateSpec { signer: RecoveryKey::SIGNER.to_owned(), ..CertificateSpec::of(identity, None) };
    let now = client.clock().now().cluster.seconds();
    // An answered CSR stays for a day. With the hour in its name, it blocks a new one for an hour at most.
    let name = format!("{}-{}", spec.request_name(key), now / 3600);
    let claim = RecoveryClaim { signer: &spec.signer, subject: &spec.subject, key: key.pin() };
    let mut new = NewCsr::sign(name.clone(), spec.clone(), key).await?;
    if let Some(old) = replaces {
        new.annotations.push(RecoveryProof::sign(old, claim, now).await?.to_annotation());
    }
    let request = match csr::create(client, &new).await {
        Ok(_) => return Err(TaskError::InProgress),
        Err(error) if error.is_status(409) => csr::get(client, &name).await?,
        Err(error) => return Err(error.into()),
    };
    if let Progress::Challenged(challenge) = &request.progress {
        let answer = NewCsr::answer((**challenge).clone(), name.clone(), &spec, key).await?;
        match csr::create(client, &answer).await {
            Ok(_) => return Err(TaskError::InProgress),
            Err(error) if error.is_status(409) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(match request.progress {
        Progress::Denied(why) | Progress::Failed(why) => TaskError::Refused(unavailable(
            &format!("the request {name} was denied: {why}"),
            "see the reason",
        )),
        _ => TaskError::Transient(unavailable("its recovery key has not been registered yet", RUN_INIT)),
    })
}

async fn is_lost(key: &PrivateKey) -> Result<bool, PkiError> {
    if key.store() == KeyStore::File {
        return Ok(false);
    }
    match key.check().await {
        Err(PkiError::Tpm(TpmError::KeyLost)) => Ok(true),
        checked => checked.map(|()| false),
    }
}

fn other_key_registered(identity: &Identity) -> Problem {
    unavailable(
        "the cluster holds another recovery key for its name",
        &format!(
            "unless this box was wiped or replaced, someone else has had its identity; to have it register anew: \
             kubectl -n keylet-fleet patch configmap {} -p '{{\"data\": {{\"recoveryKey\": null}}}}'",
            identity.name
        ),
    )
}

fn unavailable(cause: &str, remedy: &str) -> Problem {
    let message = format_args!("this box may not be able to recover after expiry: {cause}");
    Problem::new(Reason::RecoveryUnavailable, message, remedy)
}

impl From<PkiError> for TaskError {
    fn from(error: PkiError) -> Self {
        let Problem { reason, message, remedy } = error.into();
        let problem = unavailable(&message, &remedy);
        if reason.may_pass() { Self::Transient(problem) } else { Self::Refused(problem) }
    }
}
