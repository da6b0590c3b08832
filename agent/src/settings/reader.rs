//! Reads typed values out of the configuration's YAML tree, and reports errors with their line.

use std::fmt::Display;
use std::path::{Component, Path, PathBuf};

use keylet_core::limits;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::{Data, Value};
use keylet_platform::disk;

/// How many unknown keys are reported.
const MAX_UNKNOWN_KEYS: usize = 20;

/// The state of reading one configuration file. Each sibling module adds the methods that read its section.
pub(super) struct Reader<'a> {
    pub file: &'a Path,
    pub unknown_keys: Vec<Problem>,
    /// The `dir` of each entry of `outputs`, `certificates` and `volumes` that has been read, since no two may share one.
    pub used_dirs: Vec<PathBuf>,
    /// The labels that the placeholders have named so far.
    pub label_keys: Vec<String>,
}

/// A YAML mapping, and the keys that have been looked up in it.
///
/// Call [`Section::field`] for every key that the mapping may have, and then [`Reader::check_keys`].
pub(super) struct Section<'a> {
    mapping: &'a Value,
    known_keys: Vec<&'static str>,
}

/// One value of the configuration, with the key that names it in messages. It is null if the key is not set.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub key: &'a str,
    pub value: &'a Value,
}

/// A value of the configuration is invalid.
#[derive(thiserror::Error, Debug)]
#[error("line {line}: {key}: {cause}")]
pub(super) struct FieldError {
    line: usize,
    key: String,
    cause: String,
}

impl<'a> Section<'a> {
    /// A field that is not set counts as an empty mapping.
    pub fn new(field: Field<'a>) -> Result<Self, FieldError> {
        if !matches!(field.value.data, Data::Map(_) | Data::Null) {
            return Err(field.error("expected `key: value` lines, with a space after each colon"));
        }
        Ok(Self { mapping: field.value, known_keys: Vec::new() })
    }

    /// Looks `key` up in any letter case, and makes it a known key of this section.
    pub fn field(&mut self, key: &'static str) -> Field<'a> {
        static UNSET: Value = Value { line: 0, data: Data::Null };
        self.known_keys.push(key);
        let member = self.mapping.members().iter().rfind(|(written, _)| is_key(written, key));
        Field { key, value: member.map_or(&UNSET, |(_, value)| value) }
    }
}

fn is_key(written: &str, key: &str) -> bool {
    written.trim().eq_ignore_ascii_case(key)
}

impl Reader<'_> {
    /// Fails if a known key of `section` is set twice, and adds its other keys to `unknown_keys`.
    pub fn check_keys(&mut self, section: Section) -> Result<(), FieldError> {
        let Section { mapping, known_keys } = section;
        let mut set_on_line = vec![0; known_keys.len()];
        for (key, value) in mapping.members() {
            match known_keys.iter().zip(&mut set_on_line).find(|(known, _)| is_key(key, known)) {
                // A value from above the mapping was merged in by `<<`, and may be overridden.
                Some((_, line)) if *line >= mapping.line.max(1) => {
                    return Err(Field { key, value }.error(format_args!("it is also set on line {line}")));
                }
                Some((_, line)) => *line = value.line,
                None => self.note_unknown_key(key, value.line, &known_keys),
            }
        }
        Ok(())
    }

    /// Adds what a later version may understand to `unknown_keys`.
    pub fn note_unknown(&mut self, error: FieldError) {
        if self.unknown_keys.len() < MAX_UNKNOWN_KEYS {
            self.unknown_keys.push(self.problem(error));
        }
    }

    fn note_unknown_key(&mut self, key: &str, line: usize, known: &[&str]) {
        if self.unknown_keys.len() < MAX_UNKNOWN_KEYS {
            let key: String = key.chars().take(64).collect();
            let distance =
                |known: &&str| strsim::levenshtein(&known.to_ascii_lowercase(), &key.to_ascii_lowercase());
            let nearest = known.iter().copied().min_by_key(distance).unwrap_or_default();
            let problem = self.problem(format_args!(
                "line {line}: unknown key `{key}`; the nearest known key is `{nearest}`"
            ));
            self.unknown_keys.push(problem);
        }
    }

    /// The field as an absolute path.
    pub fn path(&self, field: Field) -> Result<Option<PathBuf>, FieldError> {
        Ok(field.text()?.map(|text| self.absolute_path(Path::new(&text))))
    }

    /// Makes `path` absolute. A relative one starts at the configuration file's directory.
    pub fn absolute_path(&self, path: &Path) -> PathBuf {
        let path = disk::parent(self.file).join(path);
        std::path::absolute(&path)
            .unwrap_or(path)
            .components()
            .filter(|part| *part != Component::CurDir)
            .collect()
    }

    pub fn problem(&self, cause: impl Display) -> Problem {
        let message = format_args!("{}: {cause}", self.file.display());
        Problem::new(
            Reason::BadConfiguration,
            message,
            "correct the file, and try it with `keylet config check`",
        )
    }
}

impl Field<'_> {
    /// Parses a single value. An empty value is the same as none.
    pub fn read<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>, FieldError> {
        self.text()?.map(|text| parse(&text).map_err(|cause| self.error(cause))).transpose()
    }

    /// A single value without surrounding spaces, unless it is empty.
    pub fn text(self) -> Result<Option<String>, FieldError> {
        match &self.value.data {
            Data::Map(_) => Err(self.error("expected one value; put one that starts with `{` in quotes")),
            Data::List(_) => Err(self.error("expected one value, not a list")),
            _ => Ok(self.value.text().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)),
        }
    }

    /// Parses each item of a list, and skips empty ones.
    pub fn list<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, FieldError> {
        self.items_up_to(limits::LIST_ITEMS)?.filter_map(|item| item.read(&parse).transpose()).collect()
    }

    /// A boolean that is false by default.
    pub fn flag(self) -> Result<bool, FieldError> {
        Ok(self.read(|_| self.value.boolean().ok_or("expected true or false"))? == Some(true))
    }

    /// Whether the value is `off`, or another of YAML's spellings of false.
    pub fn is_off(self) -> bool {
        self.value.boolean() == Some(false)
    }

    /// The items of a list. A single value stands for a list of one.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let single = Some(self.value).filter(|value| !matches!(value.data, Data::List(_) | Data::Null));
        self.value.items().iter().chain(single).map(move |value| Self { value, ..self })
    }

    /// As [`Field::items`], but fails if there are more than `most`.
    pub fn items_up_to(self, most: usize) -> Result<impl Iterator<Item = Self>, FieldError> {
        if self.items().count() > most {
            return Err(self.error(format_args!("the limit is {most} entries")));
        }
        Ok(self.items())
    }

    pub fn error(self, cause: impl Display) -> FieldError {
        FieldError { line: self.value.line, key: self.key.to_owned(), cause: cause.to_string() }
    }
}
