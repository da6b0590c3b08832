//! Puts the manual into the packages: the pages of `docs/` in one directory, and `README.md` beside that.
//! The pages move, so their links are rewritten.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::file_tree::{FileTree, read};

/// Where the pages are in a package.
const MANUAL: &str = "usr/share/doc/keylet/manual";

/// Where the licence is in a package.
pub const LICENCE: &str = "usr/share/doc/keylet/LICENSE";

/// The manual of `checkout`. It fails if a page links to a file that the checkout does not have.
pub fn pages(checkout: &Path) -> Result<FileTree> {
    let mut sources = FileTree::default();
    sources.add("README.md", read(&checkout.join("README.md"))?);
    sources.add_directory("docs", &checkout.join("docs"))?;

    let (mut manual, mut origins) = (FileTree::default(), BTreeMap::new());
    for (source, contents) in sources.iter() {
        let path = packaged_path(source).context("a page has no place in the package")?;
        if let Some(other) = origins.insert(path.clone(), source) {
            anyhow::bail!("{} and {} would both be /{}", other.display(), source.display(), path.display());
        }
        if source.extension().is_some_and(|extension| extension == "md") {
            let page = rewrite_links(str::from_utf8(contents)?, source, |file| checkout.join(file).exists());
            manual.add(path, page.with_context(|| format!("in {}", source.display()))?);
        } else {
            manual.add(path, contents);
        }
    }
    Ok(manual)
}

/// Where a package has the given file of the checkout, if it has it.
fn packaged_path(source: &Path) -> Option<PathBuf> {
    match source.to_str()? {
        "README.md" => Some(Path::new(MANUAL).with_file_name(source)),
        "LICENSE" => Some(LICENCE.into()),
        _ => match source.strip_prefix("docs") {
            Ok(page) => Some(Path::new(MANUAL).join(page)),
            Err(_) => source.strip_prefix("cross/package/root").ok().map(PathBuf::from),
        },
    }
}

/// Makes each `[label](target)` of the page `source` lead to the same file in the package. A link to a
/// file that is not packaged, such as source code, becomes its label. Code is left as it is.
fn rewrite_links(page: &str, source: &Path, exists: impl Fn(&Path) -> bool) -> Result<String> {
    let packaged = packaged_path(source).context("the page is not packaged")?;
    let (mut rewritten, mut rest) = (String::new(), page);
    while let Some((before, after)) = rest.split_once("](") {
        rewritten += before;
        let link =
            after.split_once(')').filter(|(target, _)| names_a_file(target) && !ends_in_code(&rewritten));
        let Some((target, after)) = link else {
            rewritten += "](";
            rest = after;
            continue;
        };
        let (file, anchor) = target.split_at(target.find('#').unwrap_or(target.len()));
        let file = resolve(source, file);
        ensure!(exists(&file), "the link to {target} leads nowhere");
        if let Some(file) = packaged_path(&file) {
            rewritten += &format!("]({}{anchor})", relative(&packaged, &file).display());
        } else {
            rewritten.remove(rewritten.rfind('[').context("a link has no label")?);
        }
        rest = after;
    }
    Ok(rewritten + rest)
}

fn names_a_file(target: &str) -> bool {
    !target.starts_with('#') && !target.contains(':')
}

/// Whether a code span or a fenced block is open at the end of `text`.
fn ends_in_code(text: &str) -> bool {
    let fences = text.lines().filter(|line| line.trim_start().starts_with("```")).count();
    let paragraph = text.rsplit("\n\n").next().unwrap_or_default();
    let prose = paragraph.rsplit("```").next().unwrap_or_default();
    fences % 2 == 1 || prose.matches('`').count() % 2 == 1
}

/// The file that `link` means on `page`.
fn resolve(page: &Path, link: &str) -> PathBuf {
    let mut file = page.with_file_name("");
    for component in Path::new(link).components() {
        match component {
            Component::ParentDir if file.pop() => {}
            Component::CurDir => {}
            other => file.push(other),
        }
    }
    file
}

/// The link from `page` to `file`.
fn relative(page: &Path, file: &Path) -> PathBuf {
    let mut climb = PathBuf::new();
    for directory in page.ancestors().skip(1) {
        if let Ok(below) = file.strip_prefix(directory) {
            return climb.join(if below == Path::new("") { Path::new(".") } else { below });
        }
        climb.push("..");
    }
    climb.join(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_follow_their_files_into_the_package() {
        for (source, page, expected) in [
            ("README.md", "[a](docs/join.md#x), [b](LICENSE)", "[a](manual/join.md#x), [b](LICENSE)"),
            ("docs/a.md", "[`a`](../README.md) [b](./b.md)", "[`a`](../README.md) [b](b.md)"),
            ("docs/guides/a.md", "[a](../b.md)", "[a](../b.md)"),
            ("docs/a.md", "[a](../cross/package/root/usr/share/doc/keylet/examples/a)", "[a](../examples/a)"),
            ("docs/a.md", "[a](b.md) and [the code](../agent/src).", "[a](b.md) and the code."),
            ("README.md", "[a](#b) [c](https://example.com/d)", "[a](#b) [c](https://example.com/d)"),
            ("README.md", "`a[0](docs/b)` [c](docs/d)", "`a[0](docs/b)` [c](manual/d)"),
            ("README.md", "```\n\na[0](docs/b)\n```\n[c](docs/d)", "```\n\na[0](docs/b)\n```\n[c](manual/d)"),
        ] {
            assert_eq!(rewrite_links(page, Path::new(source), |_| true).unwrap(), expected);
        }
    }

    #[test]
    fn a_link_to_a_missing_file_is_an_error() {
        let error = rewrite_links("[a](gone.md)", Path::new("docs/a.md"), |_| false).unwrap_err();
        assert_eq!(error.to_string(), "the link to gone.md leads nowhere");
    }

    #[test]
    fn the_manual_of_this_checkout_can_be_packaged() {
        let manual = pages(keylet_tests::tools::workspace()).unwrap();
        assert!(manual.iter().any(|(path, _)| path == Path::new(MANUAL).join("install.md")));
    }
}
