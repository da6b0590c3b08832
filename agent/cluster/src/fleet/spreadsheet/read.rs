//! Reading a CSV file as a spreadsheet program saves it.

use std::collections::BTreeMap;

use csv::{ByteRecord, Reader, ReaderBuilder};
use keylet_core::limits::fleet::{BOXES, ERRORS_SHOWN, HEADER_ROWS};
use keylet_kube::identity::{IdentityKind, NodeName};

use super::{EMPTY_VALUE, LABEL_PREFIX, REPORT_COLUMNS};
use crate::api::record::Labels;
use crate::fleet::{BoxLabel, Listing, parse_ek};

/// The contents of a file that has no error.
#[derive(Debug, Default)]
pub struct Spreadsheet {
    /// No name is there twice.
    pub listings: Vec<Listing>,
    /// The titles of the columns that keylet does not know.
    pub ignored: Vec<String>,
    /// Whether `fleet list` printed it, so that its boxes may have enrolled already.
    pub is_export: bool,
}

enum Column {
    Name,
    Identity,
    Ek,
    Retired,
    Label(String),
    Ignored,
}

/// The rows of a file, numbered from 1 as a spreadsheet program numbers them.
struct Rows<'a> {
    text: &'a [u8],
    reader: Reader<&'a [u8]>,
    record: ByteRecord,
    /// The number of the row that was read last, and its offset in `text`.
    number: u64,
    start: usize,
}

/// Reads the whole of `text`. An error names its row, and there are at most [`ERRORS_SHOWN`].
pub fn read(text: &str) -> Result<Spreadsheet, Vec<String>> {
    let (mut rows, titles) = find_header(text).ok_or_else(|| {
        vec![format!("none of the first {HEADER_ROWS} rows is a header with a column called `name`")]
    })?;
    let (mut sheet, mut errors, mut seen) = (Spreadsheet::default(), Vec::new(), BTreeMap::new());
    let columns = columns(&titles, &mut sheet.ignored)
        .map_err(|cause| vec![format!("row {}: {cause}", rows.number)])?;
    sheet.is_export =
        REPORT_COLUMNS.iter().all(|column| titles.iter().any(|it| it.eq_ignore_ascii_case(column)));
    while let Some(cells) = rows.next_row().filter(|_| errors.len() < ERRORS_SHOWN) {
        let row = rows.number;
        let mut fail = |cause: String| errors.push(format!("row {row}: {cause}"));
        if cells.iter().all(String::is_empty) {
            continue;
        } else if rows.has_open_quote() {
            fail("a quotation mark is never closed".to_owned());
        } else if sheet.listings.len() == BOXES {
            fail(format!("the most boxes in one file is {BOXES}"));
            break;
        } else if let Some(listing) = listing(&columns, &cells, row, &mut fail) {
            match seen.get(listing.name.as_str()).and_then(|&index| sheet.listings.get(index)) {
                None => {
                    seen.insert(listing.name.to_string(), sheet.listings.len());
                    sheet.listings.push(listing);
                }
                Some(first) => fail(format!("{} is in row {} too", listing.name, first.row.unwrap_or(0))),
            }
        }
    }
    if let Some(Listing { name, row: Some(row), .. }) = sheet.listings.last()
        && ["total", "totals", "sum"].contains(&name.as_str())
    {
        errors.push(format!(
            "row {row}: `{name}` looks like a sum; delete the row, or move it up if it is a box"
        ));
    }
    if errors.is_empty() { Ok(sheet) } else { Err(errors) }
}

/// The header's cells, and the rows below it. The header is the first row that has a cell `name` with some separator.
///
/// Where several separators give that, as with a single column, the one that gives the most cells is taken.
fn find_header(text: &str) -> Option<(Rows<'_>, Vec<String>)> {
    let with = |separator| {
        let mut rows = Rows::new(text, separator);
        loop {
            let cells = rows.next_row().filter(|_| rows.number <= HEADER_ROWS as u64)?;
            if cells.iter().any(|cell| cell.eq_ignore_ascii_case("name")) {
                return Some((rows, cells));
            }
        }
    };
    b",;\t"
        .iter()
        .copied()
        .filter_map(with)
        .min_by_key(|(rows, cells)| (rows.number, usize::MAX - cells.len()))
}

fn columns(titles: &[String], ignored: &mut Vec<String>) -> Result<Vec<Column>, String> {
    let (mut columns, mut known) = (Vec::new(), BTreeMap::new());
    for title in titles {
        let lower = title.to_ascii_lowercase();
        let (column, id) = match lower.as_str() {
            "name" => (Column::Name, lower.clone()),
            "identity" => (Column::Identity, lower.clone()),
            "ek" => (Column::Ek, lower.clone()),
            "retired" => (Column::Retired, lower.clone()),
            _ if lower.starts_with(LABEL_PREFIX) => {
                // A key is case-sensitive, but a header whose `label:` is in another case has had its case changed.
                let key = title.strip_prefix(LABEL_PREFIX).unwrap_or(&lower[LABEL_PREFIX.len()..]);
                let key = BoxLabel::new(key, "").map_err(|error| error.to_string())?.key;
                (Column::Label(key.clone()), format!("{LABEL_PREFIX}{key}"))
            }
            other => {
                if !other.is_empty() && !REPORT_COLUMNS.contains(&other) {
                    ignored.push(title.clone());
                }
                columns.push(Column::Ignored);
                continue;
            }
        };
        if known.insert(id, columns.len()).is_some() {
            return Err(format!("there are two columns `{title}`"));
        }
        columns.push(column);
    }
    Ok(columns)
}

/// The box in one row. `fail` is told of every cell that is wrong.
fn listing(columns: &[Column], cells: &[String], row: u64, fail: &mut dyn FnMut(String)) -> Option<Listing> {
    if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
        fail(
            "it has more cells than the header; a cell with the separator in it needs quotation marks"
                .to_owned(),
        );
        return None;
    }
    let (mut name, mut kind, mut labels, mut is_retired) = (None, None, Labels::new(), false);
    let mut ek = None;
    for (column, cell) in columns.iter().zip(cells).filter(|(_, cell)| !cell.is_empty()) {
        let read = match column {
            Column::Name => {
                let parsed = cell.parse::<NodeName>();
                name = Some(parsed.as_ref().ok().cloned());
                parsed.map(drop).map_err(|error| error.to_string())
            }
            Column::Identity => {
                let parsed = cell.trim_start_matches('\'').parse::<IdentityKind>();
                parsed
                    .map(|parsed| kind = Some(parsed))
                    .map_err(|error| format!("`{cell}` is no identity: {error}"))
            }
            Column::Ek => parse_ek(cell)
                .map(|parsed| ek = Some(parsed))
                .map_err(|cause| format!("in the column ek, {cause}")),
            Column::Retired => {
                let parsed = boolean(cell).map(|parsed| is_retired = parsed);
                parsed.ok_or_else(|| format!("`retired` is true or false, not `{cell}`"))
            }
            Column::Label(key) => BoxLabel::new(key, if cell == EMPTY_VALUE { "" } else { cell })
                .map(|BoxLabel { key, value }| _ = labels.insert(key, value))
                .map_err(|error| format!("in the column {LABEL_PREFIX}{key}, {error}")),
            Column::Ignored => Ok(()),
        };
        read.unwrap_or_else(&mut *fail);
    }
    if name.is_none() {
        fail("it has no name".to_owned());
    }
    Some(Listing { name: name??, kind, labels, ek, is_retired, row: Some(row) })
}

fn boolean(cell: &str) -> Option<bool> {
    match cell.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "x" | "1" => Some(true),
        "false" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, separator: u8) -> Self {
        let text = text.as_bytes();
        let reader =
            ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).from_reader(text);
        Self { text, reader, record: ByteRecord::new(), number: 0, start: 0 }
    }

    /// The cells of the next row, without stray spaces.
    fn next_row(&mut self) -> Option<Vec<String>> {
        self.start = self.offset();
        // Reading from memory, with rows of any length, cannot fail.
        self.reader.read_byte_record(&mut self.record).unwrap_or(false).then_some(())?;
        // The reader passes over empty lines, which are rows too. It stops between the two bytes of a CRLF.
        let skipped = (self.start..self.text.len()).take_while(|&at| b"\r\n".contains(&self.text[at]));
        let is_line_end = |&at: &usize| !self.text[..=at].ends_with(b"\r\n");
        self.number += 1 + skipped.filter(is_line_end).count() as u64;
        Some(self.record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect())
    }

    /// Whether a cell of this row runs over several lines because of a quotation mark that has no partner.
    fn has_open_quote(&self) -> bool {
        let raw = self.text.get(self.start..self.offset()).unwrap_or_default().trim_ascii();
        raw.iter().any(|byte| b"\r\n".contains(byte)) && raw.split(|&byte| byte == b'"').count() % 2 == 0
    }

    fn offset(&self) -> usize {
        usize::try_from(self.reader.position().byte()).unwrap_or(usize::MAX)
    }
}
