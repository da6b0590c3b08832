//! A state directory that is copied or moved to other hardware.

use keylet_tests::device::reported;
use keylet_tests::{Device, Interceptor, Sandbox};

use crate::control_planes;
use crate::support::*;

pub const DEVICE_TREE: &str = "/sys/firmware/devicetree/base/serial-number";
const SOC: &str = "/sys/devices/soc0/serial_number";
const DMI: &str = "/sys/class/dmi/id/product_serial";

/// A sandboxed box with a fake hardware serial number, which it reads from the file `source`.
pub struct FakeHardware {
    pub device: Device,
    sandbox: Sandbox,
    source: &'static str,
}

impl FakeHardware {
    /// Creates a box with the serial number `aa11`.
    pub fn new(source: &'static str) -> FakeHardware {
        let sandbox = Sandbox::on_this_network();
        sandbox.sh(r#"mount -t tmpfs sys /sys; mkdir -p "${1%/*}""#, &[source]);
        let hardware = FakeHardware { device: sandbox.device(), sandbox, source };
        hardware.set_serial("aa11");
        hardware
    }

    /// Enrols, and leaves the bootstrap kubeconfig in place.
    fn enrolled(source: &'static str, url: &str, configuration: &str) -> FakeHardware {
        let (plane, hardware) = (control_planes::kubeadm(), FakeHardware::new(source));
        hardware.device.configure(&format!("checkIn: off\n{configuration}"));
        hardware.device.write_bootstrap(&plane.kubeconfig().server(url).token(&plane.token()));
        let _daemon = hardware.device.daemon();
        hardware.device.wait_for_state("valid");
        hardware
    }

    pub fn set_serial(&self, serial: &str) {
        self.sandbox.sh(r#"printf '%s\0' "$1" > "$2""#, &[serial, self.source]);
    }
}

#[test]
fn by_default_changed_hardware_is_a_warning_until_it_is_adopted() {
    for source in [DEVICE_TREE, SOC, DMI] {
        let hardware = FakeHardware::enrolled(source, &control_planes::kubeadm().url(), "");
        let device = &hardware.device;
        hardware.set_serial("bb22");
        let daemon = device.daemon();
        assert!(device.wait_for_reason("HardwareChanged")["remedy"].to_string().contains("keylet adopt"));
        device.run(&["rotate"]).success();
        device.wait_for_reason("HardwareChanged");

        device.run(&["adopt"]).success();

        assert_eq!(reported(&device.status(), "HardwareChanged"), None);
        drop(daemon);
        assert_eq!(reported(&device.status(), "HardwareChanged"), None);
    }
}

#[test]
fn refuse_withholds_the_key_and_deletes_nothing() {
    let interceptor = Interceptor::start(control_planes::kubeadm());
    let hardware = FakeHardware::enrolled(SOC, &interceptor.url(), "onHardwareChange: refuse");
    let (device, requests) = (&hardware.device, interceptor.seen().len());
    let certificate = device.certificate();
    hardware.set_serial("bb22");
    let _daemon = device.daemon();

    device.wait_for_reason("HardwareChanged");
    device.run(&["status"]).exits(1);
    assert_refused(&device.run(&["credential"]), &["keylet adopt"]);
    assert_eq!(interceptor.seen().len(), requests);
    assert_eq!(device.certificate(), certificate);

    device.run(&["adopt"]).success();
    assert_eq!(serial(&device.wait_for_state("valid")), certificate.unwrap().serial);
}

#[test]
fn enroll_gives_a_copy_its_own_name_and_key() {
    let interceptor = Interceptor::start(control_planes::kubeadm());
    let mut hardware = FakeHardware::enrolled(SOC, &interceptor.url(), "");
    let (name, original) = (hardware.device.name.clone(), hardware.device.wait_for_certificate());
    hardware.device.name += "-{serial}";
    hardware.device.configure("onHardwareChange: enroll");
    hardware.set_serial("bb22");
    let requests = interceptor.seen().len();

    let _daemon = hardware.device.daemon();

    let own = hardware.device.wait_for_certificate_after(&original);
    assert_eq!(own.attribute("CN").unwrap(), format!("system:node:{name}-bb22"));
    assert!(interceptor.seen()[requests..].iter().all(|seen| seen.certificate.as_ref() != Some(&original)));
    assert!(snapshot(&hardware.device.state_dir()).values().any(|file| file.text.contains(&original.pem())));
    hardware.device.wait_for_status("no warning", |status| reported(status, "HardwareChanged").is_none());
}

#[test]
fn a_placeholder_or_unreadable_serial_locks_no_box_out() {
    let hardware = FakeHardware::enrolled(DMI, &control_planes::kubeadm().url(), "onHardwareChange: refuse");
    let assert_unconcerned = || {
        let _daemon = hardware.device.daemon();
        hardware.device.run(&["rotate"]).success();
        assert_eq!(reported(&hardware.device.status(), "HardwareChanged"), None);
    };
    hardware.set_serial("To Be Filled By O.E.M.");
    assert_unconcerned();
    hardware.sandbox.sh(r#"rm "$1""#, &[DMI]);
    assert_unconcerned();

    hardware.set_serial("bb22");
    let _daemon = hardware.device.daemon();
    hardware.device.wait_for_reason("HardwareChanged");
}

#[test]
fn reset_prepares_an_image() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    device.join(plane, &plane.endpoint(), &token, &["--keep-token"]).success();
    device.run(&["rotate"]).success();
    let daemon = device.daemon();
    assert_refused(&device.run(&["reset", "--force"]), &["running"]);
    drop(daemon);
    assert_refused(&device.run(&["reset"]), &["--force"]);
    device.run(&["status"]).success();

    device.run(&["reset", "--force"]).success();

    assert_eq!(device.status()["state"], "unenrolled");
    for (path, file) in snapshot(&device.state_dir()) {
        assert!(
            ![&device.name, &token, "PRIVATE KEY"].iter().any(|trace| file.text.contains(trace)),
            "{path:?}"
        );
    }
    device.join(plane, &plane.endpoint(), &token, &[]).success();
}
