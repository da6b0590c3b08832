//! Naming many things in one message.

use std::fmt::Display;

use keylet_core::limits::rollout::NAMES_SHOWN;

/// The first few `items` on one line, with the number of the others.
pub fn abbreviate(items: &[impl Display]) -> String {
    let shown = items.iter().take(NAMES_SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        others => format!("{shown} and {others} more"),
    }
}
