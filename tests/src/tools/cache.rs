//! Downloads live outside the checkout, and are fetched once however many callers want them.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// `$KEYLET_CACHE`, else `$XDG_CACHE_HOME/keylet`, else `~/.cache/keylet`.
pub fn cache_dir() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let directory = variable("KEYLET_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("keylet")))
        .or_else(|| Some(env::home_dir()?.join(".cache/keylet")))
        .context("there is no home directory to keep downloads in; set KEYLET_CACHE to a directory")?;
    fs::create_dir_all(&directory).with_context(|| {
        format!("cannot create {}; set KEYLET_CACHE to a writable directory", directory.display())
    })?;
    Ok(std::path::absolute(directory)?)
}

/// The cache entry `name`. If it is missing or unfinished, `fill` is given its path, at which
/// nothing exists, and must create a directory there. Other callers wait meanwhile.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    cached_in(&cache_dir()?, name, fill)
}

fn cached_in(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = cache.join(name);
    // A marker rather than a rename, because conda and venv write their own path into what they install.
    let finished = directory.join(".finished");
    if finished.exists() {
        return Ok(directory);
    }
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    if lock.try_lock().is_err() {
        eprintln!("Waiting for another process that is fetching {name}");
        lock.lock()?;
    }
    if !finished.exists() {
        eprintln!("Fetching {name} into {}", directory.display());
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fill(&directory)?;
        File::create(finished)?;
    }
    Ok(directory)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::Scratch;

    #[test]
    fn concurrent_callers_share_one_fetch() {
        let (cache, fetches) = (Scratch::new("cache"), AtomicUsize::new(0));
        let fill = |directory: &Path| {
            fetches.fetch_add(1, Ordering::SeqCst);
            fs::create_dir(directory)?;
            std::thread::sleep(std::time::Duration::from_millis(100));
            Ok(fs::write(directory.join("tool"), "whole")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert!(cached_in(cache.path(), "a", fill).unwrap().join("tool").exists()));
            }
        });
        assert_eq!(fetches.into_inner(), 1);
    }

    #[test]
    fn an_interrupted_fetch_starts_afresh() {
        let cache = Scratch::new("cache");
        let interrupted = cached_in(cache.path(), "a", |_| {
            cache.write("a/half", "");
            anyhow::bail!("the link dropped")
        });
        assert!(interrupted.is_err());
        let directory = cached_in(cache.path(), "a", |directory| Ok(fs::create_dir(directory)?)).unwrap();
        assert!(!directory.join("half").exists());
    }
}
