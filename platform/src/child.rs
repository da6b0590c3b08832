//! Running other programs, such as hooks: under a time limit, and as the first victims of a lack of memory.
//!
//! A program's OOM score must be raised between `fork` and `exec`, where safe Rust can run no code. So the program
//! is started through this binary, which raises its own score and then becomes the program. That also keeps an
//! `exec` from a dead mount out of the calling process.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_io::{Async, Timer};
use futures_lite::{AsyncReadExt, FutureExt, StreamExt};
use rustix::process::{Pid, Signal};

use crate::reserve::{self, Priority};

/// The `argv[0]` by which this binary knows that it is to become the program in its arguments.
const LAUNCHER: &str = "keylet-exec";

/// Whether this binary calls [`launch_if_asked`]. A test binary does not.
static IS_LAUNCHER: AtomicBool = AtomicBool::new(false);

/// A child that has not been waited for. Its whole process group is killed on drop.
struct Running(Option<Child>);

/// Call this first in `main`. In a process that [`run`] has started, it does not return.
pub fn launch_if_asked() {
    let mut arguments = std::env::args_os();
    if arguments.next().is_none_or(|name| name != LAUNCHER) {
        return IS_LAUNCHER.store(true, Relaxed);
    }
    // The program can run without it.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // Standard input is the pipe on which the parent learns why `exec` failed.
    let parent = io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let error =
        Command::new(arguments.next().unwrap_or_default()).args(arguments).stdin(Stdio::null()).exec();
    let _ = parent.and_then(|mut parent| parent.write(&error.raw_os_error().unwrap_or(0).to_ne_bytes()));
    std::process::exit(127)
}

/// Runs `command` to its end, with no input and with this process's standard error.
///
/// With `capture`, returns its standard output, which may be at most that many bytes. When `limit` passes or
/// the future is dropped, the program's whole process group is killed.
pub async fn run(
    command: Command,
    priority: Priority,
    limit: Duration,
    capture: Option<usize>,
) -> io::Result<(ExitStatus, Vec<u8>)> {
    reserve::check_descriptors(priority)?;
    let mut exits = async_signal::Signals::new([async_signal::Signal::Child])?;
    let (mut child, mut exec_error) = spawn(command, capture.is_some())?;
    let (stdout, mut running) = (child.stdout.take(), Running(Some(child)));
    let finish = async {
        let mut printed = Vec::new();
        if let Some((pipe, max_bytes)) = stdout.zip(capture)
            && Async::new(pipe)?.take(max_bytes as u64 + 1).read_to_end(&mut printed).await? > max_bytes
        {
            let cause = format!("it printed over {} KiB", max_bytes / 1024);
            return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
        }
        let status = loop {
            match running.try_wait()? {
                Some(status) => break status,
                None => drop(exits.next().await),
            }
        };
        let mut code = [0; 4];
        match exec_error.read_exact(&mut code) {
            Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code))),
            Err(_) => Ok((status, printed)),
        }
    };
    let timeout = async {
        Timer::after(limit).await;
        Err(io::Error::new(ErrorKind::TimedOut, format!("it did not finish within {} s", limit.as_secs())))
    };
    finish.or(timeout).await
}

/// Starts `command`. Once the child has ended, the pipe holds the error of its `exec`, or nothing.
fn spawn(mut command: Command, captures: bool) -> io::Result<(Child, PipeReader)> {
    let start = |command: &mut Command, stdin: Stdio| {
        for name in crate::systemd::PRIVATE_VARIABLES {
            command.env_remove(name);
        }
        let stdout = if captures { Stdio::piped() } else { Stdio::from(io::stderr()) };
        command.process_group(0).stdin(stdin).stdout(stdout).spawn()
    };
    let (exec_error, writer) = io::pipe()?;
    let mut launcher = Command::new("/proc/self/exe");
    launcher.arg0(LAUNCHER).arg(command.get_program()).args(command.get_args());
    launcher.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let launched = IS_LAUNCHER.load(Relaxed).then(|| start(&mut launcher, writer.into()).ok()).flatten();
    // Without /proc there is no launcher, and no score to raise.
    Ok((launched.map_or_else(|| start(&mut command, Stdio::null()), Ok)?, exec_error))
}

impl Running {
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        let status = self.0.as_mut().map_or(Ok(None), Child::try_wait)?;
        // The process id may be reused from here on, so it must not be killed.
        self.0.take_if(|_| status.is_some());
        Ok(status)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(mut child) = self.0.take() else { return };
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
        // A process that is stuck in the kernel does not die at once. Without a thread it stays a zombie.
        let _ = crate::thread::start(Box::new(move || drop(child.wait())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> io::Result<(ExitStatus, Vec<u8>)> {
        let mut command = Command::new("sh");
        command.args(["-c", script]).env("NOTIFY_SOCKET", "/nowhere");
        async_io::block_on(run(command, Priority::Task, limit, Some(16)))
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
