//! Tests of the rules themselves, on small crates that break them and ones that do not.

use crate::modules::Crate;
use crate::rules::{import_cycles, layer_violations, missing_docs};

fn with_files(files: &[(&str, &str)]) -> Crate {
    Crate::load("src", &|wanted| {
        files.iter().find(|(name, _)| *name == wanted).map(|(_, text)| text.to_string())
    })
}

fn inline(text: &str) -> Crate {
    with_files(&[("src/lib.rs", text)])
}

/// A crate in which `a` uses `b`, and `b` holds `body`. The root re-exports from `a` in three ways.
fn with_b(body: &str) -> Crate {
    inline(&format!(
        "pub use a::{{A, A as Alias}}; pub use a::deep::*; pub struct Root;
         mod a {{ use crate::b; pub struct A; pub mod deep {{ pub struct Deep; }} }}
         mod b {{ {body} }}"
    ))
}

#[test]
fn only_a_lower_layer_may_be_used() {
    let source = with_files(&[
        ("src/lib.rs", "mod a; mod b;"),
        ("src/a/mod.rs", "mod inner;"),
        ("src/a/inner.rs", "\nuse crate::b::B;"),
        ("src/b.rs", "pub struct B;"),
    ]);
    let expected = ["src/a/inner.rs:2: `crate::b::B`: `a` uses `b`, which is not in a layer below it"];
    assert_eq!(layer_violations(&source, &[&["a"], &["b"]]), [""; 0]);
    assert_eq!(layer_violations(&source, &[&["b"], &["a"]]), expected);
    assert_eq!(layer_violations(&source, &[&["a", "b"]]), expected);
}

#[test]
fn the_table_of_layers_must_match_the_modules() {
    assert_eq!(
        layer_violations(&inline("mod a {} mod new {}"), &[&["a"], &["gone"]]),
        [
            "src/lib.rs: `new` is missing from the table of layers",
            "the table of layers lists `gone`, which is not a module"
        ]
    );
}

#[test]
fn every_way_of_naming_a_sibling_closes_a_cycle() {
    for body in [
        "use crate::a::A;",
        "use super::{a::{self}};",
        "use crate::a::*;",
        "fn f() { use crate::a::A; }",
        "fn f(_: Vec<crate::a::A>) {}",
        "fn f() { super::a::f(); }",
        "fn f() { println!(\"{}\", (crate::a::f())); }",
        "macro_rules! m { () => { $crate::a::f() } }",
        "struct S { #[arg(value_parser = crate::a::f)] x: u8 }",
        "struct S { #[serde(with = \"crate::a\")] x: u8 }",
        "use super::A;",
        "use crate::Alias;",
        "use crate::Deep;",
        "use super::*; fn f(_: A) {}",
        "mod inner { use super::super::a::deep::Deep; }",
        "#[cfg(not(test))] use crate::a::A;",
    ] {
        assert_eq!(import_cycles(&with_b(body)).len(), 2, "{body}");
    }
}

#[test]
fn test_code_parents_and_other_crates_close_no_cycle() {
    for body in [
        "use super::Root;",
        "use super::*; fn f(a: Root) { drop(a) }",
        "use super::*; struct A; fn f(_: A) {}",
        "use other::a::A; use log::log; fn f(_: A) { log::f() }",
        "/// See [`crate::a::A`].\nfn f() -> &'static str { \"crate::a::A\" }",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(all(test, unix))] use crate::a::A;",
        "impl S { #[cfg(test)] fn f(_: crate::a::A) {} }",
        "fn f() { #[cfg(test)] crate::a::f(); }",
    ] {
        assert_eq!(import_cycles(&with_b(body)), [""; 0], "{body}");
    }
}

#[test]
fn a_longer_cycle_is_found_at_any_depth_and_names_only_its_members() {
    let source = inline(
        "mod top {
             mod a { use super::b; }
             mod b { use super::c; }
             mod c { use crate::top::a; }
             mod outside { use super::a; }
         }",
    );
    assert_eq!(
        import_cycles(&source),
        [
            "src/lib.rs:2: `super::b`: `top::a` uses `top::b`, which depends on it in turn",
            "src/lib.rs:3: `super::c`: `top::b` uses `top::c`, which depends on it in turn",
            "src/lib.rs:4: `crate::top::a`: `top::c` uses `top::a`, which depends on it in turn",
        ]
    );
}

#[test]
fn a_module_needs_a_doc_comment_inside_or_on_its_declaration() {
    let source = with_files(&[
        ("src/lib.rs", "mod a;\n/// B.\nmod b;\nmod c;\n#[cfg(test)] mod tests;"),
        ("src/a.rs", "//! A."),
        ("src/b.rs", ""),
        ("src/c.rs", "// C."),
    ]);
    assert_eq!(
        missing_docs(&source),
        ["src/lib.rs: the module `crate` has no doc comment", "src/c.rs: the module `c` has no doc comment"]
    );
}

#[test]
fn a_public_type_needs_a_doc_comment_and_a_clap_type_any_comment() {
    for (item, is_reported) in [
        ("pub struct T;", true),
        ("pub enum T {}", true),
        ("pub trait T {}", true),
        ("pub type T = u8;", true),
        ("// Plain.\n#[derive(Debug)]\npub struct T;", true),
        ("#[derive(clap::Args)]\npub struct T;", true),
        ("// Plain.\n#[derive(clap::Args)]\npub struct T;", false),
        ("/// Documented.\npub struct T;", false),
        ("struct T;", false),
        ("#[cfg(test)]\npub struct T;", false),
    ] {
        let found = missing_docs(&inline(&format!("//! Root.\n\n{item}")));
        let message = format!("src/lib.rs:{}: `T` has no doc comment", 2 + item.lines().count());
        assert_eq!(found, Vec::from_iter(is_reported.then_some(message)), "{item}");
    }
}
