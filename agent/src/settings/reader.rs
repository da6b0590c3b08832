//! Reading values out of the configuration's tree, with the line of whatever is wrong.

use std::fmt::Display;
use std::path::{Component, Path, PathBuf};

use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::{Data, Value};
use keylet_platform::disk;

pub(super) struct Reader<'a> {
    pub file: &'a Path,
    pub unknown_keys: Vec<Problem>,
    /// The directories that entries have claimed so far.
    pub dirs: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub key: &'a str,
    pub node: &'a Value,
}

#[derive(thiserror::Error, Debug)]
#[error("line {line}: {key}: {cause}")]
pub(super) struct FieldError {
    line: usize,
    key: String,
    cause: String,
}

impl Reader<'_> {
    /// The members of a map, by their `keys` in any letter case. Others are noted.
    pub fn fields<'a, const N: usize>(
        &mut self,
        map: Field<'a>,
        keys: [&'a str; N],
    ) -> Result<[Field<'a>; N], FieldError> {
        let mut fields = keys.map(|key| Field { key, node: map.node.get("") });
        self.fill(map, &mut fields).map(|()| fields)
    }

    fn fill<'a>(&mut self, map: Field<'a>, fields: &mut [Field<'a>]) -> Result<(), FieldError> {
        if !matches!(map.node.value, Data::Map(_) | Data::Null) {
            return Err(map.fault("expected `key: value` lines, with a space after each colon"));
        }
        for (key, node) in map.node.members() {
            match fields.iter_mut().find(|field| field.key.eq_ignore_ascii_case(key.trim())) {
                // A lower line number is a value that `<<` brought in from elsewhere.
                Some(field) if field.node.line >= map.node.line.max(1) => {
                    return Err(
                        Field { key, node }.fault(format_args!("it is also set on line {}", field.node.line))
                    );
                }
                Some(field) => field.node = node,
                None => self.note_unknown(key, node.line, fields),
            }
        }
        Ok(())
    }

    fn note_unknown(&mut self, key: &str, line: usize, known: &[Field]) {
        const MOST: usize = 20;
        if self.unknown_keys.len() < MOST {
            let key: String = key.chars().take(64).collect();
            let distance =
                |field: &&Field| strsim::levenshtein(&field.key.to_lowercase(), &key.to_lowercase());
            let nearest = known.iter().min_by_key(distance).map_or("", |field| field.key);
            let problem = self.problem(format_args!(
                "line {line}: unknown key `{key}`; the nearest known key is `{nearest}`"
            ));
            self.unknown_keys.push(problem);
        }
    }

    pub fn path(&self, field: Field) -> Result<Option<PathBuf>, FieldError> {
        Ok(field.text()?.map(|text| self.anchor(Path::new(&text))))
    }

    pub fn anchor(&self, path: &Path) -> PathBuf {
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
    /// An empty value is the same as none.
    pub fn read<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>, FieldError> {
        self.text()?.map(|text| parse(&text).map_err(|cause| self.fault(cause))).transpose()
    }

    pub fn text(self) -> Result<Option<String>, FieldError> {
        match &self.node.value {
            Data::Map(_) => Err(self.fault("expected one value; put one that starts with `{` in quotes")),
            Data::List(_) => Err(self.fault("expected one value, not a list")),
            _ => Ok(self.node.text().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)),
        }
    }

    pub fn list<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, FieldError> {
        self.items().filter_map(|item| item.read(&parse).transpose()).collect()
    }

    pub fn flag(self) -> Result<bool, FieldError> {
        Ok(self.read(|_| self.node.boolean().ok_or("expected true or false"))? == Some(true))
    }

    /// One value stands for a list of one.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let single = Some(self.node).filter(|node| !matches!(node.value, Data::List(_) | Data::Null));
        self.node.items().iter().chain(single).map(move |node| Self { node, ..self })
    }

    pub fn limited(self, most: usize) -> Result<impl Iterator<Item = Self>, FieldError> {
        if self.items().count() > most {
            return Err(self.fault(format_args!("the limit is {most} entries")));
        }
        Ok(self.items())
    }

    pub fn fault(self, cause: impl Display) -> FieldError {
        FieldError { line: self.node.line, key: self.key.to_owned(), cause: cause.to_string() }
    }
}
