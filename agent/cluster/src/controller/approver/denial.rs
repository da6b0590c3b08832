//! Every reason for which the approver denies a CSR.

use std::net::IpAddr;

use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::pki::RecoveryError;

use super::submitted_request::RequestError;

/// Why a CSR is denied. Its text goes into the CSR's condition, where the requester reads it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    // What the CSR alone shows.
    #[error("{0}")]
    Request(#[from] RequestError),
    #[error("this takes a token from `keylet token create --for`")]
    UnnamedToken,
    #[error("only a box may ask for this, with its own certificate")]
    RequesterIsNoBox,
    #[error("the subject is not exactly that of a box")]
    SubjectIsNoBox,
    #[error("the subject is not exactly the requester's own")]
    SubjectIsNotOwn,
    #[error("this is the wrong signer for that subject")]
    WrongSigner,
    #[error("the usages must be {0} and digital signature, and at most key encipherment too")]
    WrongUsages(&'static str),
    #[error("a client certificate has no other names")]
    ClientWithAltNames,
    #[error("a box may ask only for apps under its own name")]
    AppOfAnotherBox,
    #[error("this app is not in the controller's --allowed-apps")]
    AppNotAllowed,
    #[error("a serving certificate has 1 to 16 names and addresses")]
    AltNameCount,
    #[error("{0:.253} is not this node's name under the controller's --serving-dns-suffixes")]
    DnsNameNotAllowed(String),
    #[error("{0} is outside the controller's --serving-ip-ranges")]
    AddressNotAllowed(IpAddr),

    #[error(
        "this cluster allows certificates of at most {0} s; keylet 0.2.0 and later ask for that by themselves, and \
         an earlier one needs `expirationSeconds: {0}`"
    )]
    LifetimeTooLong(u32),

    // What the box's record shows.
    #[error("{0} is retired")]
    Retired(NodeName),
    #[error("this name is reserved")]
    ReservedName,
    #[error("the cluster has no record of this box")]
    NoRecord,
    #[error("the ConfigMap keylet-fleet/{0} is not a record that keylet can read")]
    UnreadableRecord(NodeName),
    #[error("this name is of another kind of identity")]
    OtherKind,

    // Enrolment.
    #[error("the token has expired or has been deleted")]
    TokenNotValid,
    #[error("the token does not say whom it enrols")]
    TokenWithoutScope,
    #[error("the token is not for this name")]
    TokenForOtherName,
    #[error("the token is for --identity {0}")]
    TokenForOtherKind(IdentityKind),
    #[error("the inventory lists this name as {0}, and the token is for another identity")]
    ListedAsOtherKind(IdentityKind),
    #[error("the name {0} is in use by a kubelet; choose another")]
    NameOfKubelet(NodeName),
    #[error("the name {0} is in use; `keylet fleet forget {0}` frees it")]
    NameInUse(NodeName),

    // Recovery, and the registration of its key.
    #[error("{0}")]
    Recovery(#[from] RecoveryError),
    #[error("this box has registered no recovery key")]
    NoRecoveryKey,
    #[error("the request has no proof by the recovery key")]
    NoProof,
    #[error("the proof is not by the recovery key, or not for this request")]
    WrongProof,
    #[error("the proof is for another time")]
    ProofForOtherTime,
    #[error("another recovery key is registered, and {0}")]
    OtherRecoveryKey(Box<Denial>),
    #[error("the request is older than this box's enrolment")]
    OlderThanEnrolment,

    // A name that is bound to a TPM.
    #[error(
        "{0} is bound to a TPM, and the request offers no endorsement key; the box needs `keyStore: tpm`, \
         and a TPM whose endorsement hierarchy has no password"
    )]
    NoTpm(NodeName),
    #[error(
        "{0} is bound to another TPM; after a change of board, `keylet fleet add {0} --tpm-ek` lists the new one"
    )]
    OtherTpm(NodeName),
    #[error(
        "{0} is bound to a TPM, which a node cannot be, since Kubernetes itself renews a node's certificate for any key"
    )]
    TpmForNode(NodeName),
    #[error("a key in a TPM is ECDSA on P-256")]
    KeyNotOfTpm,
    #[error("no challenge can be made for this endorsement key")]
    UnusableEndorsementKey,
    #[error("the challenge to the TPM was not answered in time, or the inventory has changed since")]
    ChallengeEnded,
    #[error("this is not the answer to an open challenge")]
    WrongAnswer,

    // A serving name or address that is not free.
    #[error("{0} is the API server's")]
    NameOfApiServer(String),
    #[error("{name} is held by {holder}, in the ConfigMap keylet-system/{config_map}")]
    NameClaimed { name: String, holder: String, config_map: String },
    #[error(
        "{holder} has a certificate for {name} until {until}; see the ConfigMap keylet-system/{config_map}"
    )]
    NameStillCertified { name: String, holder: String, until: String, config_map: String },
    #[error("this node has given up too many names and addresses whose certificates are still valid")]
    TooManyFormerNames,
    #[error("{name} belongs to {owner}")]
    NameOfOtherBox { name: String, owner: NodeName },
}

impl Denial {
    /// The group of denials that it is counted in, which is the `reason` of a metric.
    pub fn reason(&self) -> &'static str {
        use Denial::*;
        match self {
            Request(_) | SubjectIsNoBox | WrongSigner | WrongUsages(_) | ClientWithAltNames
            | AltNameCount => "BadRequest",
            RequesterIsNoBox | SubjectIsNotOwn | AppOfAnotherBox | AppNotAllowed | DnsNameNotAllowed(_)
            | AddressNotAllowed(_) | ReservedName => "NotAllowed",
            LifetimeTooLong(_) => "LifetimeTooLong",
            Retired(_) => "Retired",
            NoRecord | UnreadableRecord(_) | OtherKind | ListedAsOtherKind(_) => "RecordMismatch",
            UnnamedToken | TokenNotValid | TokenWithoutScope | TokenForOtherName | TokenForOtherKind(_) => {
                "WrongToken"
            }
            NameOfKubelet(_) | NameInUse(_) => "NameInUse",
            Recovery(_) | NoRecoveryKey | NoProof | WrongProof | ProofForOtherTime | OtherRecoveryKey(_)
            | OlderThanEnrolment => "RecoveryNotProven",
            NoTpm(_)
            | OtherTpm(_)
            | TpmForNode(_)
            | KeyNotOfTpm
            | UnusableEndorsementKey
            | ChallengeEnded
            | WrongAnswer => "TpmNotProven",
            NameOfApiServer(_)
            | NameClaimed { .. }
            | NameStillCertified { .. }
            | TooManyFormerNames
            | NameOfOtherBox { .. } => "ServingNameInUse",
        }
    }
}

/// Denies for the reason `otherwise`, unless `condition` holds.
pub fn require(condition: bool, otherwise: Denial) -> Result<(), Denial> {
    if condition { Ok(()) } else { Err(otherwise) }
}
