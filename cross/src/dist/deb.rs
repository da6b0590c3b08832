//! Debian packages, made without dpkg so that any Linux machine makes the same bytes.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;

use super::VERSION;
use super::file_tree::{FileTree, gzip, read, read_text};

/// Debian's format demands an address. The project has none, and says so with the reserved name `.invalid`.
const MAINTAINER: &str = "The keylet project <nobody@keylet.invalid>";

/// `sources` holds the maintainer scripts, and the files that only a Debian package has.
pub fn package(files: &FileTree, sources: &Path, architecture: &str, epoch: u64) -> Result<Vec<u8>> {
    let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(epoch)).replace("GMT", "+0000");
    let template = |name| -> Result<String> {
        let text = read_text(&sources.join(name))?;
        Ok(text.replace("@VERSION@", VERSION).replace("@MAINTAINER@", MAINTAINER).replace("@DATE@", &date))
    };
    let mut files = files.clone();
    files.add("usr/share/doc/keylet/changelog.gz", gzip(template("changelog")?.as_bytes())?);
    files.add("usr/share/doc/keylet/copyright", read(&sources.join("copyright"))?);
    files.add("usr/share/lintian/overrides/keylet", read(&sources.join("lintian-overrides"))?);

    let fields = template("control")?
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
