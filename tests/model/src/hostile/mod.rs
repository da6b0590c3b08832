//! Properties that each parser must have for any input. The property tests and the fuzz targets both check them.

pub mod config;
pub mod http;
pub mod json;
pub mod state;
pub mod tpm;
pub mod words;

/// A fuzz target: the check of one family of parsers, and its sample inputs.
pub struct Target {
    pub name: &'static str,
    /// Panics if a property fails. Returns whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Valid inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 8] = [
    http::TARGET,
    json::TARGET,
    config::TARGET,
    words::TOKENS,
    words::DURATIONS,
    state::TARGET,
    tpm::REPLIES,
    tpm::TEXTS,
];

/// A marker that is put where a secret would be. No message may contain it.
pub const SECRET: &str = "s3cr3tw0rd";

/// A random generator that is seeded from the input, so that the input alone repeats a failure.
fn random_for(input: &[u8]) -> fastrand::Rng {
    let seed = input.iter().fold(0u64, |seed, byte| seed.wrapping_mul(31).wrapping_add((*byte).into()));
    fastrand::Rng::with_seed(seed)
}

fn owned<const N: usize>(samples: [&str; N]) -> Vec<Vec<u8>> {
    samples.map(Vec::from).into()
}

fn assert_keeps_secret(message: &str) {
    assert!(!message.contains(SECRET), "a secret is shown: {message}");
}
