//! Tests that each check that docs/promises.md names exists.

use std::path::Path;

use keylet_tests::tools;

use crate::read;

/// Each prefix in the page, where its checks are, and what stands before a check's name there.
const KINDS: [(&str, &str, &str); 4] = [
    ("cluster/", "tests/tests/cluster", "fn "),
    ("model/", "tests/model/tests", "fn "),
    ("qemu/", "tests/release/src/qemu", "step(\""),
    ("budgets/", "tests/release/src/budgets", "step(\""),
];

fn sources(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => read(path),
    }
}

#[test]
fn every_check_that_a_promise_names_exists() {
    let page = read(tools::workspace().join("docs/promises.md"));
    for (prefix, directory, before) in KINDS {
        let code = sources(&tools::workspace().join(directory));
        let named =
            page.split('`').filter_map(|span| span.strip_prefix(prefix)).filter(|name| !name.is_empty());
        let exists =
            |name: &&str| ['(', '"'].iter().any(|after| code.contains(&format!("{before}{name}{after}")));
        let (found, missing): (Vec<_>, Vec<_>) = named.partition(exists);
        assert!(!found.is_empty() && missing.is_empty(), "{directory} lacks {missing:?}");
    }
}
