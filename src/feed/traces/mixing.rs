//! Notices a file that holds the samples of several containers. Their mixture would be scored as one wild trace.

use super::{TraceError, amounts::quoted, plain};
use crate::model::{TracePoint, truncated};

/// A column may name what was sampled. Either its name says so, or its cells keep alternating between names.
pub fn check_column<'a>(name: &str, cells: impl FnOnce() -> Vec<(usize, &'a str)>) -> Result<(), TraceError> {
    let (plain, mut cells) = (plain(name), cells());
    cells.retain(|(_, cell)| !cell.is_empty());
    let changes = || cells.array_windows().filter(|[(_, a), (_, b)]| a != b);
    let stem = ["name", "id", "uid"].iter().fold(&*plain, |stem, suffix| stem.trim_end_matches(suffix));
    let names_a_source =
        !plain.is_empty() && (plain == "name" || SOURCES.iter().any(|source| stem.ends_with(source)));
    let is_like_a_name =
        |cell: &str| cell.starts_with(|it: char| it.is_ascii_lowercase()) && !cell.contains(' ');
    let alternates = || {
        cells.iter().all(|(_, cell)| is_like_a_name(cell))
            && 2 * changes().count() > cells.len().max(MIN_ROWS)
    };
    match changes().next().filter(|_| names_a_source || alternates()) {
        Some([(_, from), (line, to)]) => Err(TraceError::SeveralSources {
            line: *line,
            column: truncated(name, 40).into(),
            from: quoted(from),
            to: quoted(to),
        }),
        None => Ok(()),
    }
}

/// One scrape samples several pods within a moment. One container is never sampled that often, and then not for long.
pub fn check_spacing(points: &[(TracePoint, usize)]) -> Result<(), TraceError> {
    let steps = || {
        points.array_windows().map(|[(a, _), (b, line)]| (b.time.duration_since(a.time).as_secs_f64(), *line))
    };
    let close = || steps().filter(|(seconds, _)| *seconds < 0.5);
    let pauses = steps().filter(|(seconds, _)| *seconds >= 10.0).count();
    match close().next() {
        Some((_, line)) if 3 * close().count() > points.len() && pauses >= MIN_ROWS => {
            Err(TraceError::Bursts { line })
        }
        _ => Ok(()),
    }
}

/// The file may hold one series after another. Sorted by time, as `points` are, their rows then alternate.
pub fn check_overlap(points: &[(TracePoint, usize)]) -> Result<(), TraceError> {
    let mut in_file = Vec::from_iter(points.iter().map(|(point, line)| (*line, point.time)));
    in_file.sort_unstable();
    let starts =
        Vec::from_iter(in_file.array_windows().filter(|[a, b]| b.1 < a.1).map(|[_, (line, _)]| *line));
    let series_of = |line: &usize| starts.partition_point(|start| start <= line);
    let alternations = points.array_windows().filter(|[(_, a), (_, b)]| series_of(a) != series_of(b)).count();
    match starts.first() {
        // Rows in any other order, such as newest first, make many short series.
        Some(line)
            if starts.len() * MIN_ROWS < points.len() && alternations > 2 * starts.len() + MIN_ROWS =>
        {
            Err(TraceError::SecondSeries { line: *line })
        }
        _ => Ok(()),
    }
}

const SOURCES: [&str; 10] =
    ["pod", "container", "namespace", "workload", "deployment", "app", "service", "instance", "series", "vm"];
/// Fewer rows show no pattern.
const MIN_ROWS: usize = 10;
