//! Child processes that cannot outlive their owner.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::{Scratch, wait};

/// A running program with its output in files. It and its descendants are killed on drop, and also
/// when this process ends without dropping it. During a panic, the end of its log is printed.
pub struct Process {
    name: String,
    child: Child,
    /// Leads the child's process group, and kills that group when its standard input closes.
    sentinel: Child,
    logs: Scratch,
}

/// The exit code and output of a finished program.
pub struct Output {
    /// `None` after death by a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` to its end, within the default timeout.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    Process::start(command).finish()
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Process> {
        let name = command.get_program().to_string_lossy().into_owned();
        let logs = Scratch::new("log");
        let sentinel = Command::new("sh")
            .args(["-c", "read _; kill -s KILL 0"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start sh")?;
        let child = command
            .process_group(sentinel.id() as i32)
            .stdin(Stdio::null())
            .stdout(File::create(logs.join("stdout"))?)
            .stderr(File::create(logs.join("stderr"))?)
            .spawn()
            .with_context(|| format!("cannot start {name}: is it installed?"))?;
        Ok(Process { name, child, sentinel, logs })
    }

    /// As [`Process::spawn`], but panics.
    #[track_caller]
    pub fn start(command: &mut Command) -> Process {
        Process::spawn(command).unwrap_or_else(|error| panic!("{error:#}"))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        self.read("stderr")
    }

    pub fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().map(|line| line.chars().take(400).collect::<String>()).collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait::until(&format!("{} to log {text:?}", self.name), || self.log().contains(text));
    }

    pub fn is_running(&mut self) -> bool {
        self.exit_status().is_none()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has already ended", self.name);
        kill_process(Pid::from_child(&self.child), signal).expect("signal a child");
    }

    /// Waits for the program to end by itself.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let status = wait::some(&format!("{} to end", self.name), || self.exit_status());
        Output { code: status.code(), stdout: self.stdout(), stderr: self.log() }
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(mut self) -> Output {
        self.signal(Signal::TERM);
        self.finish()
    }

    /// A number from `/proc/PID/status`, such as `VmHWM` (in kB).
    pub fn proc_status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).expect("a live process");
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        line.and_then(|line| line.split_whitespace().next()?.parse().ok()).expect("a numeric field")
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("ask after a child")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.join(name)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- end of the log of {}\n{}", self.name, self.log_tail());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        // Waiting closes the sentinel's input first.
        let _ = self.sentinel.wait();
    }
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    #[track_caller]
    pub fn success(self) -> Output {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        assert!(self.code == Some(code), "expected exit code {code}, got {self}");
        self
    }

    /// Asserts that each of `words` was printed on either stream, in any case.
    #[track_caller]
    pub fn mentions(self, words: &[&str]) -> Output {
        let text = format!("{}{}", self.stdout, self.stderr).to_lowercase();
        for word in words {
            assert!(text.contains(&word.to_lowercase()), "expected {word:?} in {self}");
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("not JSON ({error}): {self}"))
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "exit code {:?}\n--- stdout\n{}--- stderr\n{}", self.code, self.stdout, self.stderr)
    }
}
