//! Whatever one state file holds, an identity loads, repair comes to rest, and the next renewal works.
//!
//! The first byte picks the file, and the rest is its contents.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use keylet::store::{Generation, Pending, Recovery, Registration};
use keylet_core::schedule::RenewAfter;
use keylet_kube::transport::Endpoint;

use super::Target;
use crate::disk::ModelDisk;
use crate::fixtures::{self, Authority};

pub const TARGET: Target = Target { name: "state", check, samples };

/// A box between its second certificate and its third.
struct Sound {
    disk: Arc<ModelDisk>,
    files: Vec<PathBuf>,
    home: Endpoint,
    next: Generation,
}

static SOUND: LazyLock<Sound> = LazyLock::new(|| {
    let (disk, authority) = (ModelDisk::new(), Authority::new(1));
    let (store, next) = (fixtures::store(&disk), authority.generation(3));
    for number in [1, 2] {
        store.promote(&authority.generation(number), &authority.endpoint).unwrap();
        store.repair().unwrap();
    }
    store.save_pending(&staged(&next)).unwrap();
    let registration = Some(Registration { identity: fixtures::gw_1(), token: fixtures::token() });
    let key = authority.generation(4).pair.key().clone();
    store.save_recovery(&Recovery { key, next_key: None, hardware: None, registration }).unwrap();
    Sound { files: disk.files().into_keys().collect(), disk, home: authority.endpoint, next }
});

fn staged(next: &Generation) -> Pending {
    Pending { key: next.pair.key().clone(), candidate: Some((next.pair.clone(), next.term)), hardware: None }
}

fn samples() -> Vec<Vec<u8>> {
    let sample =
        |(index, file): (u8, &PathBuf)| [&[index], SOUND.disk.text(file).unwrap().as_bytes()].concat();
    (0..).zip(&SOUND.files).map(sample).collect()
}

fn check(input: &[u8]) -> bool {
    let Some((index, contents)) = input.split_first() else { return false };
    let Sound { disk, files, home, next } = &*SOUND;
    let disk = disk.fork();
    disk.put(&files[usize::from(*index) % files.len()], contents);
    let store = fixtures::store(&disk);

    let found = store.load().unwrap();
    assert!(found.home.is_some());
    found.current.as_ref().expect("an identity").term.renew_at(RenewAfter::default());
    if found.needs_repair {
        store.repair().unwrap();
        let repaired = store.load().unwrap();
        assert!(!repaired.needs_repair, "repair does not converge");
        assert_eq!((&repaired.current, &repaired.home), (&found.current, &found.home));
    }

    store.save_pending(&staged(next)).unwrap();
    store.promote(next, home).unwrap();
    let renewed = store.load().unwrap();
    assert_eq!((renewed.current.as_ref(), renewed.home.as_ref()), (Some(next), Some(home)));
    found.damage.is_empty()
}
