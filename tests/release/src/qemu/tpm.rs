//! The scenario of the packaged service with its keys behind a real `/dev/tpmrm0`, and its name bound to that TPM.

use std::thread::sleep;
use std::time::Instant;

use keylet_tests::tpm::{Ek, Swtpm};
use keylet_tests::{ControlPlane, Device, wait};

use super::guest::Guest;
use super::machine::TPM_ADDRESS;
use super::{PowerCuts, QemuConfig, plane_options};
use crate::runner::{report_figure, step};

/// Each cut costs a boot of systemd. This is one more than would lock a TPM out if they counted as failed guesses.
const LEAST_CUTS: usize = 4;

/// It has a control plane of its own, since a controller would change what the other guests see.
pub fn run(guest: &mut Guest, cuts: &PowerCuts, config: &QemuConfig) {
    let (plane, mut tpm) = (&ControlPlane::start(plane_options()).unwrap(), Swtpm::with_ek(Ek::Rsa));
    let (guest, ek) = (&mut guest.copy_for(plane), tpm.ek_hash(Ek::Rsa));
    let (desk, kubeconfig) =
        (Device { binary: Some(config.host_binary.clone()), ..Device::default() }, plane.admin_kubeconfig());
    let admin = |line: &str| {
        desk.spawn(&format!("{line} --kubeconfig {}", kubeconfig.display()).split(' ').collect::<Vec<_>>())
    };
    admin("cluster init --recovery").finish().success();
    let _controller = admin("controller");
    guest.hardware.tpm_socket = Some(tpm.socket());

    step("the_service_waits_for_a_late_tpm_and_enrols_with_it", || {
        admin(&format!("fleet add {} --tpm-ek {ek}", guest.name)).finish().success();
        let token = admin("token create --for * --identity device --listed-only").finish().success().stdout;
        let intended = serde_json::json!([{"name": "keylet", "extension": {"identity": "device"}}]);
        let bootstrap = plane.kubeconfig().server(&format!("https://{}", super::machine::SERVER_ADDRESS));
        guest.power_on();
        guest.write(
            "/etc/keylet/bootstrap.kubeconfig",
            "600",
            &bootstrap.token(token.trim()).user("extensions", intended).to_string(),
        );
        guest.write("/etc/keylet/config.yaml", "644", "keyStore: tpm\n");
        start_systemd(guest);
        guest.wait_for_reason("TpmUnavailable");
        plug_in_tpm(guest);
        guest.wait_for_status("recovery", |status| status["keyInTpm"] == true && status["recovery"] == true);
        assert_eq!(guest.sh("keylet tpm identify"), ek);
        guest.sh("keylet doctor; ! grep -rl 'BEGIN PRIVATE KEY' /var/lib/keylet");
        guest.report_memory("with a TPM");
        // The token must not stand in for an identity that a cut has lost.
        guest.sh("systemctl stop keylet-bootstrap.path; rm /etc/keylet/bootstrap.kubeconfig; sync");
    });
    step("power_cuts_lose_no_identity_and_do_not_lock_the_tpm_out", || {
        let (count, mut random) = (LEAST_CUTS.max(cuts.count / 4), fastrand::Rng::with_seed(cuts.seed));
        report_figure(&format!("{count} cuts with --seed {}", cuts.seed));
        for _ in 0..count {
            let start = Instant::now();
            guest.sh("keylet rotate");
            guest.machine().start("while keylet rotate; do :; done");
            sleep(start.elapsed().mul_f64(random.f64()));
            guest.cut_power();
            tpm.cut_power();
            tpm.power_on();
            assert_eq!(tpm.failed_guesses(), 0);
            guest.power_on();
            plug_in_tpm(guest);
            guest.start_systemd();
            wait::until("the server's answer", || guest.wait_for_health()["lastContact"].is_string());
        }
        guest.sh("keylet rotate");
        let shown = admin(&format!("fleet show {} -o json", guest.name)).finish().success().json();
        assert!(shown["ekProven"] == true && shown["recoveries"] == 0, "{shown:#}");
    });
}

/// The guest has no kmod, so this stands in for `modprobe@tpm.service`.
const LOAD_DRIVER: &str = "test -d /sys/class/tpmrm || insmod /packages/tpm/tpm.ko";

fn start_systemd(guest: &mut Guest) {
    guest.sh(LOAD_DRIVER);
    guest.start_systemd();
}

/// The guest has no udev either, so this also does what the package's rule says.
fn plug_in_tpm(guest: &mut Guest) {
    guest.sh(&format!(
        "{LOAD_DRIVER}; insmod /packages/tpm/tpm_vtpm_proxy.ko
         setsid perl /packages/tpm-bridge.pl {TPM_ADDRESS} >/dev/console 2>&1 &"
    ));
    guest.until("chgrp tss /dev/tpmrm0; chmod 660 /dev/tpmrm0");
}
