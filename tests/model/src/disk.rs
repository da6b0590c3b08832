//! A file system in memory that fails on demand, and at a power cut loses what was not synced.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use keylet_core::limits;
use keylet_platform::disk::{Disk, Metadata, parent};

const EIO: i32 = 5;

/// A way in which a [`ModelDisk`] can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// One operation fails with an I/O error.
    Hiccup,
    /// One operation takes effect, and reports an I/O error all the same.
    FalseAlarm,
    /// As many operations fail as the store makes attempts at a read.
    Burst,
    /// Every operation fails from then on. This is also how a crash looks to the code that it stops.
    Dead,
    /// From then on nothing can be created, and a new file is left half written.
    Full,
    /// From then on nothing can be changed.
    ReadOnly,
}

impl Fault {
    pub const ALL: [Self; 6] =
        [Self::Hiccup, Self::FalseAlarm, Self::Burst, Self::Dead, Self::Full, Self::ReadOnly];
}

/// A way in which a power cut or a worn card can corrupt a file's contents.
#[derive(Clone, Copy, Debug)]
pub enum Damage {
    Emptied,
    Truncated,
    ZeroFilled,
    TailZeroed,
}

impl Damage {
    pub const ALL: [Self; 4] = [Self::Emptied, Self::Truncated, Self::ZeroFilled, Self::TailZeroed];

    pub fn apply(self, bytes: &[u8]) -> Vec<u8> {
        let (head, tail) = bytes.split_at(bytes.len() / 2);
        match self {
            Self::Emptied => Vec::new(),
            Self::Truncated => head.to_vec(),
            Self::ZeroFilled => vec![0; bytes.len()],
            Self::TailZeroed => [head, &vec![0; tail.len()]].concat(),
        }
    }
}

/// What a path on a [`ModelDisk`] refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Dir,
    Link(PathBuf),
    File { inode: usize, bytes: Arc<[u8]>, mode: u32 },
}

/// Every path on the disk. The key is text, which compares much faster than a path.
type Paths = BTreeMap<OsString, Entry>;

/// One change to a directory: a name that appears, one that goes, or both for a rename.
#[derive(Clone)]
struct Change {
    dir: PathBuf,
    added: Option<(OsString, Entry)>,
    removed: Option<OsString>,
}

#[derive(Clone, Default)]
struct State {
    live: Paths,
    durable: Paths,
    unsynced_changes: Vec<Change>,
    unsynced_inodes: BTreeSet<usize>,
    unreadable_inodes: BTreeSet<usize>,
    inodes: usize,
    operations: usize,
    writes: usize,
    /// The number of the first operation that fails, and how it fails.
    fault: Option<(usize, Fault)>,
    ignores_sync: bool,
}

/// The kinds of operation, which faults affect differently.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OperationKind {
    Read,
    Sync,
    Create,
    RenameOrRemove,
}

/// An in-memory [`Disk`] that tracks what has been synced, and can inject errors and power cuts.
#[derive(Default)]
pub struct ModelDisk(Mutex<State>);

impl ModelDisk {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// An independent disk in the same state.
    pub fn fork(&self) -> Arc<Self> {
        Arc::new(Self(Mutex::new(self.state().clone())))
    }

    /// Lets `operations` more succeed, and then fails.
    pub fn fail_after(&self, operations: usize, fault: Fault) {
        let mut state = self.state();
        state.fault = Some((state.operations + operations, fault));
    }

    /// Whether an operation has reached the fault.
    pub fn has_failed(&self) -> bool {
        let state = self.state();
        state.fault.is_some_and(|(first, _)| state.operations > first)
    }

    /// Removes the fault.
    pub fn heal(&self) {
        self.state().fault = None;
    }

    /// Makes syncs report success and do nothing, as on some SD cards.
    pub fn ignore_sync(&self) {
        self.state().ignores_sync = true;
    }

    /// Puts a bad sector under a file that keylet wrote.
    pub fn make_unreadable(&self, path: &Path) {
        let mut state = self.state();
        let (inode, _) = state.file(path).unwrap();
        state.unreadable_inodes.insert(inode);
    }

    /// How many operations have tried to change something.
    pub fn writes(&self) -> usize {
        self.state().writes
    }

    /// What is at `path`, without following a link.
    pub fn entry(&self, path: &Path) -> Option<Entry> {
        self.state().entry(path).ok().cloned()
    }

    /// Everything but directories.
    pub fn files(&self) -> BTreeMap<PathBuf, Entry> {
        let state = self.state();
        let files = state.live.iter().filter(|(_, entry)| **entry != Entry::Dir);
        files.map(|(path, entry)| (path.into(), entry.clone())).collect()
    }

    /// Sets or removes a path durably, without counting as an operation. Missing directories are created.
    pub fn set(&self, path: &Path, entry: Option<Entry>) {
        let state = &mut *self.state();
        let dirs = path.ancestors().skip(1).filter(|dir| dir.parent().is_some());
        for names in [&mut state.live, &mut state.durable] {
            names.extend(dirs.clone().map(|dir| (dir.into(), Entry::Dir)));
            names.remove(path.as_os_str());
            names.extend(entry.clone().map(|entry| (path.into(), entry)));
        }
    }

    /// As [`ModelDisk::set`], for a file.
    pub fn put(&self, path: &Path, bytes: impl AsRef<[u8]>) {
        self.set(path, Some(Entry::File { inode: 0, bytes: bytes.as_ref().into(), mode: 0o600 }));
    }

    pub fn text(&self, path: &Path) -> Option<String> {
        Some(String::from_utf8_lossy(self.state().file(path).ok()?.1).into_owned())
    }

    /// Simulates a power cut, which keeps, loses or damages each unsynced change and file independently.
    ///
    /// `choose(n)` picks one of `n` outcomes for each.
    pub fn cut_power(&self, choose: &mut dyn FnMut(usize) -> usize) {
        let state = &mut *self.state();
        for mut change in std::mem::take(&mut state.unsynced_changes) {
            // A rename may also be half applied, which leaves both names.
            match choose(if change.added.is_some() && change.removed.is_some() { 3 } else { 2 }) {
                0 => continue,
                1 => {}
                _ => change.removed = None,
            }
            change.apply(&mut state.durable);
        }
        let mut names = Paths::new();
        for (path, mut entry) in std::mem::take(&mut state.durable) {
            if let Entry::File { inode, bytes, .. } = &mut entry
                && state.unsynced_inodes.contains(inode)
                && let Some(damage) = Damage::ALL.get(choose(Damage::ALL.len() + 1))
            {
                *bytes = damage.apply(bytes).into();
            }
            if has_dir(&names, parent(Path::new(&path))) {
                names.insert(path, entry);
            }
        }
        state.unsynced_inodes.clear();
        (state.live, state.durable, state.fault) = (names.clone(), names, None);
    }

    /// Every different disk that a power cut could leave now.
    pub fn power_cuts(&self) -> Vec<Arc<Self>> {
        let mut outcomes = BTreeMap::new();
        let mut prefixes = vec![Vec::new()];
        while let Some(mut choices) = prefixes.pop() {
            let (disk, mut asked) = (self.fork(), 0);
            disk.cut_power(&mut |count| {
                if asked == choices.len() {
                    prefixes.extend((1..count).map(|choice| [&choices[..], &[choice]].concat()));
                    choices.push(0);
                }
                asked += 1;
                choices[asked - 1]
            });
            outcomes.insert(disk.files(), disk);
        }
        outcomes.into_values().collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn operate<T>(
        &self,
        kind: OperationKind,
        effect: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut state = self.state();
        let changes = matches!(kind, OperationKind::Create | OperationKind::RenameOrRemove);
        let fault = state.active_fault();
        state.operations += 1;
        state.writes += usize::from(changes);
        match fault {
            Some((0, Fault::Hiccup) | (..limits::READ_ATTEMPTS, Fault::Burst) | (_, Fault::Dead)) => {
                Err(io::Error::from_raw_os_error(EIO))
            }
            Some((0, Fault::FalseAlarm)) => effect(&mut state).and(Err(io::Error::from_raw_os_error(EIO))),
            Some((_, Fault::Full)) if kind == OperationKind::Create => Err(ErrorKind::StorageFull.into()),
            Some((_, Fault::ReadOnly)) if changes => Err(ErrorKind::ReadOnlyFilesystem.into()),
            _ => effect(&mut state),
        }
    }
}

impl State {
    /// The number of operations since the fault began, and the fault.
    fn active_fault(&self) -> Option<(usize, Fault)> {
        let (first, fault) = self.fault?;
        Some((self.operations.checked_sub(first)?, fault))
    }

    fn entry(&self, path: &Path) -> io::Result<&Entry> {
        self.live.get(path.as_os_str()).ok_or(ErrorKind::NotFound.into())
    }

    /// Follows one link, which is as many as the layout has.
    fn file(&self, path: &Path) -> io::Result<(usize, &[u8])> {
        let entry = match self.entry(path)? {
            Entry::Link(target) => self.entry(&parent(path).join(target))?,
            entry => entry,
        };
        match entry {
            Entry::File { inode, bytes, .. } => Ok((*inode, bytes)),
            _ => Err(ErrorKind::IsADirectory.into()),
        }
    }

    fn require_dir(&self, dir: &Path) -> io::Result<()> {
        if has_dir(&self.live, dir) { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
    }

    fn make(&mut self, path: &Path, entry: Entry) -> io::Result<()> {
        self.require_dir(parent(path))?;
        if self.entry(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.change(Change { dir: parent(path).into(), added: Some((path.into(), entry)), removed: None });
        Ok(())
    }

    fn make_file(&mut self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        self.inodes += 1;
        self.unsynced_inodes.insert(self.inodes);
        self.make(path, Entry::File { inode: self.inodes, bytes: bytes.into(), mode })
    }

    fn change(&mut self, change: Change) {
        change.clone().apply(&mut self.live);
        self.unsynced_changes.push(change);
    }
}

impl Change {
    fn apply(self, names: &mut Paths) {
        if let Some(name) = self.removed {
            names.remove(&name);
        }
        names.extend(self.added);
    }
}

fn has_dir(names: &Paths, dir: &Path) -> bool {
    dir.parent().is_none() || names.get(dir.as_os_str()) == Some(&Entry::Dir)
}

impl Disk for ModelDisk {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        self.operate(OperationKind::Read, |state| match state.file(path)? {
            (inode, _) if state.unreadable_inodes.contains(&inode) => Err(io::Error::from_raw_os_error(EIO)),
            (_, bytes) if bytes.len() > limit => Err(ErrorKind::FileTooLarge.into()),
            (_, bytes) => Ok(bytes.to_vec()),
        })
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.operate(OperationKind::Read, |state| match state.entry(path)? {
            Entry::Link(target) => Ok(target.clone()),
            _ => Err(ErrorKind::InvalidInput.into()),
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.operate(OperationKind::Read, |state| {
            state.require_dir(dir)?;
            let inside = state.live.keys().map(Path::new).filter(|path| parent(path) == dir);
            Ok(inside.filter_map(|path| Some(path.file_name()?.to_owned())).collect())
        })
    }

    fn create(&self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        let made = self.operate(OperationKind::Create, |state| state.make_file(path, bytes, mode));
        if made.as_ref().is_err_and(|error| error.kind() == ErrorKind::StorageFull) {
            self.state().make_file(path, &Damage::Truncated.apply(bytes), mode)?;
        }
        made
    }

    fn create_dir(&self, path: &Path, _mode: u32) -> io::Result<()> {
        // Linux tells that the name exists before it looks for room.
        let kind =
            if has_dir(&self.state().live, path) { OperationKind::Read } else { OperationKind::Create };
        self.operate(kind, |state| state.make(path, Entry::Dir))
    }

    fn symlink(&self, target: &Path, path: &Path) -> io::Result<()> {
        self.operate(OperationKind::Create, |state| state.make(path, Entry::Link(target.into())))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(parent(from), parent(to), "the model has no renames between directories");
        self.operate(OperationKind::RenameOrRemove, |state| {
            let added = Some((to.into(), state.entry(from)?.clone()));
            state.change(Change { dir: parent(to).into(), added, removed: Some(from.into()) });
            Ok(())
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.operate(OperationKind::RenameOrRemove, |state| {
            state.entry(path)?;
            state.change(Change { dir: parent(path).into(), added: None, removed: Some(path.into()) });
            Ok(())
        })
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        self.operate(OperationKind::Sync, |state| {
            let (inode, _) = state.file(path)?;
            if !state.ignores_sync {
                state.unsynced_inodes.remove(&inode);
            }
            Ok(())
        })
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.operate(OperationKind::Sync, |state| {
            state.require_dir(dir)?;
            let is_synced = |change: &mut Change| change.dir == dir && !state.ignores_sync;
            for change in state.unsynced_changes.extract_if(.., is_synced) {
                change.apply(&mut state.durable);
            }
            Ok(())
        })
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.operate(OperationKind::Read, |state| {
            let len = state.file(path)?.1.len() as u64;
            let mode = if let Entry::File { mode, .. } = state.entry(path)? { *mode } else { 0o600 };
            Ok(Metadata { len, mode, group: 0 })
        })
    }

    fn share_with_group(&self, _path: &Path, _group: u32) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn check_writable(&self, dir: &Path) -> io::Result<()> {
        let fault = self.state().active_fault();
        self.operate(OperationKind::Read, |state| match fault {
            Some((_, Fault::Full)) => Err(ErrorKind::StorageFull.into()),
            Some((_, Fault::ReadOnly)) => Err(ErrorKind::ReadOnlyFilesystem.into()),
            _ => state.require_dir(dir),
        })
    }

    fn check_links_and_modes(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn is_volatile(&self, _dir: &Path) -> bool {
        false
    }
}
