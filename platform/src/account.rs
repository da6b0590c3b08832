//! Unix users and groups: looking them up, and dropping root.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Gid, Uid};

/// Returns the effective user id of this process.
pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Drops root permanently and becomes the owner of `dir`. Does nothing unless this process is root and the
/// owner is not.
///
/// Root must not follow links in a directory that a less privileged user controls, nor leave files there that
/// the user cannot read. Linux changes ids per thread, so call this before any other thread starts.
pub fn become_owner_of(dir: &Path) -> io::Result<()> {
    if user_id() != 0 {
        return Ok(());
    }
    let metadata = std::fs::metadata(dir)?;
    if metadata.uid() == 0 {
        return Ok(());
    }
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(io::Error::other("another thread would stay root"));
    }
    let (user, group) = (Uid::from_raw(metadata.uid()), Gid::from_raw(metadata.gid()));
    let groups: Vec<_> = supplementary_groups(metadata.uid()).into_iter().map(Gid::from_raw).collect();
    rustix::thread::set_thread_groups(&groups)?;
    rustix::thread::set_thread_res_gid(group, group, group)?;
    Ok(rustix::thread::set_thread_res_uid(user, user, user)?)
}

/// Returns the id of a group given by name or number. A static binary has no NSS, so only `/etc/group` is
/// read.
pub fn group_id(group: &str) -> Option<u32> {
    let named = rows("/etc/group").into_iter().find(|row| row[0] == group);
    named.as_ref().map_or(group, |row| &row[2]).parse().ok().filter(|id| *id != u32::MAX)
}

/// Whether this process may change the group of its own files to `group`.
pub fn may_chown_to_group(group: u32) -> bool {
    let groups = rustix::process::getgroups().unwrap_or_default();
    user_id() == 0 || groups.into_iter().chain([rustix::process::getegid()]).any(|own| own.as_raw() == group)
}

fn supplementary_groups(user: u32) -> Vec<u32> {
    let Some(account) = rows("/etc/passwd").into_iter().find(|row| row[2].parse() == Ok(user)) else {
        return Vec::new();
    };
    let groups =
        rows("/etc/group").into_iter().filter(|row| row[3].split(',').any(|name| name == account[0]));
    groups.filter_map(|row| row[2].parse().ok()).collect()
}

/// Returns the lines of `/etc/passwd` or `/etc/group` that have at least four fields, split into fields.
fn rows(path: &str) -> Vec<Vec<String>> {
    let text = std::fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    text.lines()
        .map(|line| line.split(':').map(str::to_owned).collect())
        .filter(|row: &Vec<_>| row.len() >= 4)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn groups_are_found_by_name_or_number() {
        assert_eq!(["root", "4242", "no such group"].map(super::group_id), [Some(0), Some(4242), None]);
    }
}
