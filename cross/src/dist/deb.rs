//! Debian packages, made without dpkg so that any Linux machine makes the same bytes.

use std::path::Path;

use anyhow::Result;

use super::VERSION;
use super::file_tree::{FileTree, read, read_text};

/// `sources` holds the control file's template and the maintainer scripts.
pub fn package(files: &FileTree, sources: &Path, architecture: &str, epoch: u64) -> Result<Vec<u8>> {
    let fields = read_text(&sources.join("control"))?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@INSTALLED_KIB@", &files.installed_kib().to_string());
    let mut control = FileTree::default();
    control.add("control", fields);
    control.add("conffiles", read(&sources.join("conffiles"))?);
    for script in ["postinst", "prerm", "postrm"] {
        control.add_program(script, read(&sources.join(script))?);
    }

    let mut archive = ar::Builder::new(Vec::new());
    for (name, contents) in [
        ("debian-binary", b"2.0\n".to_vec()),
        ("control.tar.gz", control.tar_gz(".", epoch)?),
        ("data.tar.gz", files.tar_gz(".", epoch)?),
    ] {
        let mut header = ar::Header::new(name.into(), contents.len() as u64);
        header.set_mode(0o100644);
        header.set_mtime(epoch);
        archive.append(&header, contents.as_slice())?;
    }
    Ok(archive.into_inner()?)
}
