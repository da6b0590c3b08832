//! The result of one check, as it is printed.

use std::fmt::Display;

use serde::Serialize;

/// Whether a guarantee holds on this cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Holds,
    Fails,
    /// It cannot be told without changing the cluster, or with this user's rights.
    Unknown,
}

/// What one check found.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub status: Status,
    /// What was seen. It may hold a server's or a box's words, unescaped.
    pub message: String,
    /// How to make the guarantee hold, or how to find out. `None` if it holds.
    pub remedy: Option<String>,
}

impl Finding {
    pub(super) fn holds(message: impl Display) -> Self {
        Self { status: Status::Holds, message: message.to_string(), remedy: None }
    }

    pub(super) fn fails(message: impl Display, remedy: impl Display) -> Self {
        Self { status: Status::Fails, message: message.to_string(), remedy: Some(remedy.to_string()) }
    }

    pub(super) fn unknown(message: impl Display, remedy: impl Display) -> Self {
        Self { status: Status::Unknown, ..Self::fails(message, remedy) }
    }
}

/// The first few of `items` with commas between them, and a count of the rest.
pub(super) fn some_of(items: &[String]) -> String {
    let (shown, rest) = items.split_at(items.len().min(keylet_core::limits::check::NAMES_SHOWN));
    match rest.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
