//! Notifications that a file may have changed, from inotify.
//!
//! A path is followed by watching each directory that its resolution passes through, so a change to a link or
//! a directory anywhere along the way is seen. After a notification, call [`Watcher::follow`] and then read
//! the files. In that order no change is missed.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use async_io::{Async, Timer};
use futures_lite::FutureExt;
use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask, Watches};

/// Room for at least fifteen events with the longest names.
const BUFFER_BYTES: usize = 4096;
/// The most symbolic links followed in one path, which is the kernel's own limit.
const MAX_LINKS: usize = 40;

/// The events watched on a directory that the path only passes through. Activity inside it causes no wake-up.
const SELF: WatchMask = WatchMask::MOVE_SELF.union(WatchMask::DELETE_SELF);
/// The events watched on a directory that holds a link or the file, or in which the next name is missing.
const ENTRIES: WatchMask =
    SELF.union(WatchMask::CREATE).union(WatchMask::DELETE).union(WatchMask::MOVE).union(WatchMask::ATTRIB);
/// The events watched on the file itself, which may be written through another name or a bind mount.
const CONTENTS: WatchMask =
    SELF.union(WatchMask::MODIFY).union(WatchMask::CLOSE_WRITE).union(WatchMask::ATTRIB);

/// Watches a set of paths for changes, with inotify or, where that fails, by polling.
pub struct Watcher {
    state: Option<InotifyState>,
    poll_interval: Duration,
    settle: Duration,
    /// Whether some path could not be watched.
    polling: bool,
    warned: bool,
}

/// An inotify instance, its watches, and the events that have not been reported yet.
struct InotifyState {
    inotify: Inotify,
    readiness: Async<OwnedFd>,
    /// Each watch, with a name in it that matters, if any.
    interests: Vec<(WatchDescriptor, Option<OsString>)>,
    changed: bool,
    /// Files that have been written to and not yet closed.
    open: Vec<WatchDescriptor>,
    settle: Duration,
    /// Fires `settle` after the last write. It is kept here so that cancelling a wait does not restart it.
    settle_timer: Timer,
}

/// The watches that are added along one path.
struct Walk {
    watches: Watches,
    interests: Vec<(WatchDescriptor, Option<OsString>)>,
    /// Whether the path changed during the walk.
    has_raced: bool,
}

impl Watcher {
    /// Creates a watcher that follows no path yet.
    ///
    /// Without inotify it notifies every `poll_interval`. For a file that is written to but not closed, it
    /// notifies once `settle` has passed without a write.
    pub fn new(poll_interval: Duration, settle: Duration) -> Self {
        Self { state: None, poll_interval, settle, polling: false, warned: false }
    }

    /// Replaces the watched paths with `paths`, as they resolve now. They need not exist.
    pub fn follow(&mut self, paths: &[PathBuf]) {
        let result = match &mut self.state {
            Some(state) => state.follow(paths),
            None => InotifyState::new(self.settle).and_then(|state| self.state.insert(state).follow(paths)),
        };
        self.polling = result.is_err();
        if let Err(error) = result
            && !std::mem::replace(&mut self.warned, true)
        {
            log::warn!(
                "cannot watch files with inotify ({error}); polling every {} s until it works. \
                 If its limits are used up, raise fs.inotify.max_user_instances and max_user_watches",
                self.poll_interval.as_secs()
            );
        }
    }

    /// Whether a followed file is being written at this moment, so that a read may have seen half of it.
    pub fn is_mid_write(&mut self) -> bool {
        self.state.as_mut().is_some_and(|state| state.drain().is_ok() && !state.open.is_empty())
    }

    /// Whether a change has happened that [`Self::changed`] has not reported yet. It will still report it.
    pub fn has_unreported_change(&mut self) -> bool {
        self.is_mid_write() || self.state.as_ref().is_some_and(|state| state.changed)
    }

    /// Waits until a followed file may have changed. Dropping the future loses no notification.
    pub async fn changed(&mut self) {
        let poll = if self.polling { Timer::after(self.poll_interval) } else { Timer::never() };
        let poll = async {
            poll.await;
            Ok(())
        };
        let result = match &mut self.state {
            Some(state) => state.changed().or(poll).await,
            None => poll.await,
        };
        if result.is_err() {
            self.state = None;
            Timer::after(self.poll_interval).await;
        }
    }
}

impl InotifyState {
    fn new(settle: Duration) -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let readiness = Async::new_nonblocking(inotify.as_fd().try_clone_to_owned()?)?;
        Ok(Self {
            inotify,
            readiness,
            interests: Vec::new(),
            changed: false,
            open: Vec::new(),
            settle,
            settle_timer: Timer::never(),
        })
    }

    fn follow(&mut self, paths: &[PathBuf]) -> io::Result<()> {
        let before = std::mem::take(&mut self.interests);
        let mut result = Ok(());
        let watches = self.inotify.watches();
        // Each step looks a name up, which never ends on a dead mount.
        let walks = crate::thread::each_with_deadline(paths, move |path| {
            let mut walk = Walk { watches: watches.clone(), interests: Vec::new(), has_raced: false };
            (std::path::absolute(path).and_then(|path| walk.watch_along(&path)), walk)
        });
        for walked in walks {
            result = result.and(walked.and_then(|(result, walk)| {
                self.interests.extend(walk.interests);
                self.changed |= walk.has_raced;
                result
            }));
        }
        for (watch, _) in before {
            if !self.interests.iter().any(|(kept, _)| *kept == watch) {
                // The kernel has already dropped the watch of anything deleted.
                let _ = self.inotify.watches().remove(watch);
            }
        }
        self.open.retain(|file| self.interests.iter().any(|(kept, _)| kept == file));
        result
    }

    async fn changed(&mut self) -> io::Result<()> {
        loop {
            self.drain()?;
            if self.open.is_empty() {
                self.settle_timer = Timer::never();
                if std::mem::take(&mut self.changed) {
                    return Ok(());
                }
            }
            let settle_timer = async {
                (&mut self.settle_timer).await;
                Ok(true)
            };
            if async { self.readiness.readable().await.map(|()| false) }.or(settle_timer).await? {
                self.open.clear();
            }
        }
    }

    /// Reads all waiting events without blocking.
    fn drain(&mut self) -> io::Result<()> {
        let mut buffer = [0; BUFFER_BYTES];
        loop {
            let events = match self.inotify.read_events(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                events => events?,
            };
            for event in events {
                let matters = |(watch, name): &(WatchDescriptor, Option<OsString>)| {
                    *watch == event.wd && (event.name.is_none() || event.name == name.as_deref())
                };
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.open.clear();
                } else if !self.interests.iter().any(matters) {
                    continue;
                } else if !event.mask.contains(EventMask::ATTRIB) {
                    self.open.retain(|file| *file != event.wd);
                    if event.mask.contains(EventMask::MODIFY) {
                        self.open.push(event.wd);
                        self.settle_timer.set_after(self.settle);
                    }
                }
                self.changed = true;
            }
        }
    }
}

impl Walk {
    /// Resolves `path` as the kernel would, watching each place before relying on what is in it.
    fn watch_along(&mut self, path: &Path) -> io::Result<()> {
        let mut remaining = names_last_first(path);
        let (mut here, mut links) = (PathBuf::from("/"), 0);
        while let Some(name) = remaining.pop() {
            if name == ".." {
                here.pop();
                continue;
            }
            let next = here.join(&name);
            // A directory that may be entered but not read cannot be watched, and seldom moves.
            if !remaining.is_empty()
                && self.watch(&next, SELF | WatchMask::ONLYDIR, None).unwrap_or_else(|_| is_real_dir(&next))
            {
                here = next;
                continue;
            }
            self.watch(&here, ENTRIES, Some(&name))?;
            match std::fs::read_link(&next) {
                Ok(target) if links < MAX_LINKS => {
                    links += 1;
                    if target.is_absolute() {
                        here = PathBuf::from("/");
                    }
                    remaining.extend(names_last_first(&target));
                }
                // The directory appeared between the two looks.
                _ if !remaining.is_empty() && is_real_dir(&next) => {
                    self.has_raced = true;
                    break;
                }
                _ => match self.watch(&next, CONTENTS, None) {
                    // An unreadable file needs no watch: its directory reports when it becomes readable.
                    Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error),
                    _ => break,
                },
            }
        }
        Ok(())
    }

    /// Adds a watch on `path`, and returns whether the path exists.
    fn watch(&mut self, path: &Path, mask: WatchMask, name: Option<&OsStr>) -> io::Result<bool> {
        match self.watches.add(path, mask | WatchMask::MASK_ADD | WatchMask::DONT_FOLLOW) {
            Ok(watch) => self.interests.push((watch, name.map(OsStr::to_owned))),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(false);
            }
            Err(error) => return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display()))),
        }
        Ok(true)
    }
}

fn names_last_first(path: &Path) -> Vec<OsString> {
    let names = path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    names.rev().map(|part| part.as_os_str().to_owned()).collect()
}

fn is_real_dir(path: &Path) -> bool {
    std::fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use futures_lite::future::poll_once;

    use super::*;

    const NEVER: Duration = Duration::from_secs(3600);

    fn following(path: &Path) -> Watcher {
        let mut watcher = Watcher::new(NEVER, NEVER);
        watcher.follow(&[path.to_owned()]);
        watcher
    }

    /// inotify queues an event before the call that caused it returns, so there is nothing to wait for.
    fn hinted(watcher: &mut Watcher) -> bool {
        async_io::block_on(poll_once(watcher.changed())).is_some()
    }

    #[test]
    fn neighbours_and_reads_give_no_hint() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("token");
        fs::write(&path, "a").unwrap();
        let mut watcher = following(&path);
        fs::write(dir.path().join("other"), "b").unwrap();
        fs::read(&path).unwrap();
        assert!(!hinted(&mut watcher));
    }

    #[test]
    fn a_write_gives_no_hint_until_it_is_complete() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("token");
        fs::write(&path, "a").unwrap();
        let mut watcher = following(&path);
        let mut file = fs::File::create(&path).unwrap();
        file.write_all(b"half").unwrap();
        assert!(watcher.is_mid_write() && !hinted(&mut watcher));
        drop(file);
        async_io::block_on(watcher.changed());
        assert!(!watcher.is_mid_write());
    }

    #[test]
    fn a_file_left_open_settles_though_the_wait_keeps_being_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("token");
        let mut file = fs::File::create(&path).unwrap();
        let mut watcher = Watcher::new(NEVER, Duration::from_millis(200));
        watcher.follow(&[path]);
        file.write_all(b"whole").unwrap();
        let settles = (0..10_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            hinted(&mut watcher)
        });
        assert!(settles && !watcher.is_mid_write());
    }

    #[test]
    fn a_change_that_is_lost_in_an_overflow_still_gives_a_hint() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("token");
        let mut watcher = following(&path);
        let capacity = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
        let (here, there) = (dir.path().join("here"), dir.path().join("there"));
        fs::write(&here, "").unwrap();
        // Each round trip is four events.
        for _ in 0..=capacity.trim().parse::<usize>().unwrap() / 4 {
            fs::rename(&here, &there).and_then(|()| fs::rename(&there, &here)).unwrap();
        }
        fs::write(&path, "late").unwrap();
        assert!(hinted(&mut watcher));
    }

    #[test]
    fn a_loop_of_links_is_followed_until_it_is_mended() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("token");
        std::os::unix::fs::symlink("token", &path).unwrap();
        let mut watcher = following(&path);
        fs::remove_file(&path).unwrap();
        assert!(hinted(&mut watcher));
    }
}
