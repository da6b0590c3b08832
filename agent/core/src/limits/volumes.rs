//! The capacities and intervals of `volumes`.

use core::time::Duration;

use super::{KIB, seconds};

/// The most entries in the `volumes` setting. Each that is watched keeps a connection open.
pub const ENTRIES: usize = 16;
/// The most keys in one Secret or ConfigMap. Their names are held in memory while it is written.
pub const KEYS: usize = 1024;
/// Up to this much metadata, reading it is the cheapest way to learn an object's version. Above, a table is.
pub const SMALL_METADATA_BYTES: usize = 1200;
/// The most of an object that is held between the connection and the disk.
pub const PIECE_BYTES: usize = 4 * KIB;
/// How often a volume is refreshed by default on a box that makes no check-ins.
pub const REFRESH_WITHOUT_CHECK_INS: Duration = seconds(6 * 3600);
/// The longest pause after a download that could not be stored. It is long, since each try costs the whole object.
pub const WRITE_RETRY_MAX: Duration = seconds(6 * 3600);
/// The most that is read of the annotation in which a box reports its volumes.
pub const REPORT_BYTES: usize = 32 * KIB;
