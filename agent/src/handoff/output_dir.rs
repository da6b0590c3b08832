//! An output directory, in which all files are replaced in one atomic step.
//!
//! As in a Secret volume, each file is a link into `..data`, which is a link to a directory that holds one version
//! of all the files. That directory is called a generation here.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keylet_kube::kubeconfig::write::{self, User};
use keylet_kube::pki::CertifiedKey;
use keylet_kube::secret::Secret;
use keylet_kube::transport::{Endpoint, Trust};
use keylet_platform::account;
use keylet_platform::disk::{self, Disk, RealDisk};

const DATA: &str = "..data";
const GENERATION_PREFIX: &str = "..keylet-";
/// A marker file that exists from before an update until its hook has succeeded, so a restart cannot skip the hook.
const HOOK_DUE: &str = "..hook-due";

/// An output's directory, and how its files are to be written.
#[derive(Clone)]
pub struct OutputDir {
    pub path: PathBuf,
    pub group: Option<u32>,
    pub has_hook: bool,
    /// Whether the certificate is for the API server, so that kubeconfigs make sense.
    pub has_kubeconfigs: bool,
}

/// Removes all that keylet put in `dir`, and nothing else.
pub fn clear(dir: &Path) -> io::Result<()> {
    for name in RealDisk
        .list(dir)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) })?
    {
        let path = dir.join(&name);
        if name.to_string_lossy().starts_with(GENERATION_PREFIX) {
            std::fs::remove_dir_all(path)?;
        } else if name == DATA
            || name == HOOK_DUE
            || path.read_link().is_ok_and(|target| target.starts_with(DATA))
        {
            RealDisk.remove(&path)?;
        }
    }
    Ok(())
}

impl OutputDir {
    /// Writes the files for `pair` and `endpoint`, unless they are up to date. Returns whether the hook is due.
    ///
    /// `keylet` is the path of this program, and `random` names a new generation. The call blocks.
    pub fn publish(
        &self,
        pair: &CertifiedKey,
        endpoint: &Endpoint,
        keylet: &Path,
        random: u64,
    ) -> io::Result<bool> {
        let files = self.contents(pair, endpoint, keylet);
        let is_stale = !self.is_up_to_date(&files);
        if is_stale {
            self.replace_files(&files, random)?;
        }
        Ok(self.has_hook && (is_stale || self.path.join(HOOK_DUE).exists()))
    }

    pub fn hook_done(&self) -> io::Result<()> {
        disk::remove_if_present(&RealDisk, &self.path.join(HOOK_DUE))
    }

    fn contents(
        &self,
        pair: &CertifiedKey,
        endpoint: &Endpoint,
        keylet: &Path,
    ) -> Vec<(&'static str, Secret)> {
        let [certificate, key, ca, kubeconfig] =
            ["tls.crt", "tls.key", "ca.crt", "kubeconfig"].map(|name| self.path.join(name));
        let plugin = User::Plugin {
            command: keylet,
            args: &["credential", "--kubeconfig", &kubeconfig.to_string_lossy()],
        };
        let cas = if let Trust::Roots(bundle) = &endpoint.trust { bundle.to_pem() } else { String::new() };
        let mut files = vec![
            ("tls.crt", Secret::new(pair.chain_pem())),
            ("tls.key", pair.key().to_pem()),
            ("ca.crt", Secret::new(cas)),
            (
                "kubeconfig",
                write::kubeconfig(endpoint, Some(&ca), &User::Files { certificate: &certificate, key: &key }),
            ),
            ("exec.kubeconfig", write::kubeconfig(endpoint, Some(&ca), &plugin)),
        ];
        files.retain(|(name, _)| self.has_kubeconfigs || !name.ends_with("kubeconfig"));
        files
    }

    fn is_up_to_date(&self, files: &[(&str, Secret)]) -> bool {
        files.iter().all(|(name, text)| {
            let (path, bytes) = (self.path.join(name), text.expose().as_bytes());
            let has_permissions = |found: std::fs::Metadata| {
                found.mode() & 0o777 == self.modes().1 && self.group.is_none_or(|group| group == found.gid())
            };
            path.metadata().is_ok_and(has_permissions)
                && RealDisk
                    .read(&path, bytes.len())
                    .is_ok_and(|found| *zeroize::Zeroizing::new(found) == bytes)
        })
    }

    fn replace_files(&self, files: &[(&str, Secret)], random: u64) -> io::Result<()> {
        // Errors that every retry would repeat are checked for first, so that retries write nothing.
        if self.group.is_some_and(|group| !account::may_chown_to_group(group)) {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "keylet's user is not in its group"));
        }
        // Anyone may enter the directory. The mode of the generation inside it is what restricts access.
        disk::ensure_dir(&RealDisk, &self.path, 0o755)?;
        RealDisk.check_writable(&self.path)?;
        if let Some((name, _)) = files
            .iter()
            .find(|(name, _)| self.path.join(name).symlink_metadata().is_ok_and(|found| !found.is_symlink()))
        {
            return Err(io::Error::new(
                ErrorKind::AlreadyExists,
                format!("it has a {name} that keylet did not make"),
            ));
        }
        let before = RealDisk.read_link(&self.path.join(DATA)).ok();
        // The last generation stays, for a reader that has just followed the link.
        for name in RealDisk.list(&self.path)? {
            if name.to_string_lossy().starts_with(GENERATION_PREFIX)
                && before.as_deref() != Some(Path::new(&name))
            {
                std::fs::remove_dir_all(self.path.join(name))?;
            }
        }
        let name = format!("{GENERATION_PREFIX}{random:016x}");
        self.write_generation(&self.path.join(&name), files)?;
        if self.has_hook && !self.path.join(HOOK_DUE).exists() {
            RealDisk.create(&self.path.join(HOOK_DUE), &[], 0o600)?;
        }
        RealDisk.sync_dir(&self.path)?;
        // New links dangle until `..data` exists, so that even the first files appear together.
        for (name, _) in files {
            let (link, target) = (self.path.join(name), Path::new(DATA).join(name));
            if RealDisk.read_link(&link).ok().as_ref() != Some(&target) {
                disk::replace_link(&RealDisk, &target, &link)?;
            }
        }
        disk::replace_link(&RealDisk, Path::new(&name), &self.path.join(DATA))
    }

    fn write_generation(&self, dir: &Path, files: &[(&str, Secret)]) -> io::Result<()> {
        let (dir_mode, file_mode) = self.modes();
        RealDisk.create_dir(dir, dir_mode)?;
        // The group is set before the key is written, so that no other group can ever read the key.
        self.set_group(dir)?;
        for (name, text) in files {
            let path = dir.join(name);
            RealDisk.create(&path, text.expose().as_bytes(), file_mode)?;
            self.set_group(&path)?;
            RealDisk.sync_file(&path)?;
        }
        RealDisk.sync_dir(dir)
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
