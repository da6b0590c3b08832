//! `cargo xtask sizes`: adds up the symbols of the ARMv7 box build by the crate that they belong to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use keylet_release_tests::Variant;
use keylet_tests::tools;

use super::Target;
use super::toolchain::{Symbols, Toolchain};
use crate::shell;

const STANDARD_LIBRARY: [&str; 3] = ["core", "alloc", "std"];

pub fn run() -> Result<()> {
    let (checkout, target) = (tools::workspace(), Target::Armv7);
    let build_dir = checkout.join("target/cross");
    let build = Toolchain::get()?.build(checkout, &build_dir, &[target], (Variant::Box, Symbols::Kept))?;
    let binary = build_dir.join("keylet-with-symbols");
    fs::write(&binary, &build.binaries[&target])?;

    let (mut sizes, mut addresses) = (BTreeMap::<&str, u64>::new(), BTreeSet::new());
    let symbols = shell::read(Command::new("nm").args(["--print-size", "--radix=d"]).arg(&binary))?;
    for line in symbols.lines() {
        // Equal functions share an address, and zeroed data (`b`) takes no room in the file.
        if let [address, size, kind, name] = line.split(' ').collect::<Vec<_>>()[..]
            && !kind.eq_ignore_ascii_case("b")
            && addresses.insert(address)
        {
            *sizes.entry(owner(name)).or_default() += size.parse::<u64>()?;
        }
    }
    // The second line of `size` starts with the bytes of code and constants, and of other data.
    let sections = shell::read(Command::new("size").arg(&binary))?;
    let figures = sections.lines().nth(1).context("`size` printed no figures")?.split_whitespace();
    let total = figures.take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    sizes.insert("(strings and tables without a symbol)", total - sizes.values().sum::<u64>());

    let mut rows = Vec::from_iter(sizes);
    rows.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    for (name, bytes) in rows.into_iter().chain([("in all", total)]) {
        println!("{bytes:>9}  {name}");
    }
    println!("The binary is {}", binary.display());
    Ok(())
}

/// What a symbol is counted under. Generic code of the standard library goes to the first other crate in its types.
fn owner(symbol: &str) -> &str {
    if !symbol.starts_with("_R") {
        let is_outlined = symbol.starts_with("OUTLINED_FUNCTION");
        return if is_outlined {
            "(instructions that functions share)"
        } else {
            "(C and assembly: ring and musl)"
        };
    }
    // In a mangled name a crate is `Cs`, a hash, `_`, and its name after its length. The last one may only say
    // where the code was compiled.
    let mut crates: Vec<_> = symbol.split("Cs").skip(1).filter_map(crate_name).collect();
    crates.truncate(crates.len().saturating_sub(1).max(1));
    crates.into_iter().find(|name| !STANDARD_LIBRARY.contains(name)).unwrap_or("(the standard library)")
}

fn crate_name(text: &str) -> Option<&str> {
    let (_hash, rest) = text.split_once('_')?;
    let (length, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    rest.get(..length.parse().ok()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_symbol_belongs_to_the_first_crate_outside_the_standard_library() {
        for (symbol, expected) in [
            ("_RNvNtCs87YQ_6keylet3cli4main", "keylet"),
            ("_RINvNtCsvOg1_4core3ptr13drop_in_placeNtCs3a_6rustls5ErrorECs87YQ_6keylet", "rustls"),
            ("_RNvNtCsvOg1_4core3str9from_utf8Cs87YQ_6keylet", "(the standard library)"),
            ("getaddrinfo", "(C and assembly: ring and musl)"),
        ] {
            assert_eq!(super::owner(symbol), expected, "{symbol}");
        }
    }
}
