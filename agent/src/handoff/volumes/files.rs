//! A volume on disk: reading which version it holds, and writing an object as it arrives. Every call blocks.

use std::fs::File;
use std::io::{self, Read, Write};

use keylet_core::limits;
use keylet_kube::api::volume::{Part, Source, Version};
use keylet_platform::disk::{Disk, RealDisk};
use zeroize::Zeroizing;

use crate::handoff::output_dir::{Generation, OutputDir};

/// The file of a generation that says where it came from: `SOURCE RESOURCE-VERSION METADATA-BYTES KEYS`. It has no link.
const VERSION_FILE: &str = "..version";

/// Writes one object into a volume.
///
/// What arrives is compared with the present files, and nothing is written before the first difference.
pub struct VolumeWriter {
    dir: OutputDir,
    random: u64,
    /// The keys that have begun.
    names: Vec<String>,
    /// `None` for as long as all has been the same.
    generation: Option<Generation>,
    /// The file of the last key: the present one while comparing, and afterwards the new one.
    file: Option<File>,
    /// How many bytes of the last key have been the same.
    same_bytes: u64,
}

/// The version of `source` that `dir` holds. `None` if it holds another object or none, lacks a file, or has other
/// permissions.
pub fn held_version(dir: &OutputDir, source: &Source) -> Option<Version> {
    let path = Some(dir.current(VERSION_FILE)).filter(|path| dir.has_right_permissions(path))?;
    let text = String::from_utf8(RealDisk.read(&path, 4 * limits::MESSAGE_BYTES).ok()?).ok()?;
    let (rest, keys) = text.strip_prefix(&format!("{source} "))?.trim_end().rsplit_once(' ')?;
    let (resource_version, bytes) =
        rest.rsplit_once(' ').filter(|_| keys.parse().ok() == dir.count_files().ok())?;
    Some(Version { resource_version: resource_version.to_owned(), metadata_bytes: bytes.parse().ok()? })
}

impl VolumeWriter {
    /// With `may_keep`, the present files stay if they turn out to be the same. `random` names a new generation.
    pub fn new(dir: OutputDir, may_keep: bool, random: u64) -> io::Result<Self> {
        let generation = if may_keep { None } else { Some(dir.begin(random)?) };
        Ok(Self { dir, random, names: Vec::new(), generation, file: None, same_bytes: 0 })
    }

    pub fn write(&mut self, part: Part) -> io::Result<()> {
        match part {
            Part::Key(name) => {
                self.end_key()?;
                self.file = match &self.generation {
                    Some(generation) => Some(generation.create(&name)?),
                    None => File::open(self.dir.current(&name)).ok(),
                };
                self.names.push(name);
                self.same_bytes = 0;
                if self.file.is_none() { self.start_writing() } else { Ok(()) }
            }
            Part::Bytes(bytes) if self.generation.is_none() && self.continues_with(&bytes) => {
                self.same_bytes += bytes.len() as u64;
                Ok(())
            }
            Part::Bytes(bytes) => {
                self.start_writing()?;
                self.file.iter_mut().try_for_each(|file| file.write_all(&bytes))
            }
        }
    }

    /// Swaps the files, unless they are the same. Returns whether it did.
    pub fn finish(mut self, source: &Source, version: &Version) -> io::Result<bool> {
        self.end_key()?;
        // The present generation may have further keys, and has the version file.
        if self.generation.is_none() && RealDisk.list(&self.dir.current(""))?.len() != self.names.len() + 1 {
            self.start_writing()?;
            self.end_key()?;
        }
        let Some(generation) = self.generation else { return Ok(false) };
        let mut file = generation.create(VERSION_FILE)?;
        let Version { resource_version, metadata_bytes } = version;
        file.write_all(
            format!("{source} {resource_version} {metadata_bytes} {}\n", self.names.len()).as_bytes(),
        )?;
        file.sync_all()?;
        let names: Vec<_> = self.names.iter().map(String::as_str).collect();
        self.dir.check(&names)?;
        generation.commit(&names)?;
        self.dir.remove_leftovers().map(|()| true)
    }

    fn continues_with(&mut self, bytes: &[u8]) -> bool {
        let mut present = Zeroizing::new(vec![0; bytes.len()]);
        self.file.as_mut().is_some_and(|file| file.read_exact(&mut present).is_ok() && *present == bytes)
    }

    fn end_key(&mut self) -> io::Result<()> {
        if self.generation.is_none()
            && self.file.as_mut().is_some_and(|file| !matches!(file.read(&mut [0]), Ok(0)))
        {
            self.start_writing()?;
        }
        self.file.take().filter(|_| self.generation.is_some()).map_or(Ok(()), |file| file.sync_all())
    }

    /// Begins the generation with a copy of all that has been the same, unless it has begun.
    fn start_writing(&mut self) -> io::Result<()> {
        if self.generation.is_some() {
            return Ok(());
        }
        let generation = self.generation.insert(self.dir.begin(self.random)?);
        self.file = None;
        for (index, name) in self.names.iter().enumerate() {
            self.file.take().map_or(Ok(()), |file| file.sync_all())?;
            let (file, is_last) = (self.file.insert(generation.create(name)?), index + 1 == self.names.len());
            if !is_last || self.same_bytes > 0 {
                let mut same = File::open(self.dir.current(name))?.take(if is_last {
                    self.same_bytes
                } else {
                    u64::MAX
                });
                // Through `dyn`, so that no system call is used that the packaged unit forbids.
                io::copy(&mut same as &mut dyn Read, file as &mut dyn Write)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fs;

    use super::*;
    use crate::settings::Output;

    /// Every set of files follows every other, and the values arrive two bytes at a time.
    #[test]
    fn any_change_gives_exactly_the_new_files_and_no_change_writes_nothing() {
        let path = std::env::temp_dir().join(format!("keylet-volume-{}", std::process::id()));
        let dir = OutputDir::of(&Output { dir: path.clone(), group: None, on_change: Vec::new() }).unwrap();
        let source: Source = "secrets:edge/a".parse().unwrap();
        let sets = [
            "",
            "a=",
            "a=123",
            "a=1234",
            "a=12x4",
            "a=12345",
            "a=1234 b=5",
            "a=1234 b=6",
            "b=5",
            "a=x .a.new=y",
        ];
        let mut count = 0;
        let mut deliver = |set: &str| {
            count += 1;
            dir.check(&[]).unwrap();
            let mut writer =
                VolumeWriter::new(dir.clone(), held_version(&dir, &source).is_some(), count).unwrap();
            for (key, value) in set.split_whitespace().flat_map(|entry| entry.split_once('=')) {
                writer.write(Part::Key(key.to_owned())).unwrap();
                value
                    .as_bytes()
                    .chunks(2)
                    .for_each(|piece| writer.write(Part::Bytes(piece.to_vec().into())).unwrap());
            }
            writer
                .finish(&source, &Version { resource_version: set.replace(' ', ","), metadata_bytes: 7 })
                .unwrap()
        };
        for (old, new) in sets.into_iter().flat_map(|old| sets.map(|new| (old, new))) {
            deliver(old);
            assert_eq!(deliver(new), old != new, "{old} to {new}");
            let names = RealDisk.list(&path).unwrap().into_iter().map(|name| name.into_string().unwrap());
            let (own, keys): (Vec<_>, Vec<_>) = names.partition(|name| name.starts_with(".."));
            let found: BTreeMap<_, _> =
                keys.iter().map(|key| (&**key, fs::read_to_string(path.join(key)).unwrap())).collect();
            let wanted = new
                .split_whitespace()
                .flat_map(|entry| entry.split_once('='))
                .map(|(key, it)| (key, it.to_owned()));
            assert_eq!((found, own.len()), (wanted.collect(), 2), "{old} to {new}");
            assert_eq!(held_version(&dir, &source).unwrap().resource_version, new.replace(' ', ","));
        }
        for deleted in ["a", "..data/a"] {
            deliver("a=1 b=2");
            fs::remove_file(path.join(deleted)).unwrap();
            assert_eq!(held_version(&dir, &source), None, "{deleted}");
            assert!(deliver("a=1 b=2") && fs::read(path.join("a")).unwrap() == b"1", "{deleted}");
        }
        assert_eq!(held_version(&dir, &"configmaps:edge/a".parse().unwrap()), None);
        fs::remove_dir_all(path).unwrap();
    }
}
