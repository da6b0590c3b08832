//! The inventory as a CSV file: what `fleet add --from` reads, and `fleet list -o csv` prints.

mod read;
#[cfg(test)]
mod tests;
mod write;

pub use read::{Spreadsheet, read};
pub use write::write;

/// What begins the title of a label's column.
const LABEL_PREFIX: &str = "label:";
/// The cell of a label whose value is empty. An empty cell means that the box has no such label.
const EMPTY_VALUE: &str = "(empty)";
/// The columns that [`write`] adds for people to read, and that [`read`] passes over without a word.
const REPORT_COLUMNS: [&str; 4] = ["state", "expires", "last contact", "way back"];
