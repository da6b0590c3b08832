//! How a box's node name is chosen: from the host name, a template or a flag.

use keylet_tests::device::reported;
use keylet_tests::{Device, Sandbox, pki};

use crate::control_planes;
use crate::support::*;

/// A box with no name in its configuration.
fn with_host_name(host_name: &str) -> (Sandbox, Device) {
    let sandbox = Sandbox::on_this_network();
    set_host_name(&sandbox, host_name);
    let device = sandbox.device();
    device.write("config.yaml", format!("bootstrapKubeconfig: {}\n", device.path("bootstrap.kubeconfig")));
    (sandbox, device)
}

fn set_host_name(sandbox: &Sandbox, host_name: &str) {
    sandbox.sh(r#"hostname "$1""#, &[host_name]);
}

fn common_name(device: &Device) -> String {
    device.wait_for_certificate().attribute("CN").unwrap().into()
}

#[test]
fn the_host_name_is_lower_cased_and_kept_when_it_changes() {
    let (plane, unique) = (control_planes::kubeadm(), pki::random_hex(8));
    let (sandbox, device) = with_host_name(&format!("Depot-{unique}"));
    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
    assert_eq!(common_name(&device), format!("system:node:depot-{unique}"));

    set_host_name(&sandbox, "renamed");
    let _daemon = device.daemon();

    assert!(device.wait_for_reason("NameChanged")["message"].to_string().contains("renamed"));
    device.run(&["rotate"]).success();
    assert_eq!(common_name(&device), format!("system:node:depot-{unique}"));
}

#[test]
fn a_stock_host_name_is_refused_unless_given_on_purpose() {
    let plane = control_planes::kubeadm();
    let (endpoint, token) = (plane.endpoint(), plane.token());
    for stock in ["raspberrypi", "localhost"] {
        let (_sandbox, device) = with_host_name(stock);
        assert_refused(&device.join(plane, &endpoint, &token, &[]), &[stock, "--node-name"]);
        device.write_bootstrap(&plane.kubeconfig().token(&token));
        let daemon = device.daemon();
        device.wait_for_reason("InvalidName");
        drop(daemon);
        device.run(&["doctor"]).exits(2).mentions(&["FAILED  name\n"]);
        assert!(plane.csrs(stock).is_empty());

        device.join(plane, &endpoint, &token, &["--node-name", stock]).success();
        assert_eq!(common_name(&device), format!("system:node:{stock}"));
    }
}

#[test]
fn templates_let_one_image_serve_a_fleet() {
    let plane = control_planes::kubeadm();
    let (sandbox, device) = with_host_name("Kiosk");
    let hardware = "mount -t tmpfs sys /sys; mkdir -p /sys/devices/soc0 /sys/class/net/eth0
        echo A3F2C1D4 > /sys/devices/soc0/serial_number; echo 02:00:5e:10:00:01 > /sys/class/net/eth0/address";
    sandbox.sh(hardware, &[]);
    let join = |name| device.join(plane, &plane.endpoint(), &plane.token(), &["--node-name", name]);

    assert_refused(&join("gw-{mac:wlan7}"), &["wlan7"]);
    join("{hostname}-{serial}-{mac:eth0}").success();

    assert_eq!(common_name(&device), "system:node:kiosk-a3f2c1d4-02005e100001");
}

#[test]
fn an_invalid_name_is_refused() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    for name in ["under_score", "with space", "dash-", "a..b", "{colour}", &"a".repeat(254)] {
        device.join(plane, &plane.endpoint(), &token, &["--node-name", name]).exits(2).mentions(&[name]);
    }
}

#[test]
fn a_name_given_to_join_is_not_taken_for_a_changed_one() {
    let (plane, name) = (control_planes::kubeadm(), format!("given-{}", pki::random_hex(8)));
    let (_sandbox, device) = with_host_name("something-else");
    device.join(plane, &plane.endpoint(), &plane.token(), &["--node-name", &name]).success();
    let _daemon = device.daemon();
    device.run(&["rotate"]).success();
    assert_eq!(reported(&device.status(), "NameChanged"), None);
    assert_eq!(common_name(&device), format!("system:node:{name}"));
}
