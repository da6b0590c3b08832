//! Earlier releases of keylet, built from this repository's history for the compatibility tests.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::keylet::{cargo, executable_of, workspace};
use super::{cached, run};

/// A release of keylet that the present build must stay compatible with.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub version: &'static str,
    commit: &'static str,
}

/// The releases that the compatibility tests run, oldest first. Add a row for each new release.
pub const RELEASES: &[Release] =
    &[Release { version: "0.1.0", commit: "f288d601d328ae4d7ce484062b60eee68a64518d" }];

/// Overrides of the release profile that make it quick to compile. They do not change behaviour.
const QUICK_PROFILE: [&str; 3] =
    ["profile.release.opt-level=0", "profile.release.lto='off'", "profile.release.codegen-units=16"];

impl Release {
    /// The path of this release's binary in the cache. The first call builds it.
    pub fn binary(&self) -> Result<PathBuf> {
        let name = format!("keylet-{}-{}", self.version, &self.commit[..7]);
        let directory = cached(&name, |directory| self.build(directory))
            .with_context(|| format!("cannot build keylet {}", self.version))?;
        Ok(directory.join("keylet"))
    }

    /// The text that a file of the repository had in this release.
    pub fn file(&self, path: &str) -> Result<String> {
        self.require_commit()?;
        let output = git().args(["show", &format!("{}:{path}", self.commit)]).output()?;
        ensure!(output.status.success(), "keylet {} has no file {path}", self.version);
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Creates `directory` and leaves the binary in it, and nothing else.
    fn build(&self, directory: &Path) -> Result<()> {
        self.require_commit()?;
        let source = directory.join("source");
        fs::create_dir_all(&source)?;
        let archive = source.join("source.tar");
        run(git().args(["archive", "--output"]).arg(&archive).arg(self.commit))?;
        run(Command::new("tar").arg("-xf").arg(&archive).current_dir(&source))?;

        let mut build = cargo();
        build.current_dir(&source).args(["build", "--quiet", "--locked", "--release", "--package=keylet"]);
        build.args(QUICK_PROFILE.iter().flat_map(|setting| ["--config", setting]));
        // Cargo names a member's artefacts after its path within the workspace. In the checkout's target
        // directory, the release's crates and binary would therefore overwrite those of the present build.
        build.arg("--target-dir").arg(source.join("target"));
        fs::rename(executable_of(&mut build)?, directory.join("keylet"))?;
        Ok(fs::remove_dir_all(source)?)
    }

    fn require_commit(&self) -> Result<()> {
        let Release { version, commit } = self;
        let mut lookup = git();
        lookup.args(["cat-file", "-e", &format!("{commit}^{{commit}}")]).stderr(Stdio::null());
        ensure!(
            lookup.status().context("cannot run git; install it")?.success(),
            "this checkout's history lacks commit {commit}, which is keylet {version}; \
             run `git fetch --unshallow` in a shallow clone, or else test in a full clone"
        );
        Ok(())
    }
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(workspace());
    git
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scratch;

    #[test]
    fn a_commit_that_the_clone_lacks_is_reported_with_the_remedy() {
        let missing = Release { version: "0.0.0", commit: "0123456789012345678901234567890123456789" };
        let error = missing.build(&Scratch::new("cache").join("keylet")).unwrap_err();
        assert!(error.to_string().contains("git fetch --unshallow"), "{error}");
    }
}
