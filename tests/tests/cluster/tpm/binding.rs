//! A name that is bound to an endorsement key, with real boxes.

use keylet_tests::process;

use super::*;
use crate::control_planes;

fn shown(plane: &ControlPlane, name: &str) -> Value {
    admin(plane, &["fleet", "show", name, "-o", "json"]).success().json()
}

#[track_caller]
fn assert_is_denied(device: &Device, words: &str) {
    let _daemon = device.daemon();
    device.wait_for_status(words, |status| status["problem"]["message"].to_string().contains(words));
}

/// Enrols and renews, and comes back with a blank card and with a cleared TPM.
fn lives_through_the_loss_of_card_and_keys(ek: Ek) {
    let (tpm, plane, image) = (Swtpm::with_ek(ek), plane(), image(plane()));
    let (first_card, hash) = (flashed(&image, &Device::default().name, &tpm.settings()), tpm.ek_hash(ek));
    let name = &first_card.name;
    assert_eq!(first_card.run(&["tpm", "identify"]).success().stdout, format!("{hash}\n"));
    bind(plane, name, &hash);
    admin(plane, &["fleet", "show", name]).success().mentions(&[&format!("{hash} (unproven)")]);

    let daemon = first_card.daemon();
    wait_until_settled(&first_card);
    first_card.run(&["rotate"]).success();
    first_card.run(&["rotate", "--recovery-key"]).success();
    assert_eq!(
        (&shown(plane, name)["ek"], &shown(plane, name)["ekProven"]),
        (&hash.as_str().into(), &true.into())
    );
    let list = admin(plane, &["fleet", "list"]).success().mentions(&[" TPM "]).stdout;
    assert!(list.lines().any(|line| line.starts_with(name.as_str()) && line.contains(" proven")), "{list}");
    stop(daemon);

    let second_card = flashed(&image, name, &tpm.settings());
    let daemon = second_card.daemon();
    wait_until_settled(&second_card);
    stop(daemon);

    // Clearing also removes the endorsement key from its handle.
    tpm.tool("clear");
    let all =
        second_card.run(&["tpm", "identify", "-o", "json"]).success().json()["endorsementKeys"].to_string();
    assert!(all.contains(&hash), "{all}");
    let (old, old_recovery_key) =
        (second_card.wait_for_certificate(), recovery_file(&second_card)["key"].clone());
    let _daemon = second_card.daemon();
    second_card.wait_for_certificate_after(&old);
    wait::until("a new recovery key", || recovery_file(&second_card)["key"] != old_recovery_key);
    wait_until_settled(&second_card);
}

#[test]
fn a_board_with_an_rsa_endorsement_key_needs_no_visit() {
    lives_through_the_loss_of_card_and_keys(Ek::Rsa);
}

#[test]
fn a_board_with_a_p256_endorsement_key_needs_no_visit() {
    lives_through_the_loss_of_card_and_keys(Ek::P256);
}

#[test]
fn a_board_with_a_p384_endorsement_key_needs_no_visit() {
    lives_through_the_loss_of_card_and_keys(Ek::P384);
}

#[test]
fn without_recovery_a_cleared_tpm_comes_back_from_the_images_token() {
    let (tpm, plane) = (Swtpm::with_ek(Ek::P256), &prepared(long_lived(), &[]));
    let device = flashed(&image(plane), "box-1", &tpm.settings());
    let _controller = Controller::start(plane, &[]);
    bind(plane, "box-1", &tpm.ek_hash(Ek::P256));
    let _daemon = device.daemon();
    device.wait_for_status("enrolment", is_healthy);
    let old = device.wait_for_certificate();
    tpm.tool("clear");
    device.run(&["rotate"]);
    device.wait_for_certificate_after(&old);
    assert!(shown(plane, "box-1")["events"].to_string().contains("Reenrolled"));
}

#[test]
fn a_copy_of_the_card_is_useless_on_another_board_and_a_retired_board_stays_out() {
    let (tpm, other_tpm, plane, image) =
        (Swtpm::with_ek(Ek::Rsa), Swtpm::with_ek(Ek::Rsa), plane(), image(plane()));
    let device = flashed(&image, &Device::default().name, &tpm.settings());
    bind(plane, &device.name, &tpm.ek_hash(Ek::Rsa));
    let daemon = device.daemon();
    wait_until_settled(&device);
    stop(daemon);
    // The controller notes the end of a certificate in its own time.
    let keys =
        || ["enrolledKey", "recoveryKey", "recoveredKey"].map(|key| record(plane, &device.name)[key].take());
    let before = keys();

    let copy = flashed(&image, &device.name, &other_tpm.settings());
    process::run(copy.program("cp").arg("-a").arg(device.state_dir()).arg(".")).success();
    assert_is_denied(&copy, "is bound to another TPM");
    assert_eq!(copy.wait_for_certificate().pin(), device.wait_for_certificate().pin());
    assert_is_denied(&flashed(&image, &device.name, ""), "needs `keyStore: tpm`");
    assert_eq!(keys(), before);

    admin(plane, &["fleet", "retire", &device.name]);
    assert_is_denied(&flashed(&image, &device.name, &tpm.settings()), "is retired");
}

#[test]
fn a_box_in_service_is_bound_and_later_recovers_with_its_tpm() {
    let (tpm, mut plane, device) =
        (Swtpm::with_ek(Ek::P256), prepared(long_lived(), &["--recovery"]), Device::default());
    let _controller = Controller::start(&plane, &[]);
    join_as_device(&plane, &device);
    let daemon = device.daemon();
    device.wait_for_status("recovery", |status| status["recovery"] == true);
    bind(&plane, &device.name, &tpm.ek_hash(Ek::P256));
    device.run(&["rotate"]).exits(1).mentions(&["needs `keyStore: tpm`"]);
    // That leaves a next recovery key in a file, which can never be registered.
    let rotation = device.spawn(&["rotate", "--recovery-key"]);
    wait::until("the next recovery key", || recovery_file(&device)["nextKey"].is_string());
    drop((rotation, daemon));

    device.configure(&tpm.settings());
    let daemon = device.daemon();
    wait_until_settled(&device);
    assert_eq!(files_with_plain_keys(&device), Vec::<PathBuf>::new());
    stop(daemon);
    plane.sign_for(control_planes::SHORT_LIFETIME_SECONDS);
    device.run(&["rotate"]).success();
    let old = device.wait_for_certificate();
    device.wait_for_state("expired");
    let _daemon = device.daemon();
    device.wait_for_certificate_after(&old);
    assert_eq!(shown(&plane, &device.name)["recoveries"], 1);
}

#[test]
fn the_inventory_takes_a_hash_for_one_device_and_none_for_a_node() {
    let (plane, desk, hash) = (&prepared(long_lived(), &[]), Device::default(), "0f".repeat(32));
    let add = |line: &str| admin(plane, &format!("fleet add {line}").split(' ').collect::<Vec<_>>());
    let csv = |text: &str| add(&format!("--from {}", desk.write("boxes.csv", text)));
    add(&format!("a --identity node --tpm-ek {hash}"))
        .exits(2)
        .mentions(&["renews a node's certificate for any key"]);
    add(&format!("a b --tpm-ek {hash}")).exits(2).mentions(&["for one name"]);
    add("a --tpm-ek sha256:0f").exits(2).mentions(&["keylet tpm identify"]);
    csv("name,ek\na,sha1:00\n").exits(2).mentions(&["row 2", "column ek"]);

    csv(&format!("Name;EK\r\na;{}\r\nb;\r\n", hash.to_uppercase())).success().mentions(&["2 added"]);
    let exported = admin(plane, &["fleet", "list", "-o", "csv"]).success().stdout;
    csv(&exported).success().mentions(&["2 unchanged"]);
    admin(plane, &["fleet", "forget", "a"]).success().mentions(&["had seen no box"]);
    csv(&exported).success().mentions(&["1 added"]);
    assert_eq!(
        (&shown(plane, "a")["ek"], &shown(plane, "b")["ek"]),
        (&format!("sha256:{hash}").into(), &Value::Null)
    );
}
