//! This process's signals and command line.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use futures_lite::StreamExt;

/// What a signal asks this process to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalRequest {
    /// SIGHUP.
    Reload,
    /// SIGINT or SIGTERM.
    Stop,
}

/// A stream of the SIGHUP, SIGINT and SIGTERM signals that this process receives.
pub struct Signals(async_signal::Signals);

impl Signals {
    /// Installs the signal handlers.
    pub fn new() -> io::Result<Self> {
        use async_signal::Signal::{Hup, Int, Term};
        async_signal::Signals::new([Hup, Int, Term]).map(Self)
    }

    /// Waits for the next signal.
    pub async fn next(&mut self) -> SignalRequest {
        match self.0.next().await {
            Some(Ok(async_signal::Signal::Hup)) => SignalRequest::Reload,
            _ => SignalRequest::Stop,
        }
    }
}

/// Starts this program again in this process, with the same arguments. It returns only if that fails.
pub fn restart() -> io::Error {
    std::env::current_exe()
        .map_or_else(|error| error, |program| Command::new(program).args(std::env::args_os().skip(1)).exec())
}

/// Overwrites `secret` in this process's command line, where any user could read it with `ps`.
pub fn hide_argument(secret: &str) -> io::Result<()> {
    const ARG_START: usize = 45;
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let start =
        stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(ARG_START)?.parse::<u64>().ok());
    let start = start.ok_or(ErrorKind::Unsupported)?;
    let memory = std::fs::File::options().write(true).open("/proc/self/mem")?;
    let mut end = 0;
    for argument in std::fs::read("/proc/self/cmdline")?.split(|byte| *byte == 0) {
        end += argument.len();
        if argument.ends_with(secret.as_bytes()) {
            memory.write_all_at(&vec![b'*'; secret.len()], start + (end - secret.len()) as u64)?;
        }
        end += 1;
    }
    Ok(())
}

/// The path of this program, without the ` (deleted)` that the kernel appends after a package upgrade.
pub fn own_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let path = std::env::current_exe().unwrap_or_else(|_| "keylet".into());
        path.to_string_lossy().trim_end_matches(" (deleted)").into()
    });
    &PATH
}
