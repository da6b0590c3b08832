//! How using a TPM fails.

use std::io::ErrorKind;
use std::path::PathBuf;

/// Why the TPM did not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TpmError {
    #[error("cannot use the TPM at {}: {cause}", device.display())]
    Unavailable { device: PathBuf, cause: ErrorKind },
    #[error("the TPM has not been started")]
    NotStarted,
    #[error("the TPM is busy, or has no room for another key")]
    Busy,
    #[error("the TPM is locked: it wants a password, or is disabled or in lockout")]
    Locked,
    #[error("the TPM's storage key at 0x81000001 lacks noDA, so a few power cuts would lock the TPM out")]
    ParentLacksNoDa,
    #[error("the TPM cannot load the key: it has been cleared, or the key is from another TPM")]
    KeyLost,
    #[error("the TPM answered command {command:#x} with error {code:#x}")]
    Refused { command: u32, code: u32 },
    #[error("the TPM's reply is malformed")]
    BadReply,
}

/// The response codes that keylet tells apart.
pub(super) mod rc {
    pub const INITIALIZE: u32 = 0x100;
    pub const DISABLED: u32 = 0x120;
    pub const OBJECT_MEMORY: u32 = 0x902;
    pub const SESSION_MEMORY: u32 = 0x903;
    pub const YIELDED: u32 = 0x908;
    pub const TESTING: u32 = 0x90a;
    pub const LOCKOUT: u32 = 0x921;
    pub const RETRY: u32 = 0x922;
    /// Codes from here on are warnings: the command may succeed later.
    pub const WARN: u32 = 0x900;
    /// Set in a code whose higher bits say which handle, session or parameter is at fault.
    pub const FORMAT_ONE: u32 = 0x80;
    pub const HIERARCHY: u32 = FORMAT_ONE | 0x05;
    pub const AUTH_FAIL: u32 = FORMAT_ONE | 0x0e;
    pub const BAD_AUTH: u32 = FORMAT_ONE | 0x22;
}

impl TpmError {
    /// The meaning of a response code other than success.
    pub(super) fn of(command: u32, code: u32) -> Self {
        // Linux's resource manager puts its layer in the upper half.
        let own = code & 0xfff;
        match if own & rc::FORMAT_ONE == 0 { own } else { own & 0xbf } {
            rc::INITIALIZE => Self::NotStarted,
            rc::HIERARCHY | rc::AUTH_FAIL | rc::BAD_AUTH | rc::DISABLED | rc::LOCKOUT => Self::Locked,
            rc::WARN.. => Self::Busy,
            _ => Self::Refused { command, code },
        }
    }

    /// Whether the TPM works, and refuses one of the command's handles or parameters.
    pub fn blames_an_argument(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code & rc::FORMAT_ONE != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_read_without_the_argument_that_it_blames() {
        for (code, error) in [
            (0x100, TpmError::NotStarted),
            (0x185, TpmError::Locked),
            (0x9a2, TpmError::Locked),
            (0x98e, TpmError::Locked),
            (0x921, TpmError::Locked),
            (0x902, TpmError::Busy),
            (0xb0923, TpmError::Busy),
        ] {
            assert_eq!(TpmError::of(1, code), error, "{code:#x}");
        }
        assert!(TpmError::of(1, 0x1df).blames_an_argument() && TpmError::of(1, 0x99d).blames_an_argument());
        assert!(!TpmError::of(1, 0x101).blames_an_argument());
    }
}
