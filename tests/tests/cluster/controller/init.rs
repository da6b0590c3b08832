//! From a bare cluster to a box that rotates.

use keylet_tests::Device;

use super::*;
use crate::support::*;

#[test]
fn init_the_controller_and_the_printed_line_give_a_rotating_box() {
    let (plane, device) = (managed(), Device::default());

    join(plane, &device, &[]).success();

    let (first, _daemon) = (device.wait_for_certificate(), device.daemon());
    assert_eq!(first.attribute("CN"), Some(node_user(&device).as_str()));
    device.wait_for_certificate_after(&first);
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_device_enrols_checks_in_and_renews_under_the_same_subject() {
    let (plane, device) = (managed(), Device::default());

    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();

    let (first, _daemon) = (device.wait_for_certificate(), device.daemon());
    assert_eq!(first.attribute("CN"), Some(format!("keylet:device:{}", device.name).as_str()));
    let member = crate::fleet::wait_for_member(plane, &device, |member| member["recovery"] == true);
    assert_eq!((&member["identity"], &member["wayBack"]), (&json!("device"), &json!(true)));
    assert_eq!(device.wait_for_certificate_after(&first).subject, first.subject);
}
