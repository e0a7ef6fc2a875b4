//! Reads the CSV file of `--from`: checkpoints and their samples, as spreadsheets save them.

use std::io::Read;
use std::path::{Path, PathBuf};

use redpoll_sys::{IoContext, atomic, text};

use super::Result;
use super::samples::{Input, samples};

/// Room for several hundred thousand clients.
const MAX_BYTES: u64 = 64 << 20;
/// A header may lie under a title and notes, but not this far down.
const HEADER_WITHIN: usize = 100;
const DELIMITERS: [u8; 4] = *b",;\t|";
/// What a header may call each column, in order of preference, ignoring case and punctuation.
const PATH: &[&str] = &["path", "filepath", "file", "filename", "checkpoint", "model"];
const SAMPLES: &[&str] =
    &["samples", "numsamples", "nsamples", "numexamples", "examples", "count", "weight", "n"];

/// A row that is not empty.
struct Row {
    line: u64,
    cells: Vec<String>,
}

impl Row {
    fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |cell| cell)
    }

    fn column(&self, names: &[&str]) -> Option<usize> {
        let bare = |cell: &String| cell.to_lowercase().replace([' ', '_', '-', '#', ':'], "");
        names.iter().find_map(|name| self.cells.iter().position(|cell| bare(cell) == *name))
    }

    fn first_column(&self) -> usize {
        self.cells.iter().position(|cell| !cell.is_empty()).unwrap_or(0)
    }
}

/// Which rows and columns hold the data.
struct TableLayout {
    delimiter: u8,
    /// The first row of data, among those that are not empty.
    start: usize,
    path: usize,
    samples: Option<usize>,
    /// The index and the name of each other column.
    others: Vec<(usize, String)>,
}

pub(super) fn read(list: &Path) -> Result<Vec<Input>> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(list).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.cannot("read", list)?;
    // Paths start from the list's folder, or failing that from the current one.
    let locate = |cell: &str| {
        let beside = atomic::folder_of(list).join(cell);
        let beside = beside.strip_prefix("./").unwrap_or(&beside).to_owned();
        [beside, cell.into()].into_iter().find(|path| !cell.is_empty() && path.exists())
    };
    Ok(parse(&bytes, &locate).map_err(|reason| format!("{}: {reason}", text::path(list)))?)
}

fn parse(bytes: &[u8], locate: &dyn Fn(&str) -> Option<PathBuf>) -> Result<Vec<Input>, String> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("a list takes at most {} MiB", MAX_BYTES >> 20));
    }
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err("a workbook, not a CSV file: save it as CSV".into());
    }
    let (text, encoding) = text::decode(bytes);
    parse_text(&text, locate).map_err(|reason| match encoding.starts_with("UTF-") {
        true => reason,
        false => format!(
            "{reason}\n  The list is not in UTF-8, and was read as {encoding}. If that is wrong, save it as UTF-8."
        ),
    })
}

fn parse_text(text: &str, locate: &dyn Fn(&str) -> Option<PathBuf>) -> Result<Vec<Input>, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let heads = DELIMITERS.map(|delimiter| {
        (delimiter, rows(&text, delimiter).take(HEADER_WITHIN).collect::<Vec<_>>())
    });
    let named = heads.iter().filter_map(|(delimiter, rows)| by_header(*delimiter, rows));
    let unnamed =
        heads.iter().filter_map(|(delimiter, rows)| by_position(*delimiter, rows, locate));
    let layout = named.min_by_key(|layout| (layout.samples.is_none(), layout.others.is_empty()));
    let layout = layout.or_else(|| unnamed.min_by_key(|layout| layout.start));
    let layout =
        layout.ok_or("it has no column called path, and no row starts with a file that exists")?;

    let mut inputs = Vec::new();
    for row in rows(&text, layout.delimiter).skip(layout.start) {
        let input = input(&row, &layout, locate)
            .map_err(|reason| format!("line {}: {reason}", row.line))?;
        inputs.push(input);
    }
    if inputs.is_empty() {
        return Err("it lists no files".into());
    }
    Ok(inputs)
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let rows = reader.into_records().map_while(Result::ok).map(|record| {
        // The csv crate gives the position of the empty lines before a record.
        let (line, byte) = record.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
        let empty_lines = text.as_bytes()[byte..].iter().take_while(|byte| **byte == b'\n').count();
        Row {
            line: line + empty_lines as u64,
            cells: record.iter().map(|cell| cell.trim().to_owned()).collect(),
        }
    });
    rows.filter(|row| row.cells.iter().any(|cell| !cell.is_empty()))
}

fn by_header(delimiter: u8, rows: &[Row]) -> Option<TableLayout> {
    // A title may be just "Model", so a row that names both columns comes first.
    let with = |both: bool| {
        rows.iter()
            .position(|row| row.column(PATH).is_some() && (!both || row.column(SAMPLES).is_some()))
    };
    let index = with(true).or_else(|| with(false))?;
    let header = &rows[index];
    let (path, samples) = (header.column(PATH)?, header.column(SAMPLES));
    let width = rows[index..].iter().map(|row| row.cells.len()).max().unwrap_or(0);
    let others = (0..width).filter(|column| *column != path && Some(*column) != samples);
    let others = others.map(|column| (column, header.cell(column).to_owned())).collect();
    Some(TableLayout { delimiter, start: index + 1, path, samples, others })
}

/// For a list without a known header. The data starts at the first row that could be data.
fn by_position(
    delimiter: u8,
    rows: &[Row],
    locate: &dyn Fn(&str) -> Option<PathBuf>,
) -> Option<TableLayout> {
    let path =
        rows.iter().find(|row| locate(row.cell(row.first_column())).is_some())?.first_column();
    let is_data = |row: &Row| {
        let name = row.cell(path).to_lowercase();
        locate(row.cell(path)).is_some()
            || row.cell(path + 1).starts_with(|c: char| c.is_ascii_digit())
            || [".safetensors", ".npz", ".npy", ".pt", ".pth", ".bin"]
                .iter()
                .any(|end| name.ends_with(end))
    };
    let start = rows.iter().position(is_data)?;
    Some(TableLayout { delimiter, start, path, samples: Some(path + 1), others: Vec::new() })
}

fn input(
    row: &Row,
    layout: &TableLayout,
    locate: &dyn Fn(&str) -> Option<PathBuf>,
) -> Result<Input, String> {
    let cell = row.cell(layout.path);
    let path = locate(cell).ok_or_else(|| match cell {
        "" => "the path is missing".to_owned(),
        _ => format!("there is no file {}", text::line(cell)),
    })?;
    let count = |column| samples(&plain_count(row.cell(column), layout.delimiter));
    let Some(column) = layout.samples else {
        return match layout.others.iter().find(|(column, _)| count(*column).is_ok()) {
            None => Ok(Input { path, samples: None }),
            Some((_, name)) => Err(format!(
                "no column is called samples, but \"{}\" holds a count: rename it, or remove it to weigh all files the same",
                text::line(name)
            )),
        };
    };
    // An unquoted 1,200 would otherwise be read as 1.
    let next = row.cell(column + 1);
    let unnamed = layout.others.iter().all(|(other, name)| *other != column + 1 || name.is_empty());
    if unnamed && next.starts_with(|c: char| c.is_ascii_digit()) {
        return Err(format!("{} follows the count, in a column without a name", text::line(next)));
    }
    Ok(Input { path, samples: (!row.cell(column).is_empty()).then(|| count(column)).transpose()? })
}

/// `count` without its thousands separators and its zero decimals, where there is no doubt which
/// are which. Spreadsheets use semicolons between cells where the comma is the decimal mark.
fn plain_count(count: &str, delimiter: u8) -> String {
    if count.contains(['e', 'E']) {
        // Scientific notation has no thousands separators.
        return count.to_owned();
    }
    let usual = if delimiter == b';' { '.' } else { ',' };
    let whole = match count.rsplit_once(['.', ',']) {
        Some((whole, decimals))
            if decimals.len() != 3 && decimals.bytes().all(|digit| digit == b'0') =>
        {
            whole
        }
        _ => count,
    };
    // No count has decimals like .250, whatever the convention.
    let either = whole.len() < count.len() || !whole.ends_with("000");
    let separates = |c: char| {
        c == usual
            || " '\u{a0}\u{202f}\u{2019}".contains(c)
            || (either && delimiter != b',' && ".,".contains(c))
    };
    let groups: Vec<_> = whole.split(separates).collect();
    let grouped = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    if grouped {
        groups.concat()
    } else if groups.len() == 1 {
        whole.to_owned()
    } else {
        count.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn list(bytes: &[u8]) -> Result<Vec<(String, Option<u64>)>, String> {
        let locate = |cell: &str| ["a.npz", "é, b.npz"].contains(&cell).then(|| cell.into());
        Ok(parse(bytes, &locate)?
            .into_iter()
            .map(|input| (text::path(&input.path), input.samples))
            .collect())
    }

    #[test]
    fn reads_what_spreadsheets_save() {
        let utf16 = "\u{feff}path\tsamples\r\na.npz\t120\r\né, b.npz\t1200\r\n".encode_utf16();
        let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
        for bytes in [
            "path,samples\na.npz,120\n\"é, b.npz\",1200".as_bytes(),
            "\u{feff}Round 3, clinics;;\r\n;;\r\n;Samples ;Path\r\n;120,0;a.npz\r\n\r\n;1.200;é, b.npz\r\n;;\r\n".as_bytes(),
            "sep=;\nDatei;Anzahl\na.npz;120\né, b.npz;1\u{a0}200\n".as_bytes(),
            "Model\nsite,file name,num_examples,year\nx,a.npz,120.00,2024\ny,\"é, b.npz\",\"1,200\",2025\n".as_bytes(),
            b"a.npz;120\r\xe9, b.npz;1200\r",
            b"path;samples\r\na.npz;120\r\n\xe9, b.npz;1\xa0200\r\n",
            &utf16,
        ] {
            let expected = vec![("a.npz".to_owned(), Some(120)), ("é, b.npz".to_owned(), Some(1200))];
            assert_eq!(list(bytes), Ok(expected), "{}", String::from_utf8_lossy(bytes));
        }
        for bytes in ["a.npz", "path\na.npz\n", "path,samples\na.npz,\n", "path;site\na.npz;Lyon\n"]
        {
            assert_eq!(list(bytes.as_bytes()), Ok(vec![("a.npz".to_owned(), None)]));
        }
    }

    #[test]
    fn refuses_what_could_be_misread() {
        for (bytes, cause) in [
            ("path,samples\n\n\na.npz,2.5", "line 4: samples must be a positive integer"),
            ("path,samples\na.npz,1.200", "not \"1.200\""),
            ("path;samples\na.npz;1,000", "not \"1,000\""),
            ("path,samples\na.npz,1,200", "200 follows the count"),
            ("path,rows\na.npz,120", "\"rows\" holds a count"),
            ("gone.npz,5\na.npz,120", "line 1: there is no file gone.npz"),
            ("path,samples\na.npz,120\nTotal,120", "line 3: there is no file Total"),
            ("path,samples\n", "it lists no files"),
            ("", "no column called path"),
            ("PK\x03\x04", "a workbook"),
        ] {
            let error = list(bytes.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{bytes}: {error}");
        }
    }

    #[test]
    fn an_error_names_a_guessed_encoding() {
        let error = list(b"path,samples\nK\xf6ln.npz,120").unwrap_err();
        assert!(error.contains("no file Köln.npz") && error.contains("read as windows-1252"));
        assert!(!list("path\nKöln.npz".as_bytes()).unwrap_err().contains("UTF-8"));
    }

    proptest! {
        #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_text_gives_known_files_or_an_error(
            text in "(path|samples|a\\.npz|[,;\t|\"\r\n.]|[0-9]{1,4}|\u{feff}|é|\u{a0}){0,24}",
            cut in 0..4_usize,
        ) {
            for (path, samples) in list(&text.as_bytes()[cut.min(text.len())..]).unwrap_or_default() {
                prop_assert!(path == "a.npz" && samples != Some(0));
            }
        }
    }
}
