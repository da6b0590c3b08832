//! The service manager's protocol. Without systemd, all of it does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

/// What lets a process speak to systemd as the service. Children must not inherit it.
pub const PRIVATE_VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

pub fn ready() {
    notify(NotifyState::Ready);
}

pub fn stopping() {
    notify(NotifyState::Stopping);
}

/// Sets the line that `systemctl status` shows.
pub fn status(line: &str) {
    // A line break would start another command.
    notify(NotifyState::Status(&line.replace(char::is_control, " ")));
}

/// How often [`feed_watchdog`] must be called, if at all.
pub fn watchdog_interval() -> Option<Duration> {
    sd_notify::watchdog_enabled().map(|timeout| timeout / 2)
}

pub fn feed_watchdog() {
    notify(NotifyState::Watchdog);
}

/// Whether standard error is the journal, which reads a priority at the start of each line.
pub fn logs_to_journal() -> bool {
    let (Ok(stream), Ok(stat)) = (std::env::var("JOURNAL_STREAM"), rustix::fs::fstat(std::io::stderr()))
    else {
        return false;
    };
    stream == format!("{}:{}", stat.st_dev, stat.st_ino)
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::debug!("cannot notify systemd: {error}");
    }
}
