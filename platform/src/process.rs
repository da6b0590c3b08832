//! This process's signals and command line, and child programs that run under a time limit.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use async_io::Timer;
use futures_lite::{AsyncReadExt, FutureExt, StreamExt};
use rustix::process::{Pid, Signal};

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

/// Runs `command` to its end, with no input and with this process's standard error.
///
/// With `capture`, returns its standard output, which may be at most that many bytes. When `limit` passes or
/// the future is dropped, the program's whole process group is killed.
pub async fn run(
    mut command: Command,
    limit: Duration,
    capture: Option<usize>,
) -> io::Result<(ExitStatus, Vec<u8>)> {
    for name in crate::systemd::PRIVATE_VARIABLES {
        command.env_remove(name);
    }
    command.process_group(0);
    let output = if capture.is_some() { Stdio::piped() } else { Stdio::from(io::stderr()) };
    let mut command = async_process::Command::from(command);
    let mut child = command.stdin(Stdio::null()).stdout(output).stderr(Stdio::inherit()).spawn()?;
    let mut group = KillOnDrop(i32::try_from(child.id()).ok().and_then(Pid::from_raw));
    let finish = async {
        let mut printed = Vec::new();
        if let Some((pipe, max_bytes)) = child.stdout.take().zip(capture)
            && pipe.take(max_bytes as u64 + 1).read_to_end(&mut printed).await? > max_bytes
        {
            return Err(io::Error::new(
                ErrorKind::FileTooLarge,
                format!("it printed over {} KiB", max_bytes / 1024),
            ));
        }
        let status = child.status().await?;
        // The process id may be reused from here on, so it must not be killed.
        group.0 = None;
        Ok((status, printed))
    };
    let timeout = async {
        Timer::after(limit).await;
        Err(io::Error::new(ErrorKind::TimedOut, format!("it did not finish within {} s", limit.as_secs())))
    };
    finish.or(timeout).await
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

/// A child's process group, which is killed on drop.
struct KillOnDrop(Option<Pid>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = rustix::process::kill_process_group(leader, Signal::KILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> io::Result<(ExitStatus, Vec<u8>)> {
        let mut command = Command::new("sh");
        command.args(["-c", script]).env("NOTIFY_SOCKET", "/nowhere");
        async_io::block_on(run(command, limit, Some(16)))
    }

    #[test]
    fn a_program_gets_no_notify_socket_and_is_held_to_its_limits() {
        let long = Duration::from_secs(600);
        assert_eq!(shell("printf %s ${NOTIFY_SOCKET:-none}", long).unwrap().1, b"none");
        assert_eq!(shell("printf %016d 0", long).unwrap().1.len(), 16);
        assert_eq!(shell("printf %017d 0", long).unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert_eq!(shell("sleep 600", Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
