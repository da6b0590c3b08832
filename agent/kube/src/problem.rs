//! What keylet tells an operator when something is wrong: a reason to script against, a cause, a remedy.

use std::fmt::{self, Display};
use std::io::ErrorKind;

use keylet_platform::tpm::TpmError;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::calendar::parse_timestamp;

/// A failure as a user is shown it: a reason for scripts, what happened, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    pub remedy: String,
}

macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        /// The machine-readable cause of a [`Problem`].
        /// The names are stable; `docs/troubleshooting.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($name),* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }
        }
    };
}

reasons! {
    TokenNeeded, TokenRejected, CertificateRejected, CandidateRejected, Forbidden,
    ServerUnreachable, ServerUntrusted, ServerError, BadReply, ClockWrong, NewServerUnusable,
    ApprovalPending, NotSigned, RequestDenied, RequestFailed, CertificateUnusable, SignerExpiring,
    StateUnreadable, StateUnwritable, StateDamaged, VolatileState, RenewalStalled,
    BadCredentialFile, BadConfiguration, InvalidName, NameChanged, HardwareChanged,
    PluginFailed, OutputFailed, HookFailed, ProxyFailed,
    TokenRequestFailed, VolumeFailed, WebhookFailed, TrustNotAdopted, RecoveryUnavailable,
    CheckInFailed, NoRecord, NodeTaken, NodeFailed, PodRangeUsed, TaintsDiffer,
    UnknownBox, NotFound, Conflict, NotSafe,
    TpmUnavailable, TpmBusy, TpmLocked, TpmKeyLost, TpmFailed, KeyInTpm,
    NotRunning, Busy, SystemError,
}

impl Reason {
    /// Whether a warning belongs in the check-in.
    /// Those left out are not faults, or are about the check-in itself.
    pub fn is_worth_reporting(self) -> bool {
        !matches!(self, Self::NameChanged | Self::PodRangeUsed | Self::CheckInFailed | Self::NoRecord)
    }

    /// Whether the problem may go away by itself, so that a command should keep trying.
    pub fn may_pass(self) -> bool {
        matches!(
            self,
            Self::ServerUnreachable
                | Self::ServerError
                | Self::NewServerUnusable
                | Self::ApprovalPending
                | Self::NotSigned
                | Self::CandidateRejected
                | Self::CertificateRejected
                | Self::TpmUnavailable
                | Self::TpmBusy
        )
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}

/// An unknown name reads as `SystemError`, since the daemon may be newer than the command that asks it.
impl<'de> Deserialize<'de> for Reason {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let name = String::deserialize(input)?;
        Ok(Self::ALL.iter().copied().find(|reason| reason.name() == name).unwrap_or(Self::SystemError))
    }
}

impl Problem {
    pub fn new(reason: Reason, message: impl Display, remedy: impl Display) -> Self {
        Self { reason, message: message.to_string(), remedy: remedy.to_string() }
    }

    /// The problem of a failed system call that keylet cannot do without.
    pub fn system(doing: &str, error: std::io::Error) -> Self {
        let remedy = "check the limits on memory and open files, and any sandbox around keylet";
        Self::new(Reason::SystemError, format_args!("cannot {doing}: {error}"), remedy)
    }

    /// The problem of something that would hand the box's own key to another program, where that key is in a TPM.
    pub fn key_in_tpm(what: impl Display) -> Self {
        Self::new(
            Reason::KeyInTpm,
            format_args!("{what} cannot hand out this box's key, since it is in the TPM"),
            "give the program `localProxy`, an app identity in `certificates`, or an entry of `tokens`",
        )
    }

    /// Whether `other` is the same but for timestamps in its message, as when one failure recurs.
    pub fn repeats(&self, other: &Self) -> bool {
        let words = |problem: &Self| -> String {
            problem.message.split([' ', ',']).filter(|word| parse_timestamp(word).is_none()).collect()
        };
        self.reason == other.reason && self.remedy == other.remedy && words(self) == words(other)
    }
}

impl From<TpmError> for Problem {
    fn from(error: TpmError) -> Self {
        let (reason, remedy) = match error {
            TpmError::Unavailable { cause: ErrorKind::PermissionDenied, .. } => (
                Reason::TpmUnavailable,
                "give the device to the group tss, and put keylet's user in that group",
            ),
            TpmError::Unavailable { .. } | TpmError::NotStarted => (
                Reason::TpmUnavailable,
                "check `tpmDevice`, the TPM's driver, and that the firmware enables it; a running keylet keeps trying",
            ),
            TpmError::Busy => {
                (Reason::TpmBusy, "if this lasts, have every program use the TPM through /dev/tpmrm0")
            }
            TpmError::Locked | TpmError::ParentLacksNoDa => (
                Reason::TpmLocked,
                "leave the endorsement hierarchy without a password; if the owner's has one, put a storage key with \
                 noDA and no password at 0x81000001; see /usr/share/doc/keylet/manual/tpm.md",
            ),
            TpmError::KeyLost => (
                Reason::TpmKeyLost,
                "a box that is listed with `fleet add --tpm-ek` enrols again by itself on its own board; any other needs \
                 `keylet fleet forget` and a new token",
            ),
            TpmError::Refused { .. } | TpmError::BadReply => {
                (Reason::TpmFailed, "check that `tpmDevice` is a TPM 2.0; `tpm2_rc_decode` explains a code")
            }
        };
        Self::new(reason, error, remedy)
    }
}

impl Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}; {}", self.message, self.remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::{Problem, Reason};
    use crate::json;

    #[test]
    fn a_problem_is_json_and_an_unknown_reason_is_a_system_error() {
        let text = json::to_string(&Problem::new(Reason::Busy, "m", "r"));
        assert_eq!(text, r#"{"reason":"Busy","message":"m","remedy":"r"}"#);
        for (name, reason) in [("Busy", Reason::Busy), ("Newer", Reason::SystemError)] {
            let read = json::from_bytes(text.replace("Busy", name).as_bytes());
            assert_eq!(read, Some(Problem::new(reason, "m", "r")));
        }
    }

    #[test]
    fn every_reason_is_in_the_manual() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/troubleshooting.md");
        let page = std::fs::read_to_string(page).unwrap();
        for reason in Reason::ALL {
            assert!(page.contains(&format!("| `{}` |", reason.name())), "{reason:?}");
        }
    }
}
