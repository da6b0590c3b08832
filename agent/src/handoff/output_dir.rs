//! A directory in which all files are replaced in one atomic step. Outputs and volumes are such directories.
//!
//! As in a Secret volume, each file is a link into `..data`, which is a link to a directory that holds one version
//! of all the files. That directory is called a generation here. Every call blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keylet_kube::problem::{Problem, Reason};
use keylet_platform::account;
use keylet_platform::disk::{self, Disk, RealDisk};

use super::hook::Hook;
use crate::settings::Output;

const DATA: &str = "..data";
const GENERATION_PREFIX: &str = "..keylet-";
const HOOK_DUE: &str = "..hook-due";

/// The directory of an entry, and how its files are to be written.
#[derive(Clone)]
pub struct OutputDir {
    path: PathBuf,
    group: Option<u32>,
    has_hook: bool,
}

/// A new version of all the files, which no reader sees before it is committed.
pub struct Generation {
    dir: OutputDir,
    name: String,
}

/// Removes all that keylet put in `dir`, and nothing else.
pub fn clear(dir: &Path) -> io::Result<()> {
    for name in RealDisk
        .list(dir)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) })?
    {
        let path = dir.join(&name);
        if name.to_string_lossy().starts_with(GENERATION_PREFIX) {
            fs::remove_dir_all(path)?;
        } else if name == DATA || name == HOOK_DUE || is_file_link(&path) {
            RealDisk.remove(&path)?;
        }
    }
    Ok(())
}

/// The `onChange` hook of `output`.
pub fn hook(output: &Output) -> Hook {
    let (command, path) = (output.on_change.clone(), output.dir.clone());
    Hook { command, variable: "KEYLET_OUTPUT_DIR", marker: path.join(HOOK_DUE), path }
}

/// The problem of an `output` that cannot be written.
pub fn cannot_write(output: &Output, cause: &io::Error) -> Problem {
    Problem::new(
        Reason::OutputFailed,
        format_args!("cannot write the output {}: {cause}", output.dir.display()),
        "keylet's user must be able to write there and be in the output's group: under systemd, use \
         the drop-in /usr/share/doc/keylet/examples/outputs.conf",
    )
}

impl OutputDir {
    pub fn of(output: &Output) -> io::Result<Self> {
        let find = |name: &String| {
            account::group_id(name).ok_or_else(|| io::Error::other(format!("there is no group `{name}`")))
        };
        let group = output.group.as_ref().map(find).transpose()?;
        Ok(Self { path: output.dir.clone(), group, has_hook: !output.on_change.is_empty() })
    }

    /// The path of a file in the present generation.
    pub fn current(&self, name: &str) -> PathBuf {
        self.path.join(DATA).join(name)
    }

    /// Whether `file` can be read by the entry's group, and by no other.
    pub fn has_right_permissions(&self, file: &Path) -> bool {
        file.metadata().is_ok_and(|found| {
            found.mode() & 0o777 == self.modes().1 && self.group.is_none_or(|group| group == found.gid())
        })
    }

    /// How many of keylet's files a reader finds in the directory.
    pub fn count_files(&self) -> io::Result<usize> {
        let paths = RealDisk.list(&self.path)?.into_iter().map(|name| self.path.join(name));
        Ok(paths.filter(|path| is_file_link(path) && path.exists()).count())
    }

    /// Whether the hook has yet to succeed for the present generation.
    pub fn is_hook_due(&self) -> bool {
        self.has_hook && self.path.join(HOOK_DUE).exists()
    }

    /// Makes the directory, and fails for what would keep these files from being written. A retry then writes nothing.
    pub fn check(&self, names: &[&str]) -> io::Result<()> {
        if self.group.is_some_and(|group| !account::may_chown_to_group(group)) {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "keylet's user is not in its group"));
        }
        // Anyone may enter the directory. The mode of the generation inside it is what restricts access.
        disk::ensure_dir(&RealDisk, &self.path, 0o755)?;
        RealDisk.check_writable(&self.path)?;
        match names
            .iter()
            .find(|name| self.path.join(name).symlink_metadata().is_ok_and(|it| !it.is_symlink()))
        {
            Some(name) => Err(io::Error::new(
                ErrorKind::AlreadyExists,
                format!("it has a {name} that keylet did not make"),
            )),
            None => Ok(()),
        }
    }

    /// Starts a generation, whose name `random` makes. The present one stays, for a reader that has just followed the link.
    pub fn begin(&self, random: u64) -> io::Result<Generation> {
        self.remove_leftovers()?;
        let name = format!("{GENERATION_PREFIX}{random:016x}");
        let path = self.path.join(&name);
        RealDisk.create_dir(&path, self.modes().0)?;
        // The group is set before a key is written, so that no other group can ever read the key.
        self.set_group(&path)?;
        Ok(Generation { dir: self.clone(), name })
    }

    /// Removes every generation but the present one, and the links to files that it does not have.
    pub fn remove_leftovers(&self) -> io::Result<()> {
        let present = RealDisk.read_link(&self.path.join(DATA)).ok();
        for name in RealDisk.list(&self.path)? {
            let path = self.path.join(&name);
            if name.to_string_lossy().starts_with(GENERATION_PREFIX)
                && present.as_deref() != Some(Path::new(&name))
            {
                fs::remove_dir_all(path)?;
            } else if is_file_link(&path) && path.try_exists().is_ok_and(|exists| !exists) {
                RealDisk.remove(&path)?;
            }
        }
        Ok(())
    }

    /// Without a group `lchown` is not called, because the packaged systemd unit forbids that system call.
    fn set_group(&self, path: &Path) -> io::Result<()> {
        self.group.map_or(Ok(()), |group| std::os::unix::fs::lchown(path, None, Some(group)))
    }

    /// The modes of a generation's directory and of its files.
    fn modes(&self) -> (u32, u32) {
        if self.group.is_some() { (0o750, 0o640) } else { (0o700, 0o600) }
    }
}

impl Generation {
    /// Makes an empty file. The caller syncs it.
    pub fn create(&self, name: &str) -> io::Result<File> {
        let path = self.dir.path.join(&self.name).join(name);
        RealDisk.create(&path, &[], self.dir.modes().1)?;
        self.dir.set_group(&path)?;
        File::options().write(true).open(path)
    }

    /// Makes this the present generation, with a link for each of `names`, and the hook due.
    pub fn commit(self, names: &[&str]) -> io::Result<()> {
        let dir = &self.dir.path;
        RealDisk.sync_dir(&dir.join(&self.name))?;
        if self.dir.has_hook && !self.dir.is_hook_due() {
            RealDisk.create(&dir.join(HOOK_DUE), &[], 0o600)?;
        }
        // New links dangle until `..data` changes, so that all the files appear together.
        for name in names {
            let (link, target) = (dir.join(name), Path::new(DATA).join(name));
            if RealDisk.read_link(&link).ok().as_ref() != Some(&target) {
                disk::remove_if_present(&RealDisk, &link)?;
                RealDisk.symlink(&target, &link)?;
            }
        }
        RealDisk.sync_dir(dir)?;
        disk::replace_link(&RealDisk, Path::new(&self.name), &dir.join(DATA))
    }
}

fn is_file_link(path: &Path) -> bool {
    path.read_link().is_ok_and(|target| target.starts_with(DATA))
}
