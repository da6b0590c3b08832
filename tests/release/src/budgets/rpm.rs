//! Tests the RPM packages, installed by the real rpm in private roots.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use keylet_tests::{ControlPlane, Sandbox, Scratch, process, scratch};

use super::{Release, manual};
use crate::runner::step;

const NODE: &str = "x86-64-rpm";
const ENABLED: &str = "etc/systemd/system/multi-user.target.wants/keylet.service";
const IDENTITY: &str = "var/lib/keylet/pki/kubelet-client-current.pem";

/// Stands in for a running systemd: it notes each request to one, and leaves the rest to the real systemctl.
const SYSTEMCTL: &str = r#"#!/bin/sh
case $1 in
--*) SYSTEMD_OFFLINE=1 exec /bin/systemctl.real "$@" ;;
*) echo "$*" >>/requests ;;
esac
"#;

/// A directory that rpm installs into, with a mount namespace in which the test is root.
struct Root<'a> {
    path: PathBuf,
    rpm_program: &'a Path,
    sandbox: Sandbox,
    _directory: Scratch,
}

impl Root<'_> {
    fn empty(release: &Release) -> Root<'_> {
        let directory = Scratch::new("rpm");
        let path = directory.join("root");
        fs::create_dir(&path).expect("a writable directory");
        Root {
            path,
            rpm_program: &release.rpm_program,
            sandbox: Sandbox::with_users(),
            _directory: directory,
        }
    }

    /// A root with a shell and systemd's programs, which the scriptlets need. rpm's database is empty.
    fn with_systemd(release: &Release) -> Root<'_> {
        let root = Root::empty(release);
        process::run(Command::new("cp").arg("-a").arg(release.amd64_root.join(".")).arg(&root.path))
            .success();
        let mount = r#"cd "$1"; mount --rbind /proc proc; touch dev/null; mount --bind /dev/null dev/null"#;
        root.sandbox.sh(mount, &[&root.path.to_string_lossy()]);
        root.sh("busybox mkdir -p /usr/local/bin /run/systemd/system; busybox --install -s /usr/local/bin
            mv /bin/systemctl /bin/systemctl.real
            echo 'disable *' >/lib/systemd/system-preset/99-as-on-fedora.preset");
        fs::write(root.path.join("bin/systemctl"), SYSTEMCTL).expect("a writable root");
        scratch::set_mode(&root.path.join("bin/systemctl"), 0o755);
        root
    }

    /// Runs rpm, and returns what it prints. A scriptlet that fails is only a warning to rpm, but not here.
    #[track_caller]
    fn rpm(&self, arguments: &str, package: impl AsRef<Path>) -> String {
        let mut rpm = self.sandbox.command(self.rpm_program);
        rpm.arg("--root").arg(&self.path).arg("--dbpath=/var/lib/rpm").args(arguments.split(' '));
        let output = process::run(rpm.arg(package.as_ref())).success();
        assert!(!output.stderr.contains("scriptlet"), "{}", output.stderr);
        output.stdout
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let enter = r#"exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin \
            chroot "$1" /bin/sh -ec "$2""#;
        self.sandbox.sh(enter, &[&self.path.to_string_lossy(), script]).stdout
    }

    /// What the scriptlets have asked of systemd since the last call.
    fn requests(&self) -> String {
        self.sh("cat /requests; rm /requests")
    }
}

impl Drop for Root<'_> {
    /// Lets an ordinary user remove the root.
    fn drop(&mut self) {
        let _ = self.sandbox.command("chown").args(["-Rf", "0:0"]).arg(self.path.join("var")).status();
    }
}

pub fn run(release: &Release, plane: &ControlPlane) {
    let binaries = &release.full_build;
    step("x86_64_rpm_installs_into_an_empty_root", || {
        installs_into_an_empty_root(release, &release.x86_64_rpm, "x86_64", &binaries.x86_64)
    });
    if let Some(binary) = &binaries.aarch64 {
        step("aarch64_rpm_installs_into_an_empty_root", || {
            installs_into_an_empty_root(release, &release.aarch64_rpm, "aarch64", binary)
        });
    }
    let root = Root::with_systemd(release);
    step("rpm_sets_up_the_service_and_joins", || sets_up_the_service_and_joins(&root, release, plane));
    step("rpm_upgrade_keeps_what_the_operator_set", || upgrade_keeps_what_the_operator_set(&root, release));
    step("rpm_removal_keeps_the_identity", || removal_keeps_the_identity(&root, plane));
}

/// An empty root has no shell, so the scriptlets are left to the later steps.
fn installs_into_an_empty_root(release: &Release, package: &Path, architecture: &str, binary: &Path) {
    let root = Root::empty(release);
    root.rpm("--install --nodeps --noscripts --ignorearch", package);
    assert_eq!(root.rpm("--query --queryformat=%{ARCH}", "keylet"), architecture);
    assert_eq!(root.rpm("--verify --nodeps", "keylet"), "");
    let installed = root.path.join("usr/bin/keylet");
    assert!(fs::read(installed).expect("a binary") == fs::read(binary).expect("a release binary"));
    manual::assert_installed(&root.path);

    // The flags c and n are config(noreplace).
    let files = root.rpm("--query --queryformat=[%{FILENAMES}:%{FILEFLAGS:fflags}\n]", "keylet");
    assert!(files.lines().any(|line| line == "/etc/keylet/config.yaml:cn"), "{files}");

    root.rpm("--erase --noscripts", "keylet");
    assert_eq!(
        process::run(Command::new("find").arg(&root.path).args(["-name", "*keylet*"])).success().stdout,
        ""
    );
}

fn sets_up_the_service_and_joins(root: &Root, release: &Release, plane: &ControlPlane) {
    root.rpm("--install --nodeps", &release.x86_64_rpm);
    assert!(root.path.join(ENABLED).is_symlink());
    assert_eq!(root.requests(), "daemon-reload\nstart keylet.service\n");
    assert_eq!(root.sh("stat -c %U /var/lib/keylet"), "keylet\n");

    let join = crate::join_arguments(plane, &plane.endpoint());
    root.sh(&format!("keylet config check; keylet {join} --node-name {NODE}; keylet rotate"));
    assert_eq!(root.sh("find /var/lib/keylet ! -user keylet"), "");
}

/// rpm takes the same path through the scriptlets for the same version as for a newer one.
fn upgrade_keeps_what_the_operator_set(root: &Root, release: &Release) {
    root.sh(&format!("echo 'checkIn: 1h' >/etc/keylet/config.yaml; rm /{ENABLED}"));
    root.rpm("--reinstall --nodeps", &release.x86_64_rpm);
    assert_eq!(root.requests(), "daemon-reload\ntry-restart keylet.service keylet-controller.service\n");
    assert!(!root.path.join(ENABLED).is_symlink(), "the service is enabled again");
    assert_eq!(root.sh("cat /etc/keylet/config.yaml"), "checkIn: 1h\n");
}

fn removal_keeps_the_identity(root: &Root, plane: &ControlPlane) {
    root.sh("systemctl --quiet enable keylet");
    root.rpm("--erase", "keylet");
    let units = "keylet-bootstrap.path keylet-controller.service keylet-wait.service keylet.service";
    assert_eq!(root.requests(), format!("stop {units}\ndaemon-reload\n"));
    assert_eq!(root.sh("find /usr /etc/systemd -name '*keylet*'"), "");
    assert_eq!(root.sh("cat /etc/keylet/config.yaml.rpmsave"), "checkIn: 1h\n");
    crate::assert_accepted(plane, &root.sh(&format!("cat /{IDENTITY}")), NODE);
}
