//! Namespaces in which a test may mount, name the host and set limits, with no effect outside.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::process::{self, Output};
use crate::{Device, Process, Scratch, wait};

/// A set of Linux namespaces in which a test runs commands as root. It lasts until dropped.
pub struct Sandbox {
    holder: Process,
    kinds: Vec<&'static str>,
    files: Scratch,
}

const USER_NAMESPACES: &str = "this test needs user namespaces: run it as root, or allow them \
    (sysctl kernel.apparmor_restrict_unprivileged_userns=0, user.max_user_namespaces above 0)";

impl Sandbox {
    /// Its own mounts, host name and inotify limits, on this machine's network.
    pub fn on_this_network() -> Sandbox {
        Sandbox::start(&["--user", "--mount", "--uts"], &["--map-root-user"], USER_NAMESPACES)
    }

    /// As [`Sandbox::on_this_network`], but with its own network, which has only a loopback link that is
    /// down.
    pub fn offline() -> Sandbox {
        Sandbox::start(&["--user", "--mount", "--uts", "--net"], &["--map-root-user"], USER_NAMESPACES)
    }

    /// Its own mounts, and more than one user; see [`Sandbox::launcher_as`].
    pub fn with_users() -> Sandbox {
        if rustix::process::geteuid().is_root() {
            return Sandbox::start(&["--mount"], &[], "this test needs the right to make a mount namespace");
        }
        let remedy = "this test needs a second user: run it as root, or install newuidmap (package uidmap) \
            and util-linux 2.38, and give your account a range in /etc/subuid and /etc/subgid";
        Sandbox::start(&["--user", "--mount"], &["--map-root-user", "--map-auto"], remedy)
    }

    /// The command prefix that runs a program inside the sandbox.
    pub fn launcher(&self) -> Vec<String> {
        let target = format!("--target={}", self.holder.id());
        ["nsenter", &target, "--preserve-credentials"]
            .iter()
            .chain(&self.kinds)
            .map(|&word| word.into())
            .collect()
    }

    /// The command prefix that runs a program inside as user `id`, whose groups are `id` and `group`.
    pub fn launcher_as(&self, id: u32, group: u32) -> Vec<String> {
        let ids = [format!("--reuid={id}"), format!("--regid={id}"), format!("--groups={group}")];
        [self.launcher(), vec!["setpriv".into()], ids.into()].concat()
    }

    /// A new box whose commands run inside.
    pub fn device(&self) -> Device {
        Device { launcher: self.launcher(), ..Device::default() }
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let launcher = self.launcher();
        let mut command = Command::new(&launcher[0]);
        command.args(&launcher[1..]).arg(program.as_ref());
        command
    }

    /// Runs a shell script inside, with `args` as `$1` and so on, and expects it to succeed.
    #[track_caller]
    pub fn sh(&self, script: &str, args: &[&str]) -> Output {
        process::run(self.command("sh").args(["-euc", script, "sh"]).args(args)).success()
    }

    /// Lays a file with `contents` over the existing file `path`.
    pub fn replace_file(&self, path: &str, contents: &str) {
        let file = self.files.write(format!("{:08x}", fastrand::u32(..)), contents);
        crate::scratch::set_mode(&file, 0o644);
        self.sh(r#"mount --bind "$1" "$2""#, &[&file.to_string_lossy(), path]);
    }

    /// Mounts a file system on `directory` that never answers, as an NFS server that has gone does not.
    /// Dropping the result ends the waiting calls with an error.
    pub fn mount_dead(&self, directory: &str) -> Process {
        let script = r#"mkdir -p "$1"; exec 3<>/dev/fuse
            mount -i --no-canonicalize -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead "$1"
            echo mounted >&2; exec sleep 86400"#;
        let server = Process::start(self.command("sh").args(["-euc", script, "sh", directory]));
        server.wait_for_log("mounted");
        server
    }

    /// Lets every user inside reach `directories`, though they lie in a private home directory.
    /// The rest of that home directory disappears from the sandbox.
    pub fn share(&self, directories: &[&Path]) {
        let is_private =
            |path: &&Path| path.metadata().is_ok_and(|found| found.permissions().mode() & 1 == 0);
        let (mut stash, mut homes, mut restore) = (String::new(), Vec::new(), String::new());
        for (number, directory) in directories.iter().enumerate() {
            let Some(home) = directory.ancestors().filter(is_private).last() else { continue };
            let (directory, kept) = (quote(directory), quote(&self.files.join(format!("shared-{number}"))));
            stash += &format!("mkdir {kept}; mount --bind {directory} {kept}\n");
            homes.push(format!("mount -t tmpfs -o mode=755 home {}\n", quote(home)));
            restore += &format!("mkdir -p {directory}; mount --bind {kept} {directory}\n");
        }
        self.sh(&format!("umask 022\n{stash}{}{restore}", homes.concat()), &[]);
    }

    fn start(kinds: &[&'static str], mapping: &[&str], remedy: &str) -> Sandbox {
        let mut unshare = Command::new("unshare");
        unshare.args(kinds).args(mapping).args(["sh", "-c", "echo ready; exec sleep 86400"]);
        let mut holder = Process::start(&mut unshare);
        wait::until("the namespaces", || {
            assert!(holder.is_running(), "{}{remedy}", holder.log());
            holder.stdout().contains("ready")
        });
        Sandbox { holder, kinds: kinds.into(), files: Scratch::new("sandbox") }
    }
}

fn quote(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
