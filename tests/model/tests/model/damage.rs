//! How the store handles damaged files and an operator's edits, and which old certificates it deletes.

use std::path::Path;
use std::sync::Arc;

use keylet::store::{Layout, Store, StoredCertificate};
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::pki::CertifiedKey;
use keylet_kube::transport::Trust;
use keylet_model::disk::{Damage, Entry, ModelDisk};
use keylet_model::fixtures::{STATE_DIR, gw_1, layout, store, token};
use keylet_platform::machine::Serial;

use crate::store_helpers::*;

/// A copy of `disk` for each thing that can happen to all of `files`.
fn damaged(disk: &ModelDisk, files: &[&Path]) -> Vec<Arc<ModelDisk>> {
    let copy = |damage: Option<Damage>| {
        let copy = disk.fork();
        for file in files {
            match damage {
                Some(damage) => copy.put(file, damage.apply(disk.text(file).unwrap().as_bytes())),
                None => copy.set(file, None),
            }
        }
        copy
    };
    Damage::ALL.map(Some).into_iter().chain([None]).map(copy).collect()
}

#[test]
fn damage_to_any_one_file_costs_one_certificate_at_most() {
    let undamaged = enrolled(2);
    store(&undamaged).keep_token(&token(), &active_endpoint(1), &gw_1()).unwrap();
    store(&undamaged).save_pending(&staged(&certificate(1, 3))).unwrap();
    assert_eq!(undamaged.files().len(), 8);
    for file in undamaged.files().keys() {
        let expected = if *file == dated_files(&undamaged)[1] { identity(1, 1) } else { identity(1, 2) };
        for disk in damaged(&undamaged, &[file]) {
            let found = load(&disk);
            assert!(identity_in(&found) == expected, "{file:?}");
            assert_eq!(found.identity, Some(gw_1()));
            assert!(expected == identity(1, 2) || !found.damage.is_empty(), "the fall-back is not reported");
            assert_repairs(&disk);
            renew(&store(&disk), &certificate(1, 4), &active_endpoint(1)).unwrap();
            let renewed = load(&disk);
            assert!(identity_in(&renewed) == identity(1, 4) && renewed.damage.is_empty());
        }
    }
}

#[test]
fn a_bad_sector_under_any_file_stops_neither_loading_nor_renewal() {
    let undamaged = enrolled(2);
    store(&undamaged).save_pending(&new_key(&certificate(1, 3))).unwrap();
    for file in undamaged.files().keys() {
        let disk = undamaged.fork();
        disk.make_unreadable(file);
        let is_current = [&layout().current(), &dated_files(&disk)[1]].contains(&file);
        assert!(identity_in(&load(&disk)) == identity(1, if is_current { 1 } else { 2 }), "{file:?}");
        store(&disk).repair().unwrap();
        assert!(!load(&disk).needs_repair);
        renew(&store(&disk), &certificate(1, 4), &active_endpoint(1)).unwrap();
        assert!(identity_in(&load(&disk)) == identity(1, 4) && load(&disk).damage.is_empty());
        assert_repairs(&disk);
    }
}

#[test]
fn a_file_cut_at_any_length_is_either_complete_or_skipped() {
    let undamaged = enrolled(2);
    for file in undamaged.files().keys() {
        let text = undamaged.text(file).unwrap();
        for length in 0..text.len() {
            let disk = undamaged.fork();
            disk.put(file, &text[..length]);
            let found = load(&disk);
            let number = if found.current == Some(certificate(1, 1)) { 1 } else { 2 };
            assert!(identity_in(&found) == identity(1, number), "{file:?} at {length}");
            assert!(found.edited_endpoints.is_empty(), "{file:?} at {length} passes for an edit");
        }
    }
}

#[test]
fn with_both_certificates_lost_the_token_and_the_name_remain() {
    let undamaged = enrolled(2);
    store(&undamaged).keep_token(&token(), &active_endpoint(1), &gw_1()).unwrap();
    let files = dated_files(&undamaged);
    for disk in damaged(&undamaged, &[&files[0], &files[1]]) {
        let found = load(&disk);
        assert!(found.current.is_none() && !found.damage.is_empty());
        assert_eq!((found.active_endpoint, found.identity), (Some(active_endpoint(1)), Some(gw_1())));
        assert_repairs(&disk);
        let access = KubeconfigSource::file(layout().kept_token()).load(&*disk, &mut Vec::new()).unwrap();
        assert_eq!(access.login.credential, (&token()).into());
        renew(&store(&disk), &certificate(1, 3), &access.endpoint).unwrap();
        assert!(identity_in(&load(&disk)) == identity(1, 3));
    }
}

#[test]
fn the_previous_certificate_comes_back_with_its_own_cluster() {
    let undamaged = enrolled(1);
    renew(&store(&undamaged), &certificate(2, 2), &active_endpoint(2)).unwrap();
    for disk in damaged(&undamaged, &[&dated_files(&undamaged)[1]]) {
        assert!(identity_in(&load(&disk)) == identity(1, 1));
        assert_repairs(&disk);
        assert_eq!(load(&disk).edited_endpoints, [active_endpoint(2)]);
    }
}

#[test]
fn a_flipped_bit_in_the_signature_is_noticed() {
    let (disk, pair) = (enrolled(2), certificate(1, 2).pair);
    let mut der = pair.leaf().der.to_vec();
    *der.last_mut().unwrap() ^= 1;
    let flipped =
        CertifiedKey::new(vec![keylet_kube::pki::Certificate::from_der(&der).unwrap()], pair.key().clone());
    disk.put(&dated_files(&disk)[1], flipped.unwrap().to_pem().expose());
    assert!(identity_in(&load(&disk)) == identity(1, 1));
}

#[test]
fn an_edit_is_offered_and_left_in_place_even_if_it_names_the_former_cluster() {
    let disk = enrolled(1);
    let former = [layout().ca(), layout().kubeconfig].map(|file| (disk.text(&file).unwrap(), file));
    renew(&store(&disk), &certificate(2, 2), &active_endpoint(2)).unwrap();
    former.iter().for_each(|(text, file)| disk.put(file, text));
    let found = load(&disk);
    assert_eq!(
        (found.active_endpoint, found.edited_endpoints.first()),
        (Some(active_endpoint(2)), Some(&active_endpoint(1)))
    );
    assert!(!found.needs_repair);
}

#[test]
fn two_certificates_are_kept_whatever_the_clock_does() {
    let disk = from_kubelet();
    let foreign = layout().cert_dir.join("kubelet-server-2030-01-01-00-00-00.pem");
    disk.put(&foreign, "another program's");
    disk.put(&layout().cert_dir.join(".kubelet-client-2020-01-01-00-00-00.pem.new"), "half a key");
    for numbers in [3, 9, 5, 4, 10].windows(2) {
        let [previous, next] = [0, 1].map(|index| certificate(1, numbers[index]));
        renew(&store(&disk), &next, &active_endpoint(1)).unwrap();
        assert_eq!(load(&disk).time_floor, Some(next.validity.not_before));
        assert_eq!(load(&disk).current.as_ref(), Some(&next));
        assert_eq!(dated_pairs(&disk), [previous.pair, next.pair]);
        assert_eq!(disk.files().len(), 7);
    }
    assert!(disk.text(&foreign).is_some());
}

#[test]
fn the_keys_of_other_hardware_are_never_pruned() {
    let disk = ModelDisk::new();
    for number in 1..=7 {
        let serial = Serial { source: "dmi".into(), value: if number <= 2 { "a" } else { "b" }.into() };
        renew(
            &store(&disk),
            &StoredCertificate { hardware: Some(serial), ..certificate(1, number) },
            &active_endpoint(1),
        )
        .unwrap();
    }
    assert_eq!(dated_pairs(&disk), [1, 2, 6, 7].map(|number| certificate(1, number).pair));
}

#[test]
fn a_given_name_is_noted_once_and_outlives_renewals() {
    let disk = enrolled(1);
    for (number, was_given) in [(2, true), (3, false)] {
        assert_ne!(load(&disk).name_was_given, was_given);
        store(&disk).set_name_was_given(was_given).unwrap();
        renew(&store(&disk), &certificate(1, number), &active_endpoint(1)).unwrap();
        let writes = disk.writes();
        store(&disk).set_name_was_given(was_given).unwrap();
        assert_eq!((load(&disk).name_was_given, disk.writes()), (was_given, writes));
    }
}

#[test]
fn retired_cas_are_remembered_until_they_are_trusted_again() {
    let pin = |cluster| match active_endpoint(cluster).trust {
        Trust::Roots(bundle) => bundle.certificates()[0].pin,
        trust => panic!("{trust:?}"),
    };
    let (disk, pair) = (from_kubelet(), certificate(2, 4).pair);
    renew(&store(&disk), &certificate(2, 4), &active_endpoint(2)).unwrap();
    assert_eq!(load(&disk).retired_cas, [pin(1)]);
    store(&disk).set_active_endpoint(&pair, &active_endpoint(1)).unwrap();
    assert_eq!(load(&disk).retired_cas, [pin(2)]);
    (3..=20).for_each(|cluster| store(&disk).set_active_endpoint(&pair, &active_endpoint(cluster)).unwrap());
    renew(&store(&disk), &certificate(20, 5), &active_endpoint(20)).unwrap();
    assert_eq!(load(&disk).retired_cas, (4..20).map(pin).collect::<Vec<_>>());
}

#[test]
fn only_the_ca_is_readable_by_others() {
    let disk = enrolled(2);
    store(&disk).keep_token(&token(), &active_endpoint(1), &gw_1()).unwrap();
    store(&disk).save_pending(&new_key(&certificate(1, 3))).unwrap();
    let is_open = |entry: &Entry| matches!(entry, Entry::File { mode, .. } if *mode != 0o600);
    assert!(
        disk.files().iter().filter(|(_, entry)| is_open(entry)).map(|(file, _)| file).eq([&layout().ca()])
    );
}

#[test]
fn files_that_were_put_elsewhere_are_found_again() {
    let disk = ModelDisk::new();
    let elsewhere =
        Layout { cert_dir: "/data/pki".into(), kubeconfig: "/etc/kubelet.conf".into(), ..layout() };
    renew(&Store::new(disk.clone(), elsewhere.clone()), &certificate(1, 1), &active_endpoint(1)).unwrap();
    for disk in disk.power_cuts() {
        let store = Store::open(disk, Path::new(STATE_DIR)).unwrap();
        assert_eq!(*store.layout(), elsewhere);
        let found = store.load().unwrap();
        assert!(identity_in(&found) == identity(1, 1) && !found.needs_repair);
    }
}
