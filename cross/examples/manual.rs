//! Writes keylet's man pages and shell completions below the given directory, laid out as /usr/share.
//! It is a program apart so that `cargo xtask` itself builds without the agent.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: manual DIRECTORY")?);

    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(keylet::cli::command(), &pages)?;

    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "keylet"),
        (Shell::Fish, "fish/vendor_completions.d", "keylet.fish"),
        (Shell::Zsh, "zsh/vendor-completions", "_keylet"),
    ] {
        let directory = share.join(directory);
        fs::create_dir_all(&directory)?;
        let mut file = File::create(directory.join(name))?;
        clap_complete::generate(shell, &mut keylet::cli::command(), "keylet", &mut file);
    }
    Ok(())
}
