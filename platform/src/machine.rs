//! Facts about this machine: its serial numbers, host name, MAC addresses and operating system.

use std::io;

use crate::deadline_disk::DeadlineDisk;
use crate::disk::Disk;

/// The files that may hold a hardware serial number, best first. Only root can read the DMI one.
const SERIAL_SOURCES: [(&str, &str); 3] = [
    ("devicetree", "/sys/firmware/devicetree/base/serial-number"),
    ("soc", "/sys/devices/soc0/serial_number"),
    ("dmi", "/sys/class/dmi/id/product_serial"),
];

/// What vendors leave in place of a serial, without spaces and punctuation.
const PLACEHOLDERS: [&str; 14] = [
    "none",
    "na",
    "unknown",
    "default",
    "defaultstring",
    "notspecified",
    "notapplicable",
    "notavailable",
    "tobefilledbyoem",
    "systemserialnumber",
    "chassisserialnumber",
    "serial",
    "oem",
    "invalid",
];

/// A hardware serial number and where it was read. Two are comparable only if their sources are the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serial {
    /// `devicetree`, `soc` or `dmi`.
    pub source: String,
    pub value: String,
}

/// Returns every readable serial number that is not a vendor's placeholder, best source first.
pub fn serials() -> Vec<Serial> {
    let read = |(source, path): (&str, &str)| {
        let value = real_serial(&String::from_utf8_lossy(&std::fs::read(path).ok()?))?;
        Some(Serial { source: source.to_owned(), value })
    };
    SERIAL_SOURCES.into_iter().filter_map(read).collect()
}

/// Returns the kernel's host name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// This machine's operating system, processors and memory, as a Node's status reports them.
#[derive(Clone)]
pub struct Description {
    /// The CPU architecture by Go's name for it, such as `arm64`.
    pub architecture: &'static str,
    pub kernel: String,
    /// `PRETTY_NAME` from `os-release`.
    pub system: String,
    pub machine_id: String,
    pub boot_id: String,
    pub processors: usize,
    pub memory_bytes: u64,
}

/// Reads the system information, which may block. A value that cannot be read is empty or a default.
pub fn describe() -> Description {
    let disk = DeadlineDisk::default();
    let read = |path: &str| {
        String::from_utf8_lossy(&disk.read(path.as_ref(), 64 * 1024).unwrap_or_default()).trim().to_owned()
    };
    let release = ["/etc/os-release", "/usr/lib/os-release"].map(read).join("\n");
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let memory = rustix::system::sysinfo();
    Description {
        architecture: match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        },
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        system: system.unwrap_or("Linux").trim().trim_matches(['"', '\'']).to_owned(),
        machine_id: read("/etc/machine-id"),
        boot_id: read("/proc/sys/kernel/random/boot_id"),
        processors: rustix::thread::sched_getaffinity(None).map_or(1, |allowed| allowed.count() as usize),
        memory_bytes: memory.totalram as usize as u64 * u64::from(memory.mem_unit),
    }
}

/// Returns the MAC address of `interface` as twelve hex digits.
pub fn mac_address(interface: &str) -> io::Result<String> {
    let address =
        std::fs::read_to_string(format!("/sys/class/net/{interface}/address"))?.trim().replace(':', "");
    if address.bytes().all(|digit| digit == b'0') {
        Err(io::Error::other("it has none"))
    } else {
        Ok(address)
    }
}

/// Normalises a serial number. `None` for a placeholder.
fn real_serial(text: &str) -> Option<String> {
    let value = text.trim_matches(|c: char| c == '\0' || c.is_whitespace()).to_ascii_lowercase();
    let bare: String = value.chars().filter(char::is_ascii_alphanumeric).collect();
    let one_digit = bare.bytes().all(|byte| Some(byte) == bare.bytes().next());
    let counting = ["0123456789abcdef", "1234567890"].iter().any(|run| run.starts_with(&bare));
    (!one_digit && !counting && !PLACEHOLDERS.contains(&bare.as_str())).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::real_serial;

    #[test]
    fn placeholders_are_not_taken_for_serials() {
        for text in
            ["", "\0", "0000000000000000\0", "FFFF-FFFF", "To Be Filled By O.E.M.\n", "123456789", "N/A"]
        {
            assert_eq!(real_serial(text), None, "{text:?}");
        }
        assert_eq!(real_serial("10000000A3F2c1d4\0").as_deref(), Some("10000000a3f2c1d4"));
    }
}
