//! Checks the structure of the shipped crates' source: layers, import cycles and doc comments.
//!
//! It only reads files, and needs neither a cluster nor the binary. Test-only code is exempt.

mod examples;
mod modules;
mod rules;

use std::sync::LazyLock;

use modules::Crate;

/// The shipped crates. The first is that of the `keylet` binary.
static CRATES: LazyLock<[Crate; 5]> =
    LazyLock::new(|| ["agent", "agent/cluster", "agent/kube", "agent/core", "platform"].map(load));

/// The top-level modules of the binary's crate, from the top. Each may use only those on later lines.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["daemon", "doctor"],
    &["reporting", "handoff", "metrics"],
    &["manager"],
    &["control"],
    &["status"],
    &["renewal", "join", "state_dir"],
    &["store"],
    &["settings"],
    &["system", "progress", "logging"],
];

fn load(directory: &str) -> Crate {
    let read = |file: &str| std::fs::read_to_string(keylet_tests::tools::workspace().join(file)).ok();
    Crate::load(&format!("{directory}/src"), &read)
}

#[track_caller]
fn assert_none(violations: &[String]) {
    assert!(violations.is_empty(), "\n{}\n", violations.join("\n"));
}

#[test]
fn the_binarys_modules_use_only_lower_layers() {
    assert_none(&rules::layer_violations(&CRATES[0], LAYERS));
}

#[test]
fn no_sibling_modules_import_each_other() {
    assert_none(&CRATES.each_ref().map(rules::import_cycles).concat());
}

#[test]
fn every_module_and_public_type_has_a_doc_comment() {
    assert_none(&CRATES.each_ref().map(rules::missing_docs).concat());
}
