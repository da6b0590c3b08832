//! Writes the inputs that the fuzzers start from: one directory for each target, under the one given.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = PathBuf::from(env::args_os().nth(1).ok_or(io::Error::other("usage: corpus DIRECTORY"))?);
    for target in keylet_model::hostile::TARGETS {
        let dir = root.join(target.name);
        fs::create_dir_all(&dir)?;
        for (number, sample) in (target.samples)().iter().enumerate() {
            fs::write(dir.join(format!("sample-{number}")), sample)?;
        }
    }
    Ok(())
}
