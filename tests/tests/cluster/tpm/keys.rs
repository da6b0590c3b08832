//! `keyStore: tpm`: where the keys are, how they get there, and what other programs still get.

use keylet_tests::{pki, process, tools};

use super::*;
use crate::control_planes;

#[test]
fn openssl_signs_with_the_wrapped_key_on_this_tpm_and_on_no_other() {
    let (tpm, other) = (Swtpm::with_ek(Ek::Rsa), Swtpm::with_ek(Ek::Rsa));
    let device = box_with(&tpm);
    join_as_device(plane(), &device);
    let daemon = device.daemon();
    wait_until_settled(&device);
    device.run(&["status"]).success().mentions(&["in the TPM"]);
    stop(daemon);
    assert_eq!(files_with_plain_keys(&device), Vec::<PathBuf>::new());

    let pair = fs::read_to_string(device.current_pem()).unwrap();
    let (certificate, key) = pair.split_at(pair.find("-----BEGIN TSS2 PRIVATE KEY").unwrap());
    let recovery_key = recovery_file(&device)["key"].as_str().unwrap().to_owned();
    for (tpm, is_own) in [(&other, false), (&tpm, true)] {
        tpm.directory.write("message", "hello");
        for key in [&recovery_key, key] {
            tpm.directory.write("key.pem", key);
            let signed = tpm.openssl("pkeyutl", "-sign -rawin -inkey key.pem -in message -out signature");
            assert_eq!(signed.succeeded(), is_own, "{}", signed.stderr);
        }
    }
    tpm.directory.write("certificate.pem", certificate);
    let verify = "pkeyutl -verify -rawin -certin -inkey certificate.pem -in message -sigfile signature";
    process::run(tpm.program("openssl").args(verify.split(' '))).success();

    // Other tools write the boolean `emptyAuth` as 1, which is not DER.
    let mut der = pki::from_base64(&key.lines().filter(|line| !line.starts_with('-')).collect::<String>());
    let at = der.windows(5).position(|bytes| bytes == [0xa0, 3, 1, 1, 0xff]).unwrap();
    der[at + 4] = 1;
    let label = "TSS2 PRIVATE KEY-----";
    fs::write(
        device.current_pem(),
        format!("{certificate}-----BEGIN {label}\r\n{}\r\n-----END {label}", pki::base64(der)),
    )
    .unwrap();
    assert_eq!(device.status()["identity"], {
        fs::write(device.current_pem(), &pair).unwrap();
        device.status()["identity"].clone()
    });
}

#[test]
fn an_enrolled_box_moves_into_a_late_tpm_by_a_renewal_and_leaves_it_only_when_told() {
    let (mut tpm, device) = (Swtpm::with_ek(Ek::P256), Device::default());
    join_as_device(plane(), &device);
    let daemon = device.daemon();
    device.wait_for_status("recovery", |status| status["recovery"] == true);
    let (first, first_recovery_key) =
        (device.wait_for_certificate(), record(plane(), &device.name)["recoveryKey"].clone());

    tpm.cut_power();
    device.configure(&tpm.settings());
    device.wait_for_reason("TpmUnavailable");
    assert_eq!(device.wait_for_certificate().pin(), first.pin());
    assert_eq!(as_box(plane(), &device, &keylet_tests::http::Message::get("/api")).status, 200);

    tpm.power_on();
    wait_until_settled(&device);
    assert_ne!(record(plane(), &device.name)["recoveryKey"], first_recovery_key);
    assert_eq!(files_with_plain_keys(&device), Vec::<PathBuf>::new());
    stop(daemon);

    device.configure(&format!("tpmDevice: {}", tpm.socket()));
    device.run(&["rotate"]).success();
    assert_eq!(files_with_plain_keys(&device), Vec::<PathBuf>::new());

    device.configure(&tpm.settings().replace("keyStore: tpm", "keyStore: file"));
    let _daemon = device.daemon();
    device
        .wait_for_status("file keys", |it| it["keyInTpm"] == false && recovery_file(&device)["version"] == 1);
    wait::until("a kubeconfig for kubectl", || {
        !fs::read_to_string(device.kubeconfig()).unwrap().contains("exec")
    });
    assert_kubectl_works(plane(), &device);
}

#[test]
fn a_node_may_keep_its_key_in_a_tpm() {
    let (tpm, plane) = (Swtpm::with_ek(Ek::P256), control_planes::kubeadm());
    let device = box_with(&tpm);
    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
    device.run(&["rotate"]).success();
    assert_eq!(device.status()["keyInTpm"], true);
}

#[test]
fn local_programs_are_served_as_before_but_never_with_the_key() {
    let (tpm, plane) = (Swtpm::with_ek(Ek::P256), plane());
    let device = box_with(&tpm);
    let (name, user) = (&device.name, format!("keylet:device:{}", device.name));
    plane.allow_reading(name, &user);
    plane.put_secret(name, "app", &[("password", "hunter2")]);
    for line in [
        "create serviceaccount own",
        "create role tokens --verb=create --resource=serviceaccounts/token",
        &format!("create rolebinding tokens --role=tokens --user={user}"),
    ] {
        process::run(plane.kubectl(plane.admin_kubeconfig()).args(["-n", name]).args(line.split(' ')))
            .success();
    }
    let settings = tpm.settings()
        + "localProxy: {listen: 'unix:proxy'}\ncertificates: [{app: camera, dir: camera}]\n\
           tokens: [{serviceAccount: '{name}/own', audience: a, file: token}]\n\
           volumes: [{secret: '{name}/app', dir: volume}]\n";
    device.configure(&settings.replace("unix:proxy", &format!("unix:{}", device.path("proxy"))));
    device.run(&["config", "check"]).success();
    join_as_device(plane, &device);
    let daemon = device.daemon();
    let _own_process = device.spawn(&["proxy", "--listen", &format!("unix:{}", device.path("own-proxy"))]);
    for file in ["token", "volume/password", "camera/kubeconfig", "proxy", "own-proxy"] {
        wait::until(file, || fs::exists(device.path(file)).unwrap());
    }
    assert_eq!(
        kubectl_user(&mut plane.kubectl(device.path("camera/kubeconfig"))),
        format!("keylet:app:camera:{name}")
    );
    for socket in ["proxy", "own-proxy"] {
        let request = format!(
            "GET /api/v1/namespaces/{name}/secrets/app HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        );
        let ask = format!("cat {} | $0 -t 60 - UNIX:{socket},shut-none", device.write("request", request));
        process::run(device.program("sh").args(["-c", &ask]).arg(tools::socat().unwrap()))
            .mentions(&["200 OK"]);
    }

    let why = ["cannot hand out this box's key", "localProxy"];
    device.run(&["credential"]).exits(1).mentions(&why);
    device.run(&["credential", "--kubeconfig", &device.path("state/kubeconfig")]).exits(1).mentions(&why);
    assert!(kubectl_user(&mut plane.kubectl(device.kubeconfig())).contains(why[0]));
    device.configure(&(tpm.settings() + "outputs: [{dir: out}]"));
    device.run(&["config", "check"]).exits(2).mentions(&why);
    device.wait_for_reason("KeyInTpm");
    assert!(!fs::exists(device.path("out/tls.key")).unwrap());
    stop(daemon);
}
