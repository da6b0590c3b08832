//! A state directory that is copied or moved to other hardware.

use keylet_tests::device::reported;
use keylet_tests::{Device, Front, Sandbox};

use crate::planes;
use crate::support::*;

pub const DEVICE_TREE: &str = "/sys/firmware/devicetree/base/serial-number";
const SOC: &str = "/sys/devices/soc0/serial_number";
const DMI: &str = "/sys/class/dmi/id/product_serial";

/// A sandboxed box with a fake hardware serial number, which it reads from the file `source`.
pub struct Board {
    pub device: Device,
    sandbox: Sandbox,
    source: &'static str,
}

impl Board {
    /// Creates a box with the serial number `aa11`.
    pub fn new(source: &'static str) -> Board {
        let sandbox = Sandbox::on_this_network();
        sandbox.sh(r#"mount -t tmpfs sys /sys; mkdir -p "${1%/*}""#, &[source]);
        let board = Board { device: sandbox.device(), sandbox, source };
        board.set_serial("aa11");
        board
    }

    /// Enrols, and leaves the bootstrap kubeconfig in place.
    fn enrolled(source: &'static str, url: &str, configuration: &str) -> Board {
        let (plane, board) = (planes::kubeadm(), Board::new(source));
        board.device.configure(&format!("checkIn: off\n{configuration}"));
        board.device.write_bootstrap(&plane.kubeconfig().server(url).token(&plane.token()));
        let _daemon = board.device.daemon();
        board.device.wait_for_state("valid");
        board
    }

    pub fn set_serial(&self, serial: &str) {
        self.sandbox.sh(r#"printf '%s\0' "$1" > "$2""#, &[serial, self.source]);
    }
}

#[test]
fn by_default_changed_hardware_is_a_warning_until_it_is_adopted() {
    for source in [DEVICE_TREE, SOC, DMI] {
        let board = Board::enrolled(source, &planes::kubeadm().url(), "");
        let device = &board.device;
        board.set_serial("bb22");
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
    let front = Front::start(planes::kubeadm());
    let board = Board::enrolled(SOC, &front.url(), "onHardwareChange: refuse");
    let (device, requests) = (&board.device, front.seen().len());
    let certificate = device.certificate();
    board.set_serial("bb22");
    let _daemon = device.daemon();

    device.wait_for_reason("HardwareChanged");
    device.run(&["status"]).exits(1);
    assert_refused(&device.run(&["credential"]), &["keylet adopt"]);
    assert_eq!(front.seen().len(), requests);
    assert_eq!(device.certificate(), certificate);

    device.run(&["adopt"]).success();
    assert_eq!(serial(&device.wait_for_state("valid")), certificate.unwrap().serial);
}

#[test]
fn enroll_gives_a_copy_its_own_name_and_key() {
    let front = Front::start(planes::kubeadm());
    let mut board = Board::enrolled(SOC, &front.url(), "");
    let (name, original) = (board.device.name.clone(), board.device.wait_for_certificate());
    board.device.name += "-{serial}";
    board.device.configure("onHardwareChange: enroll");
    board.set_serial("bb22");
    let requests = front.seen().len();

    let _daemon = board.device.daemon();

    let own = board.device.wait_for_certificate_after(&original);
    assert_eq!(own.attribute("CN").unwrap(), format!("system:node:{name}-bb22"));
    assert!(front.seen()[requests..].iter().all(|seen| seen.certificate.as_ref() != Some(&original)));
    assert!(snapshot(&board.device.state_dir()).values().any(|file| file.text.contains(&original.pem())));
    board.device.wait_for_status("no warning", |status| reported(status, "HardwareChanged").is_none());
}

#[test]
fn a_placeholder_or_unreadable_serial_locks_no_box_out() {
    let board = Board::enrolled(DMI, &planes::kubeadm().url(), "onHardwareChange: refuse");
    let assert_unconcerned = || {
        let _daemon = board.device.daemon();
        board.device.run(&["rotate"]).success();
        assert_eq!(reported(&board.device.status(), "HardwareChanged"), None);
    };
    board.set_serial("To Be Filled By O.E.M.");
    assert_unconcerned();
    board.sandbox.sh(r#"rm "$1""#, &[DMI]);
    assert_unconcerned();

    board.set_serial("bb22");
    let _daemon = board.device.daemon();
    board.device.wait_for_reason("HardwareChanged");
}

#[test]
fn reset_prepares_an_image() {
    let (plane, device) = (planes::kubeadm(), Device::default());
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
