//! The two builds of keylet that are released for each CPU.

/// Which cargo features a binary was built with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// The default features. The packages hold this build.
    Full,
    /// Without the `cluster` feature: only what runs on a box.
    Box,
}

impl Variant {
    pub const BOTH: [Self; 2] = [Self::Full, Self::Box];

    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Box => "box",
        }
    }
}
