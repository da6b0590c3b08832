//! The licence texts of everything that is linked into the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::file_tree::read_text;

/// Each distinct text once, under the names of the parts that it covers. `crates` are source
/// directories; `runtime` pairs a name with its licence file.
pub fn notices(crates: &BTreeSet<PathBuf>, runtime: &[(&str, PathBuf)]) -> Result<String> {
    let mut parts_by_text = BTreeMap::<String, BTreeSet<String>>::new();
    let mut add = |part: &str, text: String| {
        parts_by_text.entry(text.trim_end().replace('\r', "")).or_default().insert(part.to_owned());
    };
    for directory in crates {
        let name = directory.file_name().context("a crate has no directory name")?.to_string_lossy();
        let files = licence_files(directory)?;
        if files.is_empty() {
            add(&name, declared_licence(directory)?);
        }
        for file in files {
            add(&name, read_text(&file)?);
        }
    }
    for (name, file) in runtime {
        add(name, read_text(file)?);
    }

    let rule = "=".repeat(79);
    let mut sections: Vec<_> = parts_by_text
        .into_iter()
        .map(|(text, parts)| format!("{rule}\n{}\n{rule}\n\n{text}\n", Vec::from_iter(parts).join("\n")))
        .collect();
    sections.sort();
    Ok(format!("The keylet binary contains the following software.\n\n{}", sections.join("\n")))
}

/// Also in subdirectories, where crates keep the terms of code that they took from others.
fn licence_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.file_type()?.is_dir() {
            if !["TESTS", "BENCHES", "EXAMPLES"].contains(&name.as_str()) {
                found.extend(licence_files(&entry.path())?);
            }
        } else if !name.ends_with(".RS")
            && ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
        {
            found.push(entry.path());
        }
    }
    Ok(found)
}

/// For a crate that was published without its licence file. cargo writes this line on publishing.
fn declared_licence(directory: &Path) -> Result<String> {
    let manifest = read_text(&directory.join("Cargo.toml"))?;
    let licence = manifest.lines().find_map(|line| line.strip_prefix("license = ")).with_context(|| {
        format!("{} states no licence: find out its terms, or do without it", directory.display())
    })?;
    Ok(format!("Published without a licence file, under the terms {licence}."))
}
