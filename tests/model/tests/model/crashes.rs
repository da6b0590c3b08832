//! The store, with the Nth disk operation failing for every N, and every power cut that can follow.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use keylet::store::{RecoveryCredentials, Registration, Store, StoreError, StoredCertificate};
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::transport::{Endpoint, Trust};
use keylet_model::disk::{Damage, Fault, ModelDisk};
use keylet_model::fixtures::{gw_1, layout, store, token};
use keylet_platform::disk::Disk;
use keylet_platform::machine::Serial;

use crate::store_helpers::*;

type Operation<'a> = &'a dyn Fn(&Store) -> Result<(), StoreError>;

/// Calls `check` with every disk that a fault in `operation` can leave, with or without a power cut, and with
/// whether the operation had reported success. A second attempt must succeed, and is checked too.
fn at_every_fault(before: &ModelDisk, operation: Operation, check: &dyn Fn(&Arc<ModelDisk>, bool)) {
    let (mut checked, mut failures) = (BTreeSet::new(), 0);
    let mut check_all = |disk: &ModelDisk, succeeded: bool, context: &str| {
        for (index, outcome) in [disk.fork()].into_iter().chain(disk.power_cuts()).enumerate() {
            let files = outcome.files();
            let names: Vec<_> = files.keys().cloned().collect();
            // Without a power cut, disks with the same files still differ in what is synced.
            if index == 0 || checked.insert((succeeded, files)) {
                panic::catch_unwind(AssertUnwindSafe(|| check(&outcome, succeeded)))
                    .unwrap_or_else(|_| panic!("{context}, which left {names:#?}"));
            }
        }
    };
    for fault in Fault::ALL {
        for successes in 0.. {
            let (disk, context) = (before.fork(), format!("{fault:?} after {successes} operations"));
            disk.fail_after(successes, fault);
            let (succeeded, was_hit) = (operation(&store(&disk)).is_ok(), disk.has_failed());
            disk.heal();
            check_all(&disk, succeeded, &context);
            if !succeeded {
                failures += 1;
                operation(&store(&disk)).unwrap_or_else(|error| panic!("{context}, tried again: {error}"));
                check_all(&disk, true, &format!("{context}, tried again"));
            }
            if !was_hit {
                break;
            }
        }
    }
    assert!(failures > 0, "no fault reached the operation");
    println!("{failures} failures, {} different disks", checked.len());
}

/// The old identity or the new one loads whole, and the new one if the operation had succeeded.
fn assert_changes_atomically(before: &Arc<ModelDisk>, operation: Operation, new: &Identity) {
    let old = identity_in(&load(before));
    let had_link = before.text(&layout().current()).is_some_and(|text| text.ends_with("KEY-----\n"));
    at_every_fault(before, operation, &|disk, succeeded| {
        let found = identity_in(&load(disk));
        assert!(found == *new || (found == old && !succeeded), "neither the old identity nor the new");
        if had_link {
            let linked = disk.text(&layout().current()).expect("`current` is missing");
            assert!(linked == found.unwrap().0.to_pem().expose());
        }
        assert_repairs(disk);
    });
}

fn assert_renews(before: &Arc<ModelDisk>, cluster: u64, number: u64) {
    let (next, active_endpoint) = (certificate(cluster, number), active_endpoint(cluster));
    assert_changes_atomically(
        before,
        &|store| renew(store, &next, &active_endpoint),
        &identity(cluster, number),
    );
}

#[test]
fn a_first_enrolment() {
    assert_renews(&ModelDisk::new(), 1, 1);
}

#[test]
fn a_renewal() {
    assert_renews(&enrolled(2), 1, 3);
}

#[test]
fn a_change_of_cluster() {
    assert_renews(&enrolled(2), 2, 3);
}

#[test]
fn a_renewal_in_a_kubelets_directory() {
    assert_renews(&from_kubelet(), 1, 4);
}

#[test]
fn a_change_of_cluster_in_a_kubelets_directory() {
    assert_renews(&from_kubelet(), 2, 4);
}

#[test]
fn a_renewal_where_current_is_a_plain_file() {
    let disk = from_kubelet();
    dated_files(&disk).iter().for_each(|file| disk.set(file, None));
    disk.put(&layout().current(), certificate(1, 3).pair.to_pem().expose());
    assert_renews(&disk, 1, 4);
}

#[test]
fn adopting_a_kubelets_directory() {
    assert_changes_atomically(&from_kubelet(), &Store::repair, &identity(1, 3));
}

#[test]
fn a_move_to_another_server_or_ca() {
    let pair = certificate(1, 2).pair;
    for active_endpoint in [
        active_endpoint(2),
        active_endpoint(1).trusting(active_endpoint(2).trust),
        active_endpoint(2).trusting(Trust::System),
    ] {
        assert_changes_atomically(
            &enrolled(2),
            &|store| store.set_active_endpoint(&pair, &active_endpoint),
            &Some((pair.clone(), active_endpoint.clone())),
        );
    }
}

#[test]
fn repair_of_each_file() {
    let layout = layout();
    for file in [layout.state_file(), layout.ca(), layout.kubeconfig, dated_files(&enrolled(2)).remove(1)] {
        let disk = enrolled(2);
        disk.put(&file, Damage::ZeroFilled.apply(disk.text(&file).unwrap().as_bytes()));
        let expected = identity_in(&load(&disk));
        at_every_fault(&disk, &Store::repair, &|disk, _| {
            assert!(identity_in(&load(disk)) == expected);
            assert_repairs(disk);
        });
    }
}

#[test]
fn a_saved_key_or_candidate_is_durable() {
    let next = certificate(1, 3);
    for disk in [ModelDisk::new(), enrolled(2)] {
        for pending in [new_key(&next), staged(&next)] {
            let before = load(&disk);
            at_every_fault(&disk, &|store| store.save_pending(&pending), &|disk, succeeded| {
                let found = load(disk);
                assert!(
                    found.pending.as_ref() == Some(&pending)
                        || (found.pending == before.pending && !succeeded)
                );
                assert!(found.current == before.current && found.damage.is_empty());
            });
            store(&disk).save_pending(&pending).unwrap();
        }
    }
}

/// A process that is killed before its sync leaves a key that the next one can see, and would send.
#[test]
fn a_key_that_has_been_loaded_is_durable() {
    let (pending, seen) = (new_key(&certificate(1, 1)), Cell::new(0));
    at_every_fault(&ModelDisk::new(), &|store| store.save_pending(&pending), &|disk, _| {
        if load(disk).pending.is_some() {
            seen.set(seen.get() + 1);
            assert!(disk.power_cuts().iter().all(|disk| load(disk).pending.is_some()));
        }
    });
    assert!(seen.get() > 0);
}

#[test]
fn a_candidate_stays_until_it_is_current() {
    let (disk, next) = (enrolled(2), certificate(1, 3));
    store(&disk).save_pending(&staged(&next)).unwrap();
    at_every_fault(&disk, &|store| store.promote(&next, &active_endpoint(1)), &|disk, _| {
        let found = load(disk);
        assert!((found.current.as_ref() == Some(&next)) != (found.pending == Some(staged(&next))));
        assert!(dated_pairs(disk).contains(&certificate(1, 2).pair), "the previous generation is gone");
    });
}

#[test]
fn keeping_a_token() {
    for disk in [ModelDisk::new(), enrolled(1)] {
        let before = identity_in(&load(&disk));
        at_every_fault(
            &disk,
            &|store| store.keep_token(&token(), &active_endpoint(1), &gw_1()),
            &|disk, succeeded| {
                let found = load(disk);
                assert!(identity_in(&found) == before);
                if succeeded || disk.text(&layout().kept_token()).is_some() {
                    let access =
                        KubeconfigSource::file(layout().kept_token()).load(&**disk, &mut Vec::new()).unwrap();
                    assert_eq!(
                        (access.endpoint, access.login.credential),
                        (active_endpoint(1), (&token()).into())
                    );
                    assert_eq!(found.identity, Some(gw_1()), "the token would enrol another name");
                }
            },
        );
    }
}

fn recovery() -> RecoveryCredentials {
    RecoveryCredentials {
        key: certificate(1, 8).pair.key().clone(),
        next_key: None,
        hardware: None,
        registration: None,
    }
}

#[test]
fn changing_the_recovery_file_never_loses_its_key() {
    let (disk, old) = (enrolled(1), recovery());
    store(&disk).save_recovery(&old).unwrap();
    let registration = Some(Registration { identity: gw_1(), token: token(), former_token: None });
    let new = RecoveryCredentials {
        next_key: Some(certificate(1, 9).pair.key().clone()),
        registration,
        ..old.clone()
    };
    at_every_fault(&disk, &|store| store.save_recovery(&new), &|disk, succeeded| {
        let found = load(disk).recovery.unwrap();
        assert!(found == new || (found == old && !succeeded));
    });
}

#[test]
fn adopting_published_cas() {
    let (pair, next) = (certificate(1, 2).pair, active_endpoint(2));
    let published = next.trust.roots().unwrap().with(active_endpoint(1).trust.roots());
    let both = active_endpoint(1).trusting(Trust::Roots(published.clone()));
    let adopt = |store: &Store| store.adopt_cas(Some(&pair), &both, &published, &[]);
    assert_changes_atomically(&enrolled(2), &adopt, &Some((pair.clone(), both.clone())));
}

#[test]
fn accepting_other_hardware() {
    let serial = Serial { source: "dmi".into(), value: "2".into() };
    let moved = StoredCertificate { hardware: Some(serial), ..certificate(1, 2) };
    at_every_fault(&enrolled(2), &|store| store.set_hardware(&moved), &|disk, succeeded| {
        let found = load(disk);
        assert!(identity_in(&found) == identity(1, 2));
        assert!(found.current.as_ref() == Some(&moved) || !succeeded);
    });
}

#[test]
fn a_reset_never_brings_an_older_key_back() {
    let (disk, notes) = (enrolled(2), layout().cert_dir.join("notes.txt"));
    store(&disk).keep_token(&token(), &active_endpoint(1), &gw_1()).unwrap();
    store(&disk).save_recovery(&recovery()).unwrap();
    store(&disk).save_pending(&new_key(&certificate(1, 3))).unwrap();
    disk.put(&layout().cert_dir.join(".kubelet-client-2031-01-01-00-00-00.pem.new"), "half a key");
    disk.put(&layout().cert_dir.join("kubelet-client-next.v2.json"), "a newer keylet's key");
    disk.put(&notes, "not keylet's");
    at_every_fault(&disk, &Store::reset, &|disk, succeeded| {
        let found = identity_in(&load(disk));
        assert!(found.is_none() || found == identity(1, 2));
        assert!(!succeeded || disk.files().keys().eq([&notes]));
    });
}

/// To skip the files of a disk that has stopped would look like a box without an identity, or without its key.
#[test]
fn a_load_gives_the_whole_state_or_an_error() {
    let disk = enrolled(2);
    store(&disk).save_pending(&new_key(&certificate(1, 3))).unwrap();
    let expected = load(&disk);
    for fault in [Fault::Hiccup, Fault::Burst, Fault::Dead] {
        for successes in 0..20 {
            disk.fail_after(successes, fault);
            match store(&disk).load() {
                Ok(found) => assert_eq!(
                    (identity_in(&found), &found.pending),
                    (identity_in(&expected), &expected.pending),
                    "{fault:?} after {successes}"
                ),
                Err(error) => assert!(fault == Fault::Dead && matches!(error, StoreError::Read { .. })),
            }
        }
    }
}

#[test]
fn a_passing_read_error_makes_repair_destroy_nothing() {
    let (before, edited) =
        (enrolled(2), Endpoint { server: active_endpoint(2).server, ..active_endpoint(1) });
    let text = before.text(&layout().kubeconfig).unwrap();
    before.put(
        &layout().kubeconfig,
        text.replace(&active_endpoint(1).server.to_string(), &edited.server.to_string()),
    );
    for fault in [Fault::Hiccup, Fault::Burst] {
        for successes in 0..20 {
            let disk = before.fork();
            disk.fail_after(successes, fault);
            let _ = store(&disk).repair();
            assert!(disk.files() == before.files(), "{fault:?} after {successes}");
        }
    }
}

#[test]
fn the_model_disk_exposes_a_missing_sync() {
    let disk = enrolled(1);
    disk.ignore_sync();
    let file = layout().state_dir.join("file");
    keylet_platform::disk::replace_file(&*disk, &file, b"abcd", 0o600).unwrap();
    let outcomes: BTreeSet<_> = disk.power_cuts().iter().map(|disk| disk.read(&file, 4).ok()).collect();
    let expected = [&b""[..], b"\0\0\0\0", b"ab", b"ab\0\0", b"abcd"].map(|bytes| Some(bytes.to_vec()));
    assert!(outcomes.into_iter().eq([None].into_iter().chain(expected)));
}
