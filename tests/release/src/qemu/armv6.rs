//! Runs the ARMv6 binary on an emulated Pi Zero CPU, where an ARMv7 instruction would crash it.

use std::path::Path;

use keylet_tests::{ControlPlane, Device, process};

use crate::runner::step;

pub fn joins_and_rotates(binary: &Path, plane: &ControlPlane) {
    step("joins_and_rotates_on_arm1176", || {
        let device = Device {
            launcher: ["qemu-arm", "-cpu", "arm1176"].map(String::from).into(),
            ..Device::default()
        };
        let mut pems = Vec::new();
        for arguments in [&crate::join_arguments(plane, &plane.endpoint()), "rotate"] {
            process::run(&mut crate::keylet(&device, binary, arguments)).success();
            pems.push(crate::read(device.current_pem()));
        }
        assert_ne!(pems[0], pems[1]);
        crate::assert_accepted(plane, &pems[1], &device.name);
    });
}
