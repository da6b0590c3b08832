//! Parses a crate into its modules, and works out which modules each path in them refers to.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// The segments of a path. As the name of a module it starts below the crate's root, which is empty.
pub type Path = Vec<String>;

/// Returns the text of a file, if it exists.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The most imports followed for one name. It ends loops such as `use log::log`.
const MAX_IMPORT_DEPTH: usize = 8;

/// The modules of one crate, without test-only code.
#[derive(Default)]
pub struct Crate {
    pub modules: BTreeMap<Path, Module>,
}

/// What one module defines, imports and mentions.
#[derive(Default)]
pub struct Module {
    pub file: String,
    pub has_doc: bool,
    /// The `pub` types that lack a doc comment, with their lines.
    pub undocumented: Vec<(String, usize)>,
    /// Every path that is written in the module, with its line.
    paths: Vec<(Path, usize)>,
    definitions: BTreeSet<String>,
    imports: BTreeMap<String, Path>,
    globs: Vec<Path>,
}

/// One path through which the module `from` uses the module `to`.
pub struct Dependency {
    pub from: Path,
    pub to: Path,
    /// The file, the line and the path as it is written.
    pub place: String,
}

impl Crate {
    /// Reads `lib.rs` in `directory`, and every module below it.
    pub fn load(directory: &str, read: ReadFile) -> Crate {
        let mut loaded = Crate::default();
        loaded.load_file(&[], &[format!("{directory}/lib.rs")], directory, read);
        loaded
    }

    fn load_file(&mut self, name: &[String], candidates: &[String], root: &str, read: ReadFile) {
        let (file, text) = candidates
            .iter()
            .find_map(|file| Some((file, read(file)?)))
            .unwrap_or_else(|| panic!("cannot read any of {candidates:?}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        self.modules.entry(name.to_vec()).or_default().has_doc |= has_doc(&syntax.attrs);
        self.load_items(name, (file, &text), &syntax.items, root, read);
    }

    fn load_items(
        &mut self,
        name: &[String],
        source: (&str, &str),
        items: &[Item],
        root: &str,
        read: ReadFile,
    ) {
        let (file, text) = source;
        self.modules.entry(name.to_vec()).or_default().file = file.to_owned();
        for item in items.iter().filter(|item| !is_test_only(item)) {
            let Item::Mod(declaration) = item else {
                let module = self.modules.get_mut(name).unwrap();
                module.define(item, text);
                module.visit_item(item);
                continue;
            };
            let child = [name, &[declaration.ident.to_string()]].concat();
            self.modules.entry(child.clone()).or_default().has_doc |= has_doc(&declaration.attrs);
            if let Some((_, items)) = &declaration.content {
                self.load_items(&child, source, items, root, read);
            } else {
                let stem = format!("{root}/{}", child.join("/"));
                self.load_file(&child, &[format!("{stem}.rs"), format!("{stem}/mod.rs")], root, read);
            }
        }
    }

    /// Every use that one module makes of another, directly or through re-exports.
    pub fn dependencies(&self) -> Vec<Dependency> {
        let mut found = Vec::new();
        for (name, module) in &self.modules {
            for (path, line) in &module.paths {
                let mut used = BTreeSet::new();
                if let Some(target) = self.resolve(name, path, MAX_IMPORT_DEPTH, &mut used) {
                    used.insert(target);
                }
                found.extend(used.into_iter().filter(|to| to != name).map(|to| Dependency {
                    from: name.clone(),
                    to,
                    place: format!("{}:{line}: `{}`", module.file, path.join("::")),
                }));
            }
        }
        found
    }

    /// Follows `path` from the module `start`, and returns the module that it names, if it names one.
    /// Each module that defines or re-exports something on the way is added to `used`.
    fn resolve(
        &self,
        start: &[String],
        path: &[String],
        depth: usize,
        used: &mut BTreeSet<Path>,
    ) -> Option<Path> {
        let mut current = start.to_vec();
        for segment in path {
            match segment.as_str() {
                "crate" => current.clear(),
                "super" => drop(current.pop()),
                "self" => {}
                _ => {
                    used.insert(current.clone());
                    current = self.look_up(&current, segment, depth.checked_sub(1)?, used)?;
                }
            }
        }
        Some(current)
    }

    /// As [`Self::resolve`], for a single name in the module `scope`.
    fn look_up(&self, scope: &Path, name: &str, depth: usize, used: &mut BTreeSet<Path>) -> Option<Path> {
        let (module, child) = (&self.modules[scope], [scope, &[name.to_owned()][..]].concat());
        if self.modules.contains_key(&child) {
            return Some(child);
        }
        if let Some(import) = module.imports.get(name) {
            return self.resolve(scope, import, depth, used);
        }
        let source = self.glob_source(scope, name, depth).filter(|_| !module.definitions.contains(name))?;
        used.insert(source.clone());
        self.look_up(&source, name, depth.checked_sub(1)?, used)
    }

    /// The module from which a `use ...::*` in `scope` brings in `name`.
    fn glob_source(&self, scope: &Path, name: &str, depth: usize) -> Option<Path> {
        let depth = depth.checked_sub(1)?;
        let globs = self.modules[scope].globs.iter();
        globs.filter_map(|glob| self.resolve(scope, glob, depth, &mut BTreeSet::new())).find(|source| {
            let module = &self.modules[source];
            module.definitions.contains(name)
                || module.imports.contains_key(name)
                || self.modules.contains_key(&[source, &[name.to_owned()][..]].concat())
                || self.glob_source(source, name, depth).is_some()
        })
    }
}

impl Module {
    /// Records the name that `item` defines, and whether it is a `pub` type without a doc comment.
    fn define(&mut self, item: &Item, text: &str) {
        let (name, documentable) = match item {
            Item::Struct(item) => (&item.ident, Some((&item.vis, &item.attrs))),
            Item::Enum(item) => (&item.ident, Some((&item.vis, &item.attrs))),
            Item::Trait(item) => (&item.ident, Some((&item.vis, &item.attrs))),
            Item::Type(item) => (&item.ident, Some((&item.vis, &item.attrs))),
            Item::Fn(item) => (&item.sig.ident, None),
            Item::Const(item) => (&item.ident, None),
            Item::Static(item) => (&item.ident, None),
            _ => return,
        };
        self.definitions.insert(name.to_string());
        if let Some((Visibility::Public(_), attributes)) = documentable
            && !has_doc(attributes)
            && !is_commented_clap_type(attributes, name.span(), text)
        {
            self.undocumented.push((name.to_string(), name.span().start().line));
        }
    }

    fn import(&mut self, mut path: Path, tree: &UseTree) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree));
            }
            UseTree::Glob(glob) => {
                self.paths.push((path.clone(), glob.star_token.span.start().line));
                return self.globs.push(path);
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        self.imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path.clone());
        self.paths.push((path, last.span().start().line));
    }

    fn mention(&mut self, path: Path, span: Span) {
        // A lone lower-case name is most often a variable. If it was imported, its `use` has been counted.
        if path.len() > 1 || path[0].starts_with(char::is_uppercase) {
            self.paths.push((path, span.start().line));
        }
    }

    /// Finds the paths in the unparsed tokens of a macro or an attribute.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(mark) if mark.as_char() == ':');
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            rest = tail;
            match first {
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Ident(start) => {
                    let mut path = vec![start.to_string()];
                    while let [one, two, TokenTree::Ident(next), tail @ ..] = rest
                        && is_colon(one)
                        && is_colon(two)
                    {
                        path.push(next.to_string());
                        rest = tail;
                    }
                    self.mention(path, start.span());
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !is_test_only(item) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        if !is_test_only(item) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_stmt(&mut self, statement: &syn::Stmt) {
        if !is_test_only(statement) {
            visit::visit_stmt(self, statement);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.import(Vec::new(), &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let Some(first) = path.segments.first().filter(|_| path.leading_colon.is_none()) {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string());
            self.mention(segments.collect(), first.ident.span());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.scan(list.tokens.clone());
        // serde names functions in strings, as in `with = "crate::json::date"`.
        for token in list.tokens.clone().into_iter().filter(|_| list.path.is_ident("serde")) {
            if let Ok(path) = syn::parse2::<syn::LitStr>(token.into()).and_then(|text| text.parse()) {
                self.visit_path(&path);
            }
        }
    }

    /// `pub(in path)` names a module without using it.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn has_doc(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| attribute.path().is_ident("doc"))
}

/// Whether this is a clap type with a plain comment above it. A doc comment there would become help text.
fn is_commented_clap_type(attributes: &[Attribute], name: Span, text: &str) -> bool {
    let derives_clap =
        arguments(attributes, "derive").any(|list| list.contains("Args") || list.contains("Subcommand"));
    let above = text.lines().take(name.start().line - 1).map(str::trim).collect::<Vec<_>>();
    derives_clap
        && above.iter().rfind(|line| !line.starts_with("#[")).is_some_and(|line| line.starts_with("//"))
}

/// Whether `node` is marked `#[cfg(test)]` or `#[cfg(all(test, ...))]`.
fn is_test_only(node: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream| {
        let attributes = input.call(Attribute::parse_outer)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    let attributes = leading_attributes.parse2(node.to_token_stream()).unwrap();
    arguments(&attributes, "cfg").any(|condition| condition == "test" || condition.starts_with("all(test,"))
}

/// The arguments of each attribute called `name`, without spaces.
fn arguments(attributes: &[Attribute], name: &str) -> impl Iterator<Item = String> {
    let named = attributes.iter().filter(move |attribute| attribute.path().is_ident(name));
    named
        .filter_map(|attribute| Some(attribute.meta.require_list().ok()?.tokens.to_string().replace(' ', "")))
}
