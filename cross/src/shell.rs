//! Runs other programs in the foreground, and turns their failure into an error.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn run(command: &mut Command) -> Result<()> {
    finish(command.stdout(Stdio::inherit())).map(drop)
}

/// Returns what `command` prints.
pub fn read(command: &mut Command) -> Result<String> {
    finish(command.stdout(Stdio::piped()))
}

/// Returns those of the printed lines that are JSON, such as cargo's messages.
pub fn read_json(command: &mut Command) -> Result<Vec<serde_json::Value>> {
    Ok(read(command)?.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

fn finish(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {name}: is it installed?"))?;
    ensure!(output.status.success(), "{name} failed ({}); its messages are above", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
