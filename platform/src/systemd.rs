//! Notifications to systemd (`sd_notify`). Without systemd they do nothing.

use std::time::Duration;

use sd_notify::NotifyState;

/// The environment variables that let a process notify systemd as this service. Children must not inherit
/// them.
pub const PRIVATE_VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

/// Tells systemd that start-up is complete.
pub fn ready() {
    notify("READY=1".into());
}

/// Tells systemd that the service is shutting down.
pub fn stopping() {
    notify("STOPPING=1".into());
}

/// Sets the line that `systemctl status` shows.
pub fn status(line: &str) {
    // A line break would start another command.
    notify(format!("STATUS={}", line.replace(char::is_control, " ")));
}

/// Returns how often [`feed_watchdog`] must be called. `None` if the watchdog is off.
pub fn watchdog_interval() -> Option<Duration> {
    sd_notify::watchdog_enabled().map(|timeout| timeout / 2)
}

/// Tells systemd's watchdog that the service is alive.
pub fn feed_watchdog() {
    notify("WATCHDOG=1".into());
}

/// Whether standard error is the journal, which reads a priority at the start of each line.
pub fn logs_to_journal() -> bool {
    let (Ok(stream), Ok(stat)) = (std::env::var("JOURNAL_STREAM"), rustix::fs::fstat(std::io::stderr()))
    else {
        return false;
    };
    stream == format!("{}:{}", stat.st_dev, stat.st_ino)
}

/// A send blocks while systemd's queue is full, so it has a deadline.
fn notify(state: String) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let send = move || sd_notify::notify(&[NotifyState::Custom(&state)]);
    if let Err(error) = crate::thread::with_deadline(socket.as_ref(), send) {
        log::debug!("cannot notify systemd: {error}");
    }
}
