//! The capacities and intervals of `keylet fleet`.

use core::time::Duration;

use super::{KIB, MIB, seconds};

/// The most labels that keylet gives one box.
pub const LABELS: usize = 64;
/// The most that is kept of a record: room for [`LABELS`] of the longest, beside its entries.
pub const RECORD_BYTES: usize = 48 * KIB;
/// The largest file that `fleet add --from` reads.
pub const SPREADSHEET_BYTES: usize = 32 * MIB;
/// The most boxes in that file, and in each of the controller's caches of the fleet.
pub const BOXES: usize = 100_000;
/// How many rows at the top of that file are searched for the header.
pub const HEADER_ROWS: usize = 50;
/// The most errors in that file that are shown. Reading stops there.
pub const ERRORS_SHOWN: usize = 1000;
/// How many records are written at once, each on its own connection.
pub const CONCURRENT_WRITES: usize = 8;
/// The most waiting boxes that `fleet list` shows. Whoever has a token can make up any number.
pub const WAITING_SHOWN: usize = 100;
/// The most pending CSRs, and the most Events, that `fleet show` shows.
pub const ITEMS_SHOWN: usize = 10;
/// How long is spent on reading CSRs or Events, of which a box may have made any number.
pub const SEARCH_TIMEOUT: Duration = seconds(20);
/// The longest reason or version that is taken from a check-in.
pub const WORD_BYTES: usize = 64;
