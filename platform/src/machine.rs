//! Facts about this machine.

use std::io;

/// Where hardware tells its serial, best first. DMI is readable by root alone.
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

/// A hardware serial. Two can be compared only if their sources are the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serial {
    pub source: String,
    pub value: String,
}

pub fn serials() -> Vec<Serial> {
    let read = |(source, path): (&str, &str)| {
        let value = real_serial(&String::from_utf8_lossy(&std::fs::read(path).ok()?))?;
        Some(Serial { source: source.to_owned(), value })
    };
    SERIAL_SOURCES.into_iter().filter_map(read).collect()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The interface's MAC address as twelve hex digits.
pub fn mac_address(interface: &str) -> io::Result<String> {
    let address =
        std::fs::read_to_string(format!("/sys/class/net/{interface}/address"))?.trim().replace(':', "");
    if address.bytes().all(|digit| digit == b'0') {
        Err(io::Error::other("it has none"))
    } else {
        Ok(address)
    }
}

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
    fn placeholders_are_no_serials() {
        for text in
            ["", "\0", "0000000000000000\0", "FFFF-FFFF", "To Be Filled By O.E.M.\n", "123456789", "N/A"]
        {
            assert_eq!(real_serial(text), None, "{text:?}");
        }
        assert_eq!(real_serial("10000000A3F2c1d4\0").as_deref(), Some("10000000a3f2c1d4"));
    }
}
