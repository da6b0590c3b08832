//! Reads a process's memory, context switches and writes from `/proc`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use keylet_tests::{Scratch, process};

use crate::{field, read};

/// A copy of `binary` that is not in the page cache. The kernel may cache a file that has just been
/// written in one piece, and then maps all of it into any process that runs a part.
pub fn uncached_copy(binary: &Path, directory: &Scratch) -> PathBuf {
    let copy = directory.join(binary.file_name().expect("a file"));
    let script = r#"cp "$0" "$1"; sync "$1"; dd if="$1" iflag=nocache count=0"#;
    process::run(Command::new("sh").args(["-ec", script]).arg(binary).arg(&copy)).success();
    copy
}

/// Resident and anonymous memory in KiB, counted page by page.
pub fn memory(pid: u32) -> [u64; 2] {
    let rollup = read(format!("/proc/{pid}/smaps_rollup"));
    ["Rss", "Anonymous"].map(|name| field(&rollup, name))
}

/// The context switches of each live thread.
pub fn context_switches(pid: u32) -> Vec<u64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("a live process").flatten();
    // A thread may end while it is looked at.
    let statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    let switches = |status: String| {
        field(&status, "voluntary_ctxt_switches") + field(&status, "nonvoluntary_ctxt_switches")
    };
    statuses.map(switches).collect()
}

pub fn write_calls(pid: u32) -> u64 {
    field(&read(format!("/proc/{pid}/io")), "syscw")
}

/// The bytes that a process has written to disk: in whole pages, without the file system's journal.
pub fn bytes_to_disk(pid: u32) -> u64 {
    field(&read(format!("/proc/{pid}/io")), "write_bytes")
}
