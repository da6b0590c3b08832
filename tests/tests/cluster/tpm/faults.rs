//! A TPM that is missing, busy, locked, full or cleared, or that loses power.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::relay::{Fate, SIGN, TpmRelay};
use super::*;

/// The least time after which keylet calls a TPM busy.
const BUSY_AFTER: Duration = Duration::from_secs(10);
const STORAGE_KEY: &str = "restricted|decrypt|fixedtpm|fixedparent|sensitivedataorigin|userwithauth";

#[track_caller]
fn assert_doctor_blames_the_tpm(device: &Device, words: &str) {
    device.run(&["doctor"]).exits(1).mentions(&["FAILED  TPM", words, "remedy: "]);
}

#[test]
fn each_fault_is_a_state_and_a_step_of_doctor_and_none_leads_to_a_file_key() {
    let tpm = Swtpm::with_ek(Ek::P256);
    let relay = TpmRelay::before(&tpm);
    let device = flashed(&image(plane()), &Device::default().name, &relay.settings());
    admin(plane(), &["fleet", "add", &device.name]).success();
    let faults: [(fn() -> Fate, _, _); 7] = [
        (|| Fate::Answered(b""), "TpmUnavailable", "cannot use the TPM"),
        (|| Fate::Refused(0x100), "TpmUnavailable", "not been started"),
        (|| Fate::Refused(0x922), "TpmBusy", "busy"),
        (|| Fate::Refused(0x921), "TpmLocked", "lockout"),
        (|| Fate::Refused(0x101), "TpmFailed", "0x101"),
        (|| Fate::Answered(b"\x80\x01\0\0\0\x0a\0\0\0\0"), "TpmFailed", "malformed"),
        (|| Fate::Answered(b"\x80\x01\0\0\x0f"), "TpmFailed", "malformed"),
    ];
    for (fate, reason, words) in faults {
        relay.decide(move |_| fate());
        assert_doctor_blames_the_tpm(&device, words);
        let daemon = device.daemon();
        device.wait_for_reason(reason);
        stop(daemon);
    }
    assert!(plane().csrs(&device.name).is_empty() && files_with_plain_keys(&device).is_empty());

    // Each command is first answered with RETRY, TESTING and YIELDED.
    let mut codes = [0x922, 0x90a, 0x908, 0].into_iter().cycle();
    relay.decide(move |_| codes.next().filter(|code| *code != 0).map_or(Fate::Passed, Fate::Refused));
    device.run(&["doctor"]).success().mentions(&["signs with a new key", &tpm.ek_hash(Ek::P256)]);
}

#[test]
fn a_device_that_is_no_tpm_is_named_and_left_as_it_is() {
    let device = Device::default();
    device.write("file", "precious");
    for path in ["absent", "file", "."] {
        device.configure(&format!("tpmDevice: {path}"));
        device.run(&["tpm", "identify"]).exits(1).mentions(&["cannot use the TPM at", "`tpmDevice`"]);
    }
    assert_eq!(fs::read_to_string(device.path("file")).unwrap(), "precious");
}

#[test]
fn a_signature_that_does_not_come_holds_up_nothing_else() {
    let tpm = Swtpm::with_ek(Ek::P256);
    let (relay, device) = (TpmRelay::before(&tpm), Device::default());
    device.configure(&format!("{}localProxy: {{listen: 'unix:{}'}}", relay.settings(), device.path("proxy")));
    join_as_device(plane(), &device);
    let (asked, signature) = mpsc::channel();
    relay.decide(
        move |code| if code == SIGN && asked.send(()).is_ok() { Fate::Ignored } else { Fate::Passed },
    );
    let (started, daemon) = (Instant::now(), device.daemon());
    signature.recv_timeout(wait::TIMEOUT).unwrap();

    // The daemon answers while it still waits, which is before it has a problem to show.
    let (status, may_have_given_up) = (device.status(), started.elapsed() >= BUSY_AFTER);
    assert!(status["running"] == true && (status["problem"].is_null() || may_have_given_up), "{status:#}");
    device.wait_for_reason("TpmBusy");

    // The proxy's clients take no thread each while they wait for it.
    let clients = [(); 30].map(|()| {
        let mut client = UnixStream::connect(device.path("proxy")).unwrap();
        client.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
        client.write_all(b"GET /version HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
        client
    });
    for client in clients {
        let reply = io::read_to_string(client).unwrap();
        assert!(reply.starts_with("HTTP/1.1 502"), "{reply}");
    }
    assert!(daemon.proc_status("Threads") < 15);
    drop(signature);
    wait_until_settled(&device);
}

#[test]
fn doctor_says_when_the_endorsement_hierarchy_has_a_password() {
    let tpm = Swtpm::with_ek(Ek::P256);
    let device = flashed(&image(plane()), &Device::default().name, &tpm.settings());
    bind(plane(), &device.name, &tpm.ek_hash(Ek::P256));
    tpm.tool("changeauth -c endorsement secret");

    device.run(&["doctor"]).mentions(&["its endorsement key is locked by a password"]);
    let _daemon = device.daemon();
    device.wait_for_reason("TpmLocked");
    assert_eq!(tpm.failed_guesses(), 0);
}

#[test]
fn with_an_owners_password_the_storage_key_at_its_usual_handle_serves_if_it_has_no_da() {
    let tpm = Swtpm::with_ek(Ek::P256);
    let device = flashed(&image(plane()), &Device::default().name, &tpm.settings());
    bind(plane(), &device.name, &tpm.ek_hash(Ek::P256));
    let put_storage_key = |attributes: &str| {
        tpm.tool(&format!("createprimary -P secret -G rsa2048:aes128cfb -a {attributes} -c parent"));
        tpm.tool("evictcontrol -P secret -c parent 0x81000001");
    };
    tpm.tool("changeauth -c owner secret");
    assert_doctor_blames_the_tpm(&device, "wants a password");
    put_storage_key(STORAGE_KEY);
    assert_doctor_blames_the_tpm(&device, "lacks noDA");

    tpm.tool("evictcontrol -P secret -c 0x81000001");
    put_storage_key(&format!("{STORAGE_KEY}|noda"));
    let persistent = tpm.tool("getcap handles-persistent");
    let daemon = device.daemon();
    wait_until_settled(&device);
    stop(daemon);
    assert_eq!(tpm.tool("getcap handles-persistent"), persistent);
    tpm.openssl("pkey", &format!("-in {} -pubout", device.current_pem().display())).success();
}

#[test]
fn power_cuts_do_not_count_towards_the_lockout_as_they_do_for_an_ordinary_key() {
    let mut tpm = Swtpm::with_ek(Ek::P384);
    let device = box_with(&tpm);
    bind(plane(), &device.name, &tpm.ek_hash(Ek::P384));
    join_as_device(plane(), &device);
    for _ in 0..4 {
        device.run(&["rotate"]).success();
        tpm.cut_power();
        tpm.power_on();
    }
    assert_eq!(tpm.failed_guesses(), 0);

    for _ in 0..3 {
        tpm.tool("createprimary -G ecc -c parent");
        tpm.tool("create -C parent -G ecc");
        tpm.cut_power();
        tpm.power_on();
    }
    tpm.tool("createprimary -G ecc -c parent");
    tpm.try_tool("create -C parent -G ecc").mentions(&["lockout"]);
    device.run(&["rotate"]).success();
}

#[test]
fn what_a_killed_keylet_left_loaded_is_flushed_and_another_programs_key_is_not() {
    const ACTIVATE_CREDENTIAL: u32 = 0x147;
    let tpm = Swtpm::with_ek(Ek::P256);
    let (relay, device) = (TpmRelay::before(&tpm), Device::default());
    device.configure(&relay.settings());
    bind(plane(), &device.name, &tpm.ek_hash(Ek::P256));
    join_as_device(plane(), &device);
    let loaded = |kind: &str| tpm.tool_without_flush(&format!("getcap handles-{kind}")).success().stdout;
    assert_eq!(loaded("transient") + &loaded("loaded-session"), "");
    tpm.tool_without_flush("createprimary -G ecc").success();
    let foreign = || tpm.tool_without_flush("readpublic -c 0x80000000").success().stdout;
    let before = foreign();

    for _ in 0..4 {
        let (reached, activation) = mpsc::channel();
        relay.decide(move |code| {
            if code == ACTIVATE_CREDENTIAL && reached.send(()).is_ok() { Fate::Ignored } else { Fate::Passed }
        });
        let _killed = device.spawn(&["rotate"]);
        activation.recv_timeout(wait::TIMEOUT).unwrap();
    }
    assert_eq!(loaded("loaded-session").lines().count(), 3);
    device.run(&["rotate"]).success();
    assert_eq!(foreign(), before);
}

#[test]
fn enrolment_resumes_after_a_power_cut_at_each_command() {
    let mut tpm = Swtpm::with_ek(Ek::P256);
    let relay = TpmRelay::before(&tpm);
    let device = flashed(&image(plane()), &Device::default().name, &relay.settings());
    bind(plane(), &device.name, &tpm.ek_hash(Ek::P256));
    let has_recovery = || recovery_file(&device)["token"].is_string();
    let mut cuts = 0;
    while !has_recovery() {
        // A flush changes nothing that outlasts a power cut.
        const FLUSH_CONTEXT: u32 = 0x165;
        let ((reached, cut), mut commands) = (mpsc::channel(), 0);
        relay.decide(move |code| {
            commands += usize::from(code != FLUSH_CONTEXT);
            if commands > cuts && reached.send(()).is_ok() { Fate::Ignored } else { Fate::Passed }
        });
        let daemon = device.spawn(&["run"]);
        wait::until("the cut, or the end", || cut.try_recv().is_ok() || has_recovery());
        drop(daemon);
        tpm.cut_power();
        tpm.power_on();
        cuts += 1;
    }
    assert!(cuts > 20, "only {cuts} cuts");
    relay.decide(|_| Fate::Passed);
    let _daemon = device.daemon();
    wait_until_settled(&device);
    let issued = plane().csrs(&device.name).iter().filter(|csr| csr.certificate().is_some()).count();
    assert_eq!((issued, tpm.failed_guesses()), (1, 0));
}

#[test]
fn a_cleared_tpm_whose_name_is_not_bound_says_what_to_do() {
    let tpm = Swtpm::with_ek(Ek::P256);
    let device = box_with(&tpm);
    join_as_device(plane(), &device);
    tpm.tool("clear");
    assert_doctor_blames_the_tpm(&device, "has been cleared");
    let daemon = device.daemon();
    assert!(device.wait_for_reason("TpmKeyLost")["remedy"].as_str().unwrap().contains("fleet forget"));
    device.wait_for_state("rejected");
    stop(daemon);

    admin(plane(), &["fleet", "forget", &device.name]).success();
    join_as_device(plane(), &device);
    device.run(&["doctor"]).success().mentions(&["signs with the box's key"]);
}
