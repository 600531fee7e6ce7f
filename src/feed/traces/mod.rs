//! Reads recorded usage from CSV, as programs and spreadsheets save it.

mod amounts;
mod mixing;
#[cfg(test)]
mod tests;
mod times;

use std::path::{Path, PathBuf};

use csv::{ReaderBuilder, StringRecord, Trim};

use super::files::{self, FileError};
use crate::model::{PerResource, Resource, TracePoint};

/// Each message is written to follow the file's name.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error("has {lines} lines with {fields} fields; the limit is {MAX_LINES} lines and {MAX_FIELDS} fields")]
    TooLarge { lines: usize, fields: usize },
    #[error("line 1: no header here or in the next lines; write {HEADER}")]
    NoHeader,
    #[error("line {line}: no column gives {what}; the header should read {HEADER}")]
    MissingColumn { line: usize, what: &'static str },
    #[error("line {line}: more than one column gives {what}; keep one")]
    RepeatedColumn { line: usize, what: &'static str },
    #[error("has no row below its header with both CPU and memory")]
    NoRows,
    #[error("line {line}: has more fields than the header; quote numbers that hold the separator")]
    TooManyFields { line: usize },
    #[error("line {line}: {column}: {problem}")]
    InvalidCell { line: usize, column: String, problem: String },
    #[error(
        "line {second}: has the same time as line {first} but different usage; put each container in its own file"
    )]
    RepeatedTime { first: usize, second: usize },
    #[error(
        "line {line}: the column {column} changes from {from} to {to}; put each container in its own file"
    )]
    SeveralSources { line: usize, column: String, from: String, to: String },
    #[error(
        "line {line}: rows come in bursts, as the samples of several pods would; put each container in its own file"
    )]
    Bursts { line: usize },
    #[error(
        "line {line}: time goes back, and the same period begins again; put each container in its own file"
    )]
    SecondSeries { line: usize },
}

#[derive(Debug, PartialEq)]
pub struct Trace {
    /// In order of time.
    pub points: Vec<TracePoint>,
    /// The lines that were left out, because they lack CPU or memory.
    pub gaps: Vec<usize>,
}

/// Finds the trace files under these paths. Returns each trace's name, which is its file's stem, and its path.
pub fn find(paths: &[PathBuf]) -> Result<Vec<(String, PathBuf)>, FileError> {
    let mut found = std::collections::BTreeMap::<String, PathBuf>::new();
    for path in paths {
        let files = files::under(path, &["csv", "tsv"])?;
        if files.is_empty() {
            return Err(FileError::new(path, "holds no .csv, .tsv or .csv.gz file"));
        }
        for file in files {
            let name =
                if file == Path::new("-") { "stdin".into() } else { files::stem_and_extension(&file).0 };
            if let Some(other) = found.insert(name, file.clone()).filter(|other| *other != file) {
                return Err(FileError::new(
                    &file,
                    format!("would have the same name as {}; rename one", other.display()),
                ));
            }
        }
    }
    Ok(found.into_iter().collect())
}

pub fn read(path: &Path) -> Result<Trace, FileError> {
    parse(&files::read_text(path, MAX_TRACE_BYTES)?).map_err(|problem| FileError::new(path, problem))
}

pub fn parse(text: &str) -> Result<Trace, TraceError> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    check_size(&text)?;
    let (layout, body) = Layout::find(&text)?;
    let mut rows = Vec::new();
    for record in records(body, layout.separator) {
        let record = record?;
        // The reader reports the position before any empty lines that it skipped, so add those lines.
        let line = record.position().map_or(0, |position| {
            position.line() as usize
                + body.bytes().skip(position.byte() as usize).take_while(|byte| *byte == b'\n').count()
        });
        let is_filler = record.iter().all(str::is_empty)
            || record[0].starts_with(['#', '`'])
            || record[0].eq_ignore_ascii_case("total")
            || record == layout.header;
        rows.extend((!is_filler).then_some((layout.line + line, record)));
    }
    if let Some((line, _)) =
        rows.iter().find(|(_, row)| row.iter().skip(layout.header.len()).any(|cell| !cell.is_empty()))
    {
        return Err(TraceError::TooManyFields { line: *line });
    }
    let has_a_gap = |row: &StringRecord| {
        Resource::ALL.iter().any(|it| row.get(layout.amounts[*it].index).is_some_and(amounts::is_gap))
    };
    let gaps = rows.extract_if(.., |(_, row)| has_a_gap(row)).map(|(line, _)| line).collect();
    let column = |index: usize| {
        Vec::from_iter(rows.iter().map(|(line, row)| (*line, row.get(index).unwrap_or_default())))
    };
    let in_column = |index: usize| {
        let name = &layout.header[index];
        move |CellError { line, problem }| TraceError::InvalidCell { line, column: name.into(), problem }
    };
    layout
        .header
        .iter()
        .enumerate()
        .try_for_each(|(index, name)| mixing::check_column(name, || column(index)))?;
    let times = times::read(&column(layout.time)).map_err(in_column(layout.time))?;
    let [cpu, memory] = Resource::ALL.map(|resource| {
        let Column { index, unit } = layout.amounts[resource];
        amounts::read(&column(index), resource, unit, layout.separator).map_err(in_column(index))
    });
    let usage = cpu?.into_iter().zip(memory?).map(|(cpu, memory)| PerResource { cpu, memory });
    let points = times.into_iter().zip(usage).map(|(time, usage)| TracePoint { time, usage });
    Ok(Trace { points: in_order(points.zip(rows.iter().map(|(line, _)| *line)).collect())?, gaps })
}

/// Limits lines and fields as well as bytes, because a parsed row takes many times the memory of a short line.
fn check_size(text: &str) -> Result<(), TraceError> {
    let lines = text.lines().count();
    let fields = lines + text.bytes().filter(|byte| SEPARATORS.contains(byte)).count();
    if lines > MAX_LINES || fields > MAX_FIELDS {
        return Err(TraceError::TooLarge { lines, fields });
    }
    Ok(())
}

/// Sorts the points, each given with its line number, and drops exact duplicates.
fn in_order(mut points: Vec<(TracePoint, usize)>) -> Result<Vec<TracePoint>, TraceError> {
    points.sort_by_key(|(point, _)| point.time);
    points.dedup_by_key(|(point, _)| *point);
    match points.windows(2).find(|pair| pair[0].0.time == pair[1].0.time) {
        Some(&[(_, first), (_, second)]) => Err(TraceError::RepeatedTime { first, second }),
        _ if points.is_empty() => Err(TraceError::NoRows),
        _ => mixing::check_spacing(&points)
            .and_then(|()| mixing::check_overlap(&points))
            .map(|()| points.into_iter().map(|(point, _)| point).collect()),
    }
}

/// What is wrong with a cell of some column. Errors are ordered by line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CellError {
    line: usize,
    problem: String,
}

impl CellError {
    fn new(line: usize, problem: impl Into<String>) -> Self {
        Self { line, problem: problem.into() }
    }
}

/// What the header row says about a file's format.
struct Layout {
    separator: u8,
    header: StringRecord,
    /// The header's line number.
    line: usize,
    /// The index of the time column.
    time: usize,
    amounts: PerResource<Column>,
}

#[derive(Clone, Copy)]
struct Column {
    index: usize,
    /// The number of millicores or bytes in the column's unit.
    unit: f64,
}

impl Layout {
    /// Finds the header among the first lines. Returns the layout and the text below the header.
    fn find(text: &str) -> Result<(Self, &str), TraceError> {
        let (mut rest, mut first_error) = (text, None);
        for (index, line) in text.split_inclusive('\n').enumerate().take(MAX_TITLE_ROWS) {
            rest = &rest[line.len()..];
            for separator in SEPARATORS {
                let Some(Ok(header)) = records(line, separator).next() else { continue };
                match Self::new(header, separator, index + 1) {
                    Some(Ok(layout)) => return Ok((layout, rest)),
                    Some(Err(problem)) => _ = first_error.get_or_insert(problem),
                    None => {}
                }
            }
        }
        Err(first_error.unwrap_or(TraceError::NoHeader))
    }

    /// Returns `None` if the row does not look like a header, and an error if it is an invalid header.
    fn new(header: StringRecord, separator: u8, line: usize) -> Option<Result<Self, TraceError>> {
        let names: Vec<_> = header.iter().map(plain).collect();
        let find_column = |what: &'static str, units: &[(&str, f64)]| {
            let unit_of =
                |name: &String| units.iter().find(|(known, _)| name == known).map(|(_, unit)| *unit);
            match names
                .iter()
                .enumerate()
                .filter_map(|(index, name)| Some(Column { index, unit: unit_of(name)? }))
                .collect::<Vec<_>>()[..]
            {
                [column] => Ok(column),
                [] => Err(TraceError::MissingColumn { line, what }),
                _ => Err(TraceError::RepeatedColumn { line, what }),
            }
        };
        let columns = [
            find_column("the time", TIME),
            find_column("CPU with its unit", CPU),
            find_column("memory with its unit", MEMORY),
        ];
        (names.len() > 1 && columns.iter().any(Result::is_ok)).then(|| {
            let [time, cpu, memory] = columns;
            Ok(Self {
                separator,
                header,
                line,
                time: time?.index,
                amounts: PerResource { cpu: cpu?, memory: memory? },
            })
        })
    }
}

/// A column's name without case, spaces and punctuation.
fn plain(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

const HEADER: &str = "timestamp,cpu_cores,memory_bytes";
const TIME: &[(&str, f64)] = &[("timestamp", 1.0), ("time", 1.0), ("datetime", 1.0), ("date", 1.0)];
const CPU: &[(&str, f64)] = &[("cpucores", 1000.0), ("cpumillicores", 1.0)];
const MEMORY: &[(&str, f64)] = &[
    ("memorybytes", 1.0),
    ("memorykib", 1024.0),
    ("memorymib", 1_048_576.0),
    ("memorygib", 1_073_741_824.0),
];
const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_LINES: usize = 4_000_000;
const MAX_FIELDS: usize = 32_000_000;
const MAX_TITLE_ROWS: usize = 50;
/// A year of samples every ten seconds is 90 MiB.
const MAX_TRACE_BYTES: u64 = 128 << 20;
