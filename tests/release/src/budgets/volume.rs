//! Checks that the largest Secret passes through a daemon within its memory budget.

use std::path::Path;

use keylet_tests::{ControlPlane, Device, wait};

use crate::runner::{report_figure, step};
use crate::usage;

const LARGEST_VALUE: usize = 1024 * 1024;

pub fn run(binary: &Path, plane: &ControlPlane) {
    let device = Device::default();
    plane.allow_reading(&device.name, &format!("system:node:{}", device.name));
    // A check-in has a connection of its own, and is not what is measured.
    device.configure("checkIn: off\nvolumes: [{secret: '{name}/large', dir: volume, refresh: 1s}]");
    let daemon = crate::enrolled_daemon(&device, binary, plane);
    step("largest_secret_is_streamed", || {
        let mut most = [0; 2];
        for letter in ["a", "b", "c"] {
            let value = letter.repeat(LARGEST_VALUE);
            plane.put_secret(&device.name, "large", &[("key", &value)]);
            // There is no pause, so that the readings fall into the download too.
            let start = std::time::Instant::now();
            while std::fs::read(device.path("volume/key")).ok().as_deref() != Some(value.as_bytes()) {
                assert!(start.elapsed() < wait::TIMEOUT, "the Secret did not arrive");
                let now = usage::memory(daemon.id());
                most = [most[0].max(now[0]), most[1].max(now[1])];
            }
        }
        // The budget for anonymous memory is for a daemon at rest, and is not applied to the peak.
        report_figure(&format!("anonymous at most, while 1 MiB arrives: {} KiB", most[1]));
        wait::until("the last update to end", || daemon.log().matches("at version").count() == 3);
        let at_rest = usage::memory(daemon.id())[1];
        super::assert_memory_in_budget([most[0], at_rest], "at most, and anonymous afterwards");
    });
}
