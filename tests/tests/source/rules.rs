//! The three rules. Each returns one message for each violation.

use std::collections::{BTreeMap, BTreeSet};

use crate::modules::{Crate, Dependency};

/// Finds uses of a top-level module that is not in a lower layer, and differences between `layers` and the crate.
pub fn layer_violations(source: &Crate, layers: &[&[&str]]) -> Vec<String> {
    let layer_of = |name: &str| layers.iter().position(|layer| layer.contains(&name));
    let mut violations = Vec::new();
    for (path, module) in &source.modules {
        if let [name] = &path[..]
            && layer_of(name).is_none()
        {
            violations.push(format!("{}: `{name}` is missing from the table of layers", module.file));
        }
    }
    for name in layers.concat() {
        if !source.modules.contains_key(&[name.to_owned()][..]) {
            violations.push(format!("the table of layers lists `{name}`, which is not a module"));
        }
    }
    for ((from, to), place) in sibling_edges(source) {
        if let ([from], [to]) = (&from[..], &to[..])
            && layer_of(from).zip(layer_of(to)).is_some_and(|(from, to)| to <= from)
        {
            violations.push(format!("{place}: `{from}` uses `{to}`, which is not in a layer below it"));
        }
    }
    violations
}

/// Finds each use of a sibling module that leads back to the user, directly or through other siblings.
pub fn import_cycles(source: &Crate) -> Vec<String> {
    let edges = sibling_edges(source);
    let reaches = |start: &Vec<String>, goal: &Vec<String>| {
        let (mut visited, mut pending) = (BTreeSet::new(), vec![start]);
        while let Some(module) = pending.pop() {
            let next = edges.keys().filter(|(from, _)| from == module).map(|(_, to)| to);
            pending.extend(next.filter(|to| visited.insert(*to)));
        }
        visited.contains(goal)
    };
    let on_cycle = edges.iter().filter(|((from, to), _)| reaches(to, from));
    on_cycle
        .map(|((from, to), place)| {
            format!("{place}: `{}` uses `{}`, which depends on it in turn", from.join("::"), to.join("::"))
        })
        .collect()
}

/// Finds the modules and `pub` types that have no doc comment.
pub fn missing_docs(source: &Crate) -> Vec<String> {
    let mut violations = Vec::new();
    for (path, module) in &source.modules {
        if !module.has_doc {
            let name = path.last().map_or("crate", String::as_str);
            violations.push(format!("{}: the module `{name}` has no doc comment", module.file));
        }
        for (name, line) in &module.undocumented {
            violations.push(format!("{}:{line}: `{name}` has no doc comment", module.file));
        }
    }
    violations
}

/// The pairs of sibling modules of which the first uses the second, each with the first place where it does.
///
/// A module's descendants count as part of it. Uses between a module and its own ancestors make no pair.
fn sibling_edges(source: &Crate) -> BTreeMap<(Vec<String>, Vec<String>), String> {
    let mut edges = BTreeMap::new();
    for Dependency { from, to, place } in source.dependencies() {
        if let Some(fork) = from.iter().zip(&to).position(|(from, to)| from != to) {
            edges.entry((from[..=fork].to_vec(), to[..=fork].to_vec())).or_insert(place);
        }
    }
    edges
}
