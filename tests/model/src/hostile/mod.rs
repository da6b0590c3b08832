//! What must hold of each parser for any bytes. The property tests and the fuzz targets both call these.

pub mod config;
pub mod http;
pub mod json;
pub mod state;
pub mod words;

/// One family of parsers.
pub struct Target {
    pub name: &'static str,
    /// Panics if a property fails. Tells whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Valid inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 6] =
    [http::TARGET, json::TARGET, config::TARGET, words::TOKENS, words::DURATIONS, state::TARGET];

/// Stands for a secret: no message may repeat it.
pub const SECRET: &str = "s3cr3tw0rd";

/// Randomness that follows from the input, so that the input alone repeats a failure.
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
