//! Temporary directories that go away however the process ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A temporary directory that other users may enter, removed on drop.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(label: &str) -> Scratch {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let path = ROOT.0.join(format!("{label}-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        create_open_directory(&path);
        Scratch(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// Replaces the file `name` in one step, creating the directories above it.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().expect("a parent")).expect("create a scratch directory");
        let staged = path.with_extension("staged");
        fs::write(&staged, contents).expect("write a scratch file");
        fs::rename(&staged, &path).expect("rename a scratch file");
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What stays behind here goes with the root.
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).expect("change a file's mode");
}

/// The parent of every scratch directory, and a shell that removes it once this process has gone
/// and its pipe closes. That covers statics, Ctrl-C and SIGKILL, none of which run destructors.
static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    let path = std::env::temp_dir().join(format!("keylet-{:08x}", fastrand::u32(..)));
    create_open_directory(&path);
    let janitor = Command::new("sh")
        .args(["-c", r#"read _; rm -rf "$0" || { sleep 2; chmod -R u+rwX "$0"; rm -rf "$0"; }"#])
        .arg(&path)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    (path, janitor.expect("start sh"))
});

fn create_open_directory(path: &Path) {
    fs::create_dir(path).unwrap_or_else(|error| panic!("cannot create {}: {error}", path.display()));
    set_mode(path, 0o755);
}
