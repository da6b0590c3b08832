//! The ServiceAccounts behind keylet's tokens, on clusters where a bootstrap token is unsafe or not accepted.
//!
//! Each token has an account of its own, so deleting the account ends the token.

use std::fmt::{self, Display};

/// What one of keylet's own tokens is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenRole {
    /// Enrolling the names that `keylet token create --for` gave it.
    Named,
    /// Carrying the recovery requests of the whole fleet.
    Recovery,
}

/// The ServiceAccount of one token. As text it is the account's name, `named-ID` or `recovery-ID`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenAccount {
    pub role: TokenRole,
    /// The token's id, which has the form of a bootstrap token's.
    pub id: String,
}

impl TokenRole {
    pub const ALL: [Self; 2] = [Self::Named, Self::Recovery];

    fn prefix(self) -> &'static str {
        match self {
            Self::Named => "named-",
            Self::Recovery => "recovery-",
        }
    }
}

impl TokenAccount {
    /// The namespace that holds these accounts and nothing else.
    pub const NAMESPACE: &str = "keylet-tokens";
    /// The group in which Kubernetes puts every account of that namespace.
    pub const GROUP: &str = "system:serviceaccounts:keylet-tokens";
    const USER_PREFIX: &str = "system:serviceaccount:keylet-tokens:";

    /// The account with this name. `None` if it is not named as a token's.
    pub fn of_name(name: &str) -> Option<Self> {
        TokenRole::ALL.into_iter().find_map(|role| {
            let id = name.strip_prefix(role.prefix()).filter(|id| is_token_id(id))?;
            Some(Self { role, id: id.to_owned() })
        })
    }

    /// The account that authenticates as `user`. `None` for any other user.
    pub fn of_user(user: &str) -> Option<Self> {
        Self::of_name(user.strip_prefix(Self::USER_PREFIX)?)
    }

    /// The user name with which its token authenticates.
    pub fn user(&self) -> String {
        format!("{}{self}", Self::USER_PREFIX)
    }
}

impl Display for TokenAccount {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.role.prefix(), self.id)
    }
}

/// The length of a token's id.
pub(super) const ID_LENGTH: usize = 6;

/// Whether `text` has the form of a token's id.
pub(super) fn is_token_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_accounts_of_tokens_are_recognized() {
        for role in TokenRole::ALL {
            let account = TokenAccount { role, id: "abc123".to_owned() };
            assert_eq!(TokenAccount::of_user(&account.user()), Some(account));
        }
        for user in [
            "system:serviceaccount:keylet-tokens:default",
            "system:serviceaccount:keylet-tokens:named-abc1234",
            "system:serviceaccount:keylet-tokens-2:named-abc123",
            "system:serviceaccount:default:named-abc123",
            "named-abc123",
        ] {
            assert_eq!(TokenAccount::of_user(user), None, "{user}");
        }
    }
}
