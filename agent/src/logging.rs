//! Log lines on standard error, with journald's priorities where that is the journal.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use keylet_kube::text::{Printable, hide_secrets};
use keylet_platform::thread;
use log::{Level, LevelFilter};

static HAS_DEADLINE: AtomicBool = AtomicBool::new(false);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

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

/// From now on, lines are dropped while standard error does not take them. A service calls this.
pub fn never_wait() {
    HAS_DEADLINE.store(true, Relaxed);
}

/// One write, so that a hook's output cannot land inside the line.
fn write(line: String) {
    let write = move || {
        let note = match DROPPED_LINES.swap(0, Relaxed) {
            0 => String::new(),
            count => format!("{count} lines were not logged in time, and are lost or late\n"),
        };
        // A lost log stops nothing.
        let _ = std::io::stderr().write_all((note + &line).as_bytes());
        Ok(())
    };
    let written =
        if HAS_DEADLINE.load(Relaxed) { thread::with_deadline("stderr".as_ref(), write) } else { write() };
    DROPPED_LINES.fetch_add(written.is_err().into(), Relaxed);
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
            let text = record.args().to_string();
            // An error may repeat what a person has mistyped.
            let text = if record.level() == Level::Error { hide_secrets(&text) } else { text };
            write(format!("{prefix}{}\n", Printable(&text)));
        }
    }

    fn flush(&self) {}
}
