//! Log lines on standard error, with journald's priorities where that is the journal.

use std::io::Write;

use keylet_kube::text::Printable;
use log::{Level, LevelFilter};

struct Logger {
    to_journal: bool,
}

/// `KEYLET_LOG` sets the level; the default is `info`.
pub fn start() {
    static JOURNAL: Logger = Logger { to_journal: true };
    static PLAIN: Logger = Logger { to_journal: false };
    let level = std::env::var("KEYLET_LOG").ok().and_then(|name| name.trim().parse().ok());
    if log::set_logger(if keylet_platform::systemd::logs_to_journal() { &JOURNAL } else { &PLAIN }).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Info));
    }
}

impl log::Log for Logger {
    /// Other crates make no promise about secrets.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("keylet")
    }

    fn log(&self, record: &log::Record) {
        let (priority, label) = match record.level() {
            Level::Error => ("<3>", "error: "),
            Level::Warn => ("<4>", "warning: "),
            Level::Info => ("<6>", ""),
            Level::Debug | Level::Trace => ("<7>", "debug: "),
        };
        if self.enabled(record.metadata()) {
            let prefix = if self.to_journal { priority } else { label };
            let line = format!("{prefix}{}\n", Printable(&record.args().to_string()));
            // One write, so that a hook's output cannot land inside the line. A lost log stops nothing.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}
