//! Builds the kernel, initramfs and disks that a QEMU guest boots from.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use keylet_release_tests::{Architecture, Image};
use keylet_tests::{Scratch, scratch, tools};

use crate::shell;

/// Below the kernel's module directory, each after those that it needs.
const MODULES: [&str; 12] = [
    "drivers/virtio/virtio_mmio",
    "drivers/block/virtio_blk",
    "drivers/char/virtio_console",
    "drivers/char/hw_random/virtio-rng",
    "net/core/failover",
    "drivers/net/net_failover",
    "drivers/net/virtio_net",
    "crypto/crc32c_generic",
    "lib/crc16",
    "fs/jbd2/jbd2",
    "fs/mbcache",
    "fs/ext4/ext4",
];

/// Those that a scenario loads by hand. A kernel may have the first built in.
const TPM_MODULES: [&str; 2] = ["tpm", "tpm_vtpm_proxy"];

/// A Debian guest with the files and directories of `packages` waiting in /packages under the given names.
pub fn image(architecture: Architecture, packages: &[(&str, PathBuf)]) -> Result<Image> {
    let (base, boot) = (super::root(architecture.name())?, kernel(architecture)?);
    let image = Image { architecture, directory: Scratch::new("image") };
    fs::copy(boot.join("vmlinuz"), image.kernel())?;

    let initramfs = Scratch::new("initramfs");
    copy_tree(&boot.join("modules"), &initramfs.join("modules"))?;
    fs::copy(base.join("bin/busybox"), initramfs.join("busybox"))?;
    scratch::set_mode(&initramfs.write("init", include_str!("../../guest/initramfs.sh")), 0o755);
    let mut pack = Command::new("sh");
    pack.args(["-c", "find . | cpio --quiet --create --format=newc --owner=0:0"])
        .current_dir(initramfs.path());
    let packed = pack.stdout(File::create(image.initramfs())?).status()?;
    anyhow::ensure!(packed.success(), "cpio failed ({packed})");

    let tree = Scratch::new("root");
    copy_tree(&base, &tree.join("root"))?;
    scratch::set_mode(&tree.write("root/sbin/guest-init", include_str!("../../guest/init.sh")), 0o755);
    tree.write("root/packages/prepare.sh", include_str!("../../guest/prepare.sh"));
    tree.write("root/packages/tpm-bridge.pl", include_str!("../../guest/tpm-bridge.pl"));
    copy_tree(&boot.join("tpm"), &tree.join("root/packages/tpm"))?;
    for (name, path) in packages {
        copy_tree(path, &tree.join("root/packages").join(name))
            .with_context(|| format!("cannot read {}: run cargo xtask dist", path.display()))?;
    }
    make_disk(&image.root_disk(), "200M", Some(&tree.join("root")))?;
    make_disk(&image.data_disk(), "16M", None)?;
    Ok(image)
}

/// A cached directory with `vmlinuz`, `tpm/`, and `modules/`, whose names sort in loading order.
pub fn kernel(architecture: Architecture) -> Result<PathBuf> {
    let flavour = match architecture {
        Architecture::Arm64 => "arm64",
        Architecture::Armhf => "armmp",
    };
    // The kernel's package insists on some initramfs tool, and this one brings the least along.
    super::unpacked(architecture.name(), &format!("tiny-initramfs,linux-image-{flavour}"), |root| {
        let whole = root.with_file_name("whole");
        fs::rename(root, &whole)?;
        let release = fs::read_dir(whole.join("lib/modules"))?.next().context("no kernel was unpacked")??;
        fs::create_dir_all(root.join("modules"))?;
        fs::rename(
            whole.join(format!("boot/vmlinuz-{}", release.file_name().display())),
            root.join("vmlinuz"),
        )?;
        for (position, module) in MODULES.iter().enumerate() {
            let source = release.path().join(format!("kernel/{module}.ko"));
            fs::rename(source, root.join(format!("modules/{position:02}.ko")))
                .with_context(|| format!("Debian's kernel has no module {module}"))?;
        }
        fs::create_dir(root.join("tpm"))?;
        for module in TPM_MODULES {
            let source = release.path().join(format!("kernel/drivers/char/tpm/{module}.ko"));
            if source.exists() {
                fs::rename(source, root.join(format!("tpm/{module}.ko")))?;
            }
        }
        Ok(fs::remove_dir_all(whole)?)
    })
}

fn copy_tree(source: &Path, target: &Path) -> Result<()> {
    shell::run(Command::new("cp").arg("-a").arg(source).arg(target))
}

fn make_disk(path: &Path, size: &str, contents: Option<&Path>) -> Result<()> {
    let mke2fs = tools::installed("mke2fs").context("mke2fs is missing: install e2fsprogs")?;
    // In a user namespace an ordinary user's files look like root's, and go on the disk as such.
    let mut make = Command::new(if super::is_root() { "env" } else { "unshare" });
    make.args((!super::is_root()).then_some("--map-root-user")).arg(mke2fs);
    // Lazy initialisation would write in the background of the scenarios.
    make.args(["-q", "-t", "ext4", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0"]);
    if let Some(contents) = contents {
        make.arg("-d").arg(contents);
    }
    shell::read(make.arg(path).arg(size)).map(drop)
}
