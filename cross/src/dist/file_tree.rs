//! Holds the files of a package in memory, and archives them. Nothing of the building machine gets in: no
//! owner, umask, directory order or time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};

/// The files of a package, by their path in it.
#[derive(Clone, Default)]
pub struct FileTree {
    files: BTreeMap<PathBuf, File>,
}

#[derive(Clone)]
struct File {
    mode: u32,
    contents: Vec<u8>,
}

impl FileTree {
    pub fn add(&mut self, path: impl Into<PathBuf>, contents: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), File { mode: 0o644, contents: contents.into() });
    }

    pub fn add_program(&mut self, path: impl Into<PathBuf>, contents: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), File { mode: 0o755, contents: contents.into() });
    }

    /// Adds all that lies below `source`, at `at`.
    pub fn add_directory(&mut self, at: impl AsRef<Path>, source: &Path) -> Result<()> {
        for entry in fs::read_dir(source).with_context(|| format!("cannot list {}", source.display()))? {
            let entry = entry?;
            let path = at.as_ref().join(entry.file_name());
            if entry.file_type()?.is_dir() {
                self.add_directory(path, &entry.path())?;
            } else {
                self.add(path, read(&entry.path())?);
            }
        }
        Ok(())
    }

    /// Each file's path and contents, in the order of the paths.
    pub fn iter(&self) -> impl Iterator<Item = (&Path, &[u8])> {
        self.files.iter().map(|(path, file)| (path.as_path(), file.contents.as_slice()))
    }

    pub fn extend(&mut self, other: FileTree) {
        self.files.extend(other.files);
    }

    /// As dpkg counts it: each file rounded up, and one for each directory.
    pub fn installed_kib(&self) -> usize {
        self.files.values().map(|file| file.contents.len().div_ceil(1024)).sum::<usize>()
            + self.directories().len()
    }

    /// A gzipped tar with everything below the directory `top`, dated `epoch`.
    pub fn tar_gz(&self, top: &str, epoch: u64) -> Result<Vec<u8>> {
        Ok(gzip(&self.tar(top, epoch)?)?)
    }

    /// The same tar, not compressed.
    pub fn tar(&self, top: &str, epoch: u64) -> Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        let mut append = |path: &Path, kind, mode, contents: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(epoch);
            header.set_size(contents.len() as u64);
            archive.append_data(&mut header, Path::new(top).join(path), contents)
        };
        for directory in self.directories() {
            append(&directory.join(""), tar::EntryType::Directory, 0o755, &[])?;
        }
        for (path, file) in &self.files {
            append(path, tar::EntryType::Regular, file.mode, &file.contents)?;
        }
        Ok(archive.into_inner()?)
    }

    fn directories(&self) -> BTreeSet<&Path> {
        self.files.keys().flat_map(|path| path.ancestors().skip(1)).collect()
    }
}

pub fn gzip(contents: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(contents)?;
    encoder.finish()
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}
