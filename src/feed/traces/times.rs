//! Parses a column of times: Unix timestamps, or dates in a common format. A time without a zone is in UTC.

use jiff::{
    Timestamp,
    civil::{Date, Time},
    fmt::{rfc2822, strtime},
    tz::Offset,
};

use super::{
    CellError,
    amounts::{number, quoted},
};

/// Each cell comes with its line number.
pub fn read(cells: &[(usize, &str)]) -> Result<Vec<Timestamp>, CellError> {
    let read_all = |read: &dyn Fn(&str) -> Option<Timestamp>| {
        let unreadable = |line, cell| {
            CellError::new(
                line,
                format!("{} is not a time; write Unix seconds or 2026-01-31T09:30:00Z", quoted(cell)),
            )
        };
        let read = |&(line, cell)| {
            read(cell).filter(|time| time.as_second() >= 0).ok_or_else(|| unreadable(line, cell))
        };
        cells.iter().map(read).collect::<Result<Vec<_>, _>>()
    };
    let unix = |cell: &str| number(cell, if cell.matches('.').count() > 1 { ',' } else { '.' });
    if let Some((line, cell)) = cells.first().filter(|(_, first)| unix(first).is_some()) {
        let largest = cells.iter().filter_map(|(_, cell)| unix(cell)).fold(0.0, f64::max);
        if largest < 1e5
            && cells.iter().any(|(_, cell)| unix(cell).is_some_and(|number| number.fract() > 0.0))
        {
            return Err(CellError::new(
                *line,
                format!("{} may be a spreadsheet's day number; format the column as a date", quoted(cell)),
            ));
        }
        if let Some((line, cell)) =
            cells.iter().find(|(_, cell)| cell.find("E+").is_some_and(|digits| digits < 10))
        {
            return Err(CellError::new(
                *line,
                format!("{} has lost digits in a spreadsheet; export the file again", quoted(cell)),
            ));
        }
        // The unit may be seconds, milliseconds, microseconds or nanoseconds. Take the first that gives a plausible
        // date.
        let per_second = [1.0, 1e3, 1e6].into_iter().find(|scale| largest / scale < 1e11).unwrap_or(1e9);
        return read_all(&|cell| {
            Timestamp::from_millisecond((unix(cell)? / per_second * 1e3).round() as i64).ok()
        });
    }
    let [day_first, month_first] =
        [DAY_FIRST, MONTH_FIRST].map(|local_formats| read_all(&|cell| parse_date_time(cell, local_formats)));
    match (day_first, month_first) {
        (Ok(one), Ok(other)) => match one.iter().zip(&other).position(|(a, b)| a != b) {
            None => Ok(one),
            Some(at) => Err(CellError::new(
                cells[at].0,
                format!(
                    "{} may have the day or the month first; write dates as 2026-01-31",
                    quoted(cells[at].1)
                ),
            )),
        },
        (Ok(times), _) | (_, Ok(times)) => Ok(times),
        (Err(one), Err(other)) => Err(one.max(other)),
    }
}

/// `local_formats` are the date formats that depend on the country: either `DAY_FIRST` or `MONTH_FIRST`.
fn parse_date_time(cell: &str, local_formats: &[&str]) -> Option<Timestamp> {
    if let Ok(time) = cell.parse().or_else(|_| rfc2822::parse(cell).map(|zoned| zoned.timestamp())) {
        return Some(time);
    }
    let (date, rest) = DATES.iter().chain(local_formats).find_map(|format| {
        let (parsed, length) = strtime::BrokenDownTime::parse_prefix(format, cell).ok()?;
        let date: Date = parsed.to_date().ok().filter(|date| date.year() >= 1970)?;
        Some((date, cell.get(length..)?))
            .filter(|(_, rest)| !rest.starts_with(|it: char| it.is_ascii_digit()))
    })?;
    let rest = rest.trim_start_matches([',', ' ', 'T']).trim_end_matches("UTC").trim_end_matches('Z');
    let rest = rest.replace('\u{202f}', " ");
    let (time, offset) = match rest.trim() {
        "" => (Time::midnight(), None),
        rest => TIMES.iter().find_map(|format| {
            let parsed = ["", " %:z", " %z"]
                .iter()
                .find_map(|zone| strtime::parse(format!("{format}{zone}"), rest).ok())?;
            Some((parsed.to_time().ok()?, parsed.offset()))
        })?,
    };
    offset.unwrap_or(Offset::UTC).to_timestamp(date.to_datetime(time)).ok()
}

const DATES: &[&str] = &[
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%b %d %Y",
];
const DAY_FIRST: &[&str] = &["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y"];
const MONTH_FIRST: &[&str] = &["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"];
const TIMES: &[&str] = &["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
