//! Checks the copy of the manual that a package has installed.

use std::fs;
use std::path::{Path, PathBuf};

use keylet_tests::tools;

/// Asserts that the system at `root` has every page of the manual, and that each link between files works.
pub fn assert_installed(root: &Path) {
    let (manual, docs) = (root.join("usr/share/doc/keylet/manual"), tools::workspace().join("docs"));
    let mut links = 0;
    for name in pages(&docs).iter().map(|page| page.strip_prefix(&docs).expect("a page of docs/")) {
        links += assert_links_work(&manual.join(name));
    }
    assert!(links > 0 && assert_links_work(&manual.join("README.md")) > 0, "the manual has lost its links");
}

fn pages(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.flat_map(|entry| pages(&entry.expect("a readable directory").path())).collect()
        }
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "md").then(|| path.to_owned())),
    }
}

/// Returns how many links to files the page has.
fn assert_links_work(page: &Path) -> usize {
    // Between backticks is code.
    let prose: String = crate::read(page).split('`').step_by(2).collect();
    let targets = prose.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
    let files: Vec<_> = targets.filter(|target| !target.is_empty() && !target.contains(':')).collect();
    for file in &files {
        assert!(page.with_file_name(file).exists(), "{} links to {file}, which is missing", page.display());
    }
    files.len()
}
