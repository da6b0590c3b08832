//! Users and groups.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Gid, Uid};

pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// If this is root and `dir` is another user's, becomes that user for good.
///
/// Root must not follow links in a directory that a lesser user controls, nor leave files there that
/// the user cannot read. Linux changes ids for one thread, so this must come before any other starts.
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
    let groups: Vec<_> = memberships(metadata.uid()).into_iter().map(Gid::from_raw).collect();
    rustix::thread::set_thread_groups(&groups)?;
    rustix::thread::set_thread_res_gid(group, group, group)?;
    Ok(rustix::thread::set_thread_res_uid(user, user, user)?)
}

/// The id of a group given by name or number. A static binary has no NSS, so `/etc/group` decides.
pub fn group_id(group: &str) -> Option<u32> {
    let named = rows("/etc/group").into_iter().find(|row| row[0] == group);
    named.as_ref().map_or(group, |row| &row[2]).parse().ok().filter(|id| *id != u32::MAX)
}

/// Whether this process may give a file of its own to `group`.
pub fn may_give_to(group: u32) -> bool {
    let groups = rustix::process::getgroups().unwrap_or_default();
    user_id() == 0 || groups.into_iter().chain([rustix::process::getegid()]).any(|own| own.as_raw() == group)
}

fn memberships(user: u32) -> Vec<u32> {
    let Some(account) = rows("/etc/passwd").into_iter().find(|row| row[2].parse() == Ok(user)) else {
        return Vec::new();
    };
    let groups =
        rows("/etc/group").into_iter().filter(|row| row[3].split(',').any(|name| name == account[0]));
    groups.filter_map(|row| row[2].parse().ok()).collect()
}

/// The rows of an account table that have at least four fields.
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
