//! The CPUs that keylet is released for.

/// A CPU that keylet is released for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Target {
    Aarch64,
    Armv7,
    Armv6,
    #[value(name = "x86_64")]
    X86_64,
}

impl Target {
    pub const ALL: [Self; 4] = [Self::Aarch64, Self::Armv7, Self::Armv6, Self::X86_64];

    pub fn triple(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64-unknown-linux-musl",
            Self::Armv7 => "armv7-unknown-linux-musleabihf",
            Self::Armv6 => "arm-unknown-linux-musleabihf",
            Self::X86_64 => "x86_64-unknown-linux-musl",
        }
    }

    /// Its name in the controller's image, if it is in that.
    pub fn image_architecture(self) -> Option<&'static str> {
        self.debian_architecture().filter(|_| self != Self::Armv6)
    }

    /// Its name in an RPM package, if it has one.
    pub fn rpm_architecture(self) -> Option<&'static str> {
        match self {
            Self::Aarch64 => Some("aarch64"),
            Self::X86_64 => Some("x86_64"),
            Self::Armv7 | Self::Armv6 => None,
        }
    }

    /// Raspberry Pi OS installs `armhf` packages on ARMv6 boards, so that name gets the ARMv6 build.
    pub fn debian_architecture(self) -> Option<&'static str> {
        match self {
            Self::Aarch64 => Some("arm64"),
            Self::Armv7 => None,
            Self::Armv6 => Some("armhf"),
            Self::X86_64 => Some("amd64"),
        }
    }
}
