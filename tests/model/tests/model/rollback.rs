//! State that an older or a newer keylet wrote loads, and survives this version's writes.

use std::path::Path;
use std::sync::Arc;

use keylet::settings::Settings;
use keylet::store::{RecoveryCredentials, StoredCertificate};
use keylet_core::time::ClusterTime;
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::pki::KeyStore;
use keylet_model::disk::{Entry, Fault, ModelDisk};
use keylet_model::fixtures::{STATE_DIR, gw_1, layout, store, token};
use keylet_platform::machine::Serial;
use serde_json::{Value, json};

use crate::store_helpers::*;

/// Every version must load this directory. Add a sample for a new format; never change this one.
fn format_1() -> Arc<ModelDisk> {
    disk_from(include_str!("../../samples/state-v1.txt"))
}

fn disk_from(sample: &str) -> Arc<ModelDisk> {
    let disk = ModelDisk::new();
    for section in sample.split("\n==> ").skip(1) {
        let (title, text) = section.split_once('\n').unwrap();
        match title.split_once(" -> ") {
            Some((name, target)) => {
                disk.set(&Path::new(STATE_DIR).join(name), Some(Entry::Link(target.into())))
            }
            None => disk.put(&Path::new(STATE_DIR).join(title), text),
        }
    }
    disk
}

fn serial() -> Option<Serial> {
    Some(Serial { source: "devicetree".into(), value: "10000000c0ffee01".into() })
}

fn json_in(disk: &ModelDisk, file: &Path) -> Value {
    serde_json::from_str(&disk.text(file).unwrap()).unwrap()
}

fn unknown_value() -> Value {
    json!({"list": [1, -2.5, "3", null, true, {"<<": "no"}], "text": "é\n\"😀\u{7f}", "empty": {}})
}

/// Raises the version, and adds a member to each of the objects at `places`.
fn make_newer(disk: &ModelDisk, file: &Path, places: &[&str]) {
    let mut document = json_in(disk, file);
    document["version"] = 99.into();
    for place in places {
        document.pointer_mut(place).unwrap()["novel"] = unknown_value();
    }
    disk.put(file, document.to_string());
}

fn assert_still_newer(disk: &ModelDisk, file: &Path, places: &[&str]) {
    let document = json_in(disk, file);
    assert_eq!(document["version"], 99);
    for place in places {
        assert_eq!(document.pointer(place).unwrap()["novel"], unknown_value(), "at {place:?}");
    }
}

#[test]
fn format_1_loads_as_it_is() {
    let disk = format_1();
    let found = load(&disk);
    assert!(found.damage.is_empty() && found.edited_endpoints.is_empty() && !found.needs_repair);
    assert_eq!(found.identity, Some(gw_1()));
    assert_eq!(found.time_floor, Some(ClusterTime::from_seconds(1_924_992_000)));

    let (active_endpoint, current, pending) =
        (found.active_endpoint.unwrap(), found.current.unwrap(), found.pending.unwrap());
    assert_eq!(active_endpoint.server.to_string(), "https://cluster-2.example:6443");
    assert_eq!(active_endpoint.tls_name.as_ref().unwrap().to_string(), "kubernetes");
    assert_eq!(
        active_endpoint.proxy.as_ref().unwrap().with_password().expose(),
        "http://user:example@proxy.example:3128"
    );
    assert_eq!((current.validity.issued_at, current.validity.capped), (ClusterTime(1_924_993_234_000), true));
    assert_eq!(pending.candidate.unwrap().1.issued_at, ClusterTime(1_940_761_234_000));
    assert_eq!([current.hardware, pending.hardware], [serial(), serial()]);
    let kept = KubeconfigSource::file(layout().kept_token()).load(&*disk, &mut Vec::new()).unwrap();
    assert_eq!((kept.endpoint, kept.login.credential), (active_endpoint, (&token()).into()));

    disk.put(&dated_files(&disk)[1], "");
    assert_eq!(load(&disk).active_endpoint.unwrap().server.to_string(), "https://cluster-1.example:6443");
}

#[test]
fn format_2_loads_as_it_is_without_its_tpm() {
    let found = load(&disk_from(include_str!("../../samples/state-v2.txt")));
    assert!(found.damage.is_empty() && found.edited_endpoints.is_empty() && !found.needs_repair);
    assert_eq!(found.key_store(&Settings::default()), KeyStore::Tpm);
    let (current, pending, recovery) =
        (found.current.unwrap(), found.pending.unwrap(), found.recovery.unwrap());
    assert_eq!(recovery.registration.unwrap().identity.subject(), current.pair.leaf().subject);
    for key in [current.pair.key(), &pending.key, &recovery.key, &recovery.next_key.unwrap()] {
        assert_eq!(key.store(), KeyStore::Tpm);
    }
}

#[test]
fn unknown_members_of_state_json_load_and_survive_every_write() {
    let (disk, file) = (format_1(), layout().state_file());
    let before = load(&disk);
    let places = ["", "/cluster", "/certificates/1", "/certificates/1/hardware"];
    make_newer(&disk, &file, &places);
    assert_eq!(load(&disk), before);

    let (store, current) = (store(&disk), before.current.unwrap());
    store.keep_token(&token(), &active_endpoint(2), &gw_1()).unwrap();
    store.set_hardware(&current).unwrap();
    store.set_active_endpoint(&current.pair, &active_endpoint(3)).unwrap();
    store.repair().unwrap();
    assert_still_newer(&disk, &file, &places);
    renew(&store, &StoredCertificate { hardware: serial(), ..certificate(3, 4) }, &active_endpoint(3))
        .unwrap();
    assert_still_newer(&disk, &file, &["", "/cluster", "/certificates/0", "/certificates/0/hardware"]);
}

#[test]
fn a_passing_read_error_does_not_cost_the_unknown_members() {
    let (before, file) = (enrolled(2), layout().state_file());
    make_newer(&before, &file, &[""]);
    for successes in 0..100 {
        let disk = before.fork();
        disk.fail_after(successes, Fault::Burst);
        let _ = renew(&store(&disk), &certificate(1, 3), &active_endpoint(1));
        assert_still_newer(&disk, &file, &[""]);
    }
}

#[test]
fn a_newer_pending_key_is_resumed_and_then_set_aside() {
    let (disk, file) = (enrolled(1), layout().pending());
    let next = StoredCertificate { hardware: serial(), ..certificate(1, 2) };
    store(&disk).save_pending(&new_key(&next)).unwrap();
    make_newer(&disk, &file, &["", "/hardware"]);
    assert_eq!(load(&disk).pending, Some(new_key(&next)));
    store(&disk).save_pending(&staged(&next)).unwrap();
    assert_still_newer(&disk, &file, &["", "/hardware"]);
    store(&disk).promote(&next, &active_endpoint(1)).unwrap();
    assert_still_newer(&disk, &file.with_extension("v99.json"), &["", "/hardware"]);
}

#[test]
fn newer_files_that_cannot_be_understood_are_neither_corrupt_nor_deleted() {
    let (disk, layout) = (enrolled(1), layout());
    let opaque = json!({"version": 99, "key": {"hsm": 7}, "novel": unknown_value()}).to_string();
    let unknown = layout.cert_dir.join("kubelet-client-novel.bin");
    for file in [&layout.pending(), &layout.state_file(), &unknown] {
        disk.put(file, &opaque);
    }
    let found = load(&disk);
    assert!(found.damage.is_empty() && found.pending.is_none() && identity_in(&found) == identity(1, 1));
    assert_repairs(&disk);
    (2..5).for_each(|number| renew(&store(&disk), &certificate(1, number), &active_endpoint(1)).unwrap());
    assert_still_newer(&disk, &layout.state_file(), &[""]);
    for file in [layout.pending().with_extension("v99.json"), unknown] {
        assert_eq!(disk.text(&file).as_ref(), Some(&opaque));
    }
}

#[test]
fn unknown_settings_are_reported_and_the_rest_apply() {
    let text = b"novel: {a: [1]}\nexpirationSeconds: 600\noutputs:\n- dir: /out\n  novel: 1\n";
    let settings = Settings::parse(text, Path::new("/config.yaml")).unwrap();
    assert_eq!((settings.expiration_seconds, settings.outputs.len()), (Some(600), 1));
    assert_eq!(settings.unknown_keys.len(), 2);
}

#[test]
fn version_1_of_the_recovery_file_opens_whole_and_a_newer_one_is_not_harmed() {
    let (disk, file) = (format_1(), layout().recovery());
    disk.put(&file, include_str!("../../samples/recovery-v1.json"));
    let sample = json_in(&disk, &file);

    let found = load(&disk).recovery.unwrap();

    let registration = found.registration.clone().unwrap();
    assert_eq!(registration.identity.subject().common_name, "keylet:device:gw-1");
    assert_eq!((registration.token.id(), &found.hardware), ("abcdef", &serial()));
    assert_eq!(found.key.to_pem().expose(), sample["key"]);
    assert_eq!(found.next_key.as_ref().unwrap().to_pem().expose(), sample["nextKey"]);

    make_newer(&disk, &file, &["", "/hardware"]);
    store(&disk).save_recovery(&RecoveryCredentials { next_key: None, ..found.clone() }).unwrap();
    assert_still_newer(&disk, &file, &["", "/hardware"]);

    let unreadable = r#"{"version": 99, "key": {"sealed": "by an HSM"}}"#;
    disk.put(&file, unreadable);
    assert!(load(&disk).damage.is_empty() && store(&disk).save_recovery(&found).is_err());
    assert_eq!(disk.text(&file).unwrap(), unreadable);
}

#[test]
fn saving_what_another_version_wrote_replaces_no_file() {
    let (disk, layout) = (format_1(), layout());
    disk.put(&layout.recovery(), include_str!("../../samples/recovery-v1.json"));
    // The same members in another order, as an editor on Windows would save them.
    for file in [layout.state_file(), layout.pending(), layout.recovery()] {
        let sorted = serde_json::to_string_pretty(&json_in(&disk, &file)).unwrap();
        disk.put(&file, format!("\u{feff}{}", sorted.replace('\n', "\r\n")));
    }
    let texts = || [layout.state_file(), layout.pending(), layout.recovery()].map(|file| disk.text(&file));
    let (before, found, store) = (texts(), load(&disk), store(&disk));
    assert!(found.damage.is_empty());

    store.set_hardware(found.current.as_ref().unwrap()).unwrap();
    store.set_active_endpoint(&found.current.unwrap().pair, &found.active_endpoint.unwrap()).unwrap();
    store.save_pending(&found.pending.unwrap()).unwrap();
    store.save_recovery(&found.recovery.unwrap()).unwrap();

    assert_eq!(texts(), before);
}

#[test]
fn a_member_of_the_wrong_type_spoils_no_other_and_survives_a_write() {
    let (disk, file) = (format_1(), layout().state_file());
    let before = load(&disk);
    let mut document = json_in(&disk, &file);
    document["timeFloor"] = unknown_value();
    document["retiredCas"] = json!([7, "not a pin", document["certificates"][0]["key"]]);
    document["certificates"][0] = json!("not an entry");
    document["certificates"][1]["hardware"]["serial"] = json!([]);
    disk.put(&file, document.to_string());

    let found = load(&disk);
    assert!(found.damage.is_empty() && !found.needs_repair);
    assert_eq!((found.time_floor, found.retired_cas.len()), (None, 1));
    assert_eq!(found.current, before.current.map(|current| StoredCertificate { hardware: None, ..current }));
    assert_eq!(found.active_endpoint, before.active_endpoint);

    store(&disk).set_name_was_given(true).unwrap();
    document["nameWasGiven"] = true.into();
    assert_eq!(json_in(&disk, &file), document);
}
