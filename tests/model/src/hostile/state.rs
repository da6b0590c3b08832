//! Whatever one state file holds, an identity loads, one repair is enough, and the next renewal works.
//!
//! The first byte picks the file, and the rest is its contents.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use keylet::store::{PendingKey, RecoveryCredentials, Registration, StoredCertificate};
use keylet_core::schedule::RenewAfter;
use keylet_kube::transport::Endpoint;

use super::Target;
use crate::disk::ModelDisk;
use crate::fixtures::{self, Authority};

pub const TARGET: Target = Target { name: "state", check, samples };

/// The undamaged disk of a box that has had two certificates, and has a third pending.
struct Undamaged {
    disk: Arc<ModelDisk>,
    files: Vec<PathBuf>,
    active_endpoint: Endpoint,
    next: StoredCertificate,
}

static UNDAMAGED: LazyLock<Undamaged> = LazyLock::new(|| {
    let (disk, authority) = (ModelDisk::new(), Authority::new(1));
    let (store, next) = (fixtures::store(&disk), authority.certificate(3));
    for number in [1, 2] {
        store.promote(&authority.certificate(number), &authority.endpoint).unwrap();
        store.repair().unwrap();
    }
    store.save_pending(&staged(&next)).unwrap();
    let registration = Some(Registration {
        identity: fixtures::gw_1(),
        token: fixtures::token(),
        former_token: Some(fixtures::token()),
    });
    let key = authority.certificate(4).pair.key().clone();
    store.save_recovery(&RecoveryCredentials { key, next_key: None, hardware: None, registration }).unwrap();
    Undamaged { files: disk.files().into_keys().collect(), disk, active_endpoint: authority.endpoint, next }
});

fn staged(next: &StoredCertificate) -> PendingKey {
    PendingKey {
        key: next.pair.key().clone(),
        candidate: Some((next.pair.clone(), next.validity)),
        hardware: None,
    }
}

fn samples() -> Vec<Vec<u8>> {
    let sample =
        |(index, file): (u8, &PathBuf)| [&[index], UNDAMAGED.disk.text(file).unwrap().as_bytes()].concat();
    (0..).zip(&UNDAMAGED.files).map(sample).collect()
}

fn check(input: &[u8]) -> bool {
    let Some((index, contents)) = input.split_first() else { return false };
    let Undamaged { disk, files, active_endpoint, next } = &*UNDAMAGED;
    let disk = disk.fork();
    disk.put(&files[usize::from(*index) % files.len()], contents);
    let store = fixtures::store(&disk);

    let found = store.load().unwrap();
    assert!(found.active_endpoint.is_some());
    found.current.as_ref().expect("an identity").validity.renew_at(RenewAfter::default());
    if found.needs_repair {
        store.repair().unwrap();
        let repaired = store.load().unwrap();
        assert!(!repaired.needs_repair, "repair does not converge");
        assert_eq!((&repaired.current, &repaired.active_endpoint), (&found.current, &found.active_endpoint));
    }

    store.save_pending(&staged(next)).unwrap();
    store.promote(next, active_endpoint).unwrap();
    let renewed = store.load().unwrap();
    assert_eq!(
        (renewed.current.as_ref(), renewed.active_endpoint.as_ref()),
        (Some(next), Some(active_endpoint))
    );
    found.damage.is_empty()
}
