//! Finding out whether a directory is kept in memory, and so is empty after a boot.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{major, minor, statfs};

// The types that `statfs` reports.
const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const OVERLAY: u32 = 0x794c_7630;

/// Whether `dir` is on tmpfs, ramfs or a RAM disk, or on an overlay whose upper layer is.
pub fn is_volatile(dir: &Path) -> bool {
    let (Ok(stats), Ok(metadata)) = (statfs(dir), fs::metadata(dir)) else { return false };
    let device = format!("{}:{}", major(metadata.dev()), minor(metadata.dev()));
    match stats.f_type as u32 {
        TMPFS | RAMFS => true,
        OVERLAY => {
            let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
            // An overlay reports the sizes of its upper layer. A directory of that name with others is not it.
            let is_upper = |upper: &String| {
                statfs(upper)
                    .is_ok_and(|found| found.f_type as u32 != OVERLAY && found.f_blocks == stats.f_blocks)
            };
            match upper_dir(&String::from_utf8_lossy(&mounts), &device).filter(is_upper) {
                Some(upper) => is_volatile(upper.as_ref()),
                // An initramfs leaves the upper layer out of reach. Only a tmpfs has an inode for each block.
                None => stats.f_files == stats.f_blocks,
            }
        }
        _ => fs::read_link(format!("/sys/dev/block/{device}")).is_ok_and(|target| {
            let name = target.file_name().unwrap_or_default().as_encoded_bytes();
            name.starts_with(b"zram") || name.starts_with(b"ram")
        }),
    }
}

/// The `upperdir` option of the mount of `device`, in the text of `/proc/self/mountinfo`.
fn upper_dir(mounts: &str, device: &str) -> Option<String> {
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    Some(mount.split(',').find_map(|option| option.strip_prefix("upperdir="))?.replace("\\040", " "))
}
