//! Keys in a TPM and names that are bound to one, where a release is still in use.

use std::fs;

use keylet_tests::tpm::{Ek, Swtpm};
use keylet_tests::{Device, wait};

use super::{bare_with_long_certificates, for_each_release};
use crate::controller::{Controller, controller_token, prepared};

/// The contents of each file that holds a key of a TPM.
fn wrapped_keys(device: &Device) -> Vec<String> {
    let files = ["state", "state/pki"].into_iter().flat_map(|dir| fs::read_dir(device.path(dir)).unwrap());
    let files = files.map(|entry| entry.unwrap().path()).filter(|path| !path.is_symlink());
    let mut texts: Vec<_> = files.filter_map(|path| fs::read_to_string(path).ok()).collect();
    texts.retain(|text| text.contains("TSS2 PRIVATE KEY"));
    texts.sort();
    texts
}

#[test]
fn a_rollback_destroys_no_wrapped_key_even_if_it_enrols_anew() {
    for_each_release(|release, present| {
        let (tpm, plane) =
            (Swtpm::with_ek(Ek::P256), &prepared(bare_with_long_certificates(), &["--recovery"]));
        let (_controller, mut device) = (Controller::start(plane, &[]), Device::default());
        device.configure(&tpm.settings());
        present.install_on(&mut device);
        present.enrol(plane, &device, "device");
        let daemon = device.daemon();
        device.wait_for_status("recovery", |status| status["recovery"] == true);
        daemon.terminate();
        let (keys, certificate) = (wrapped_keys(&device), device.wait_for_certificate());
        assert_eq!(keys.len(), 2);

        release.install_on(&mut device);
        let daemon = device.daemon();
        device.wait_for_reason("RequestDenied");
        daemon.terminate();
        assert_eq!(wrapped_keys(&device), keys);
        present.install_on(&mut device);
        let daemon = device.daemon();
        device.wait_for_status("its identity", |it| it["lastContact"].is_string() && it["recovery"] == true);
        assert_eq!(device.wait_for_certificate().pin(), certificate.pin());
        daemon.terminate();

        release.install_on(&mut device);
        present.admin(plane, &format!("fleet forget {}", device.name)).success();
        present.enrol(plane, &device, "device");
        let daemon = device.daemon();
        device.run(&["rotate"]).success();
        device.wait_for_reason("StateUnwritable");
        daemon.terminate();
        assert_eq!(wrapped_keys(&device), keys);
    });
}

#[test]
fn a_released_controller_approves_nothing_for_a_bound_name_and_serves_an_unbound_tpm() {
    for_each_release(|release, present| {
        let (tpm, plane) = (Swtpm::with_ek(Ek::P256), &prepared(bare_with_long_certificates(), &[]));
        let host = release.device();
        let kubeconfig =
            host.write("kubeconfig", plane.kubeconfig().token(&controller_token(plane)).to_string());
        let _controller = host.spawn(&["controller", "--kubeconfig", &kubeconfig]);
        let bind = |device: &Device| {
            present
                .admin(plane, &format!("fleet add {} --tpm-ek {}", device.name, tpm.ek_hash(Ek::P256)))
                .success();
        };
        let (enrolled, listed) = (present.device(), present.device());
        enrolled.configure(&tpm.settings());
        present.enrol(plane, &enrolled, "device");
        enrolled.run(&["rotate"]).success();

        bind(&enrolled);
        enrolled.run(&["rotate"]).exits(1).mentions(&["denied"]);
        bind(&listed);
        let create =
            format!("token create --for {} --identity device --print-bootstrap-kubeconfig", listed.name);
        listed.write("bootstrap.kubeconfig", present.admin(plane, &create).success().stdout);
        let _daemon = listed.daemon();
        listed.wait_for_reason("RequestDenied");
        wait::until("no CSR to be pending", || plane.csrs(&listed.name).iter().all(|csr| !csr.is_pending()));
        assert!(listed.certificate().is_none());
    });
}
