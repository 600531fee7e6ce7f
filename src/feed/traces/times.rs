//! A column of times: Unix numbers, or dates in one of the usual spellings. Without a zone they are UTC.

use jiff::{
    Timestamp,
    civil::{Date, Time},
    fmt::{rfc2822, strtime},
    tz::Offset,
};

use super::{
    Problem,
    amounts::{number, shown},
};

pub fn read(cells: &[(usize, &str)]) -> Result<Vec<Timestamp>, Problem> {
    let all = |read: &dyn Fn(&str) -> Option<Timestamp>| {
        let unreadable = |line, cell| {
            (line, format!("{} is not a time; write Unix seconds or 2026-01-31T09:30:00Z", shown(cell)))
        };
        let read =
            |&(line, cell)| read(cell).filter(|it| it.as_second() >= 0).ok_or_else(|| unreadable(line, cell));
        cells.iter().map(read).collect::<Result<Vec<_>, _>>()
    };
    let unix = |cell: &str| number(cell, if cell.matches('.').count() > 1 { ',' } else { '.' });
    if let Some((line, cell)) = cells.first().filter(|(_, first)| unix(first).is_some()) {
        let largest = cells.iter().filter_map(|(_, cell)| unix(cell)).fold(0.0, f64::max);
        if largest < 1e5 && cells.iter().any(|(_, cell)| unix(cell).is_some_and(|it| it.fract() > 0.0)) {
            return Err((
                *line,
                format!("{} may be a spreadsheet's day number; format the column as a date", shown(cell)),
            ));
        }
        // Seconds, or else thousandths of them, and so on: whichever comes to a date of our times.
        let per_second = [1.0, 1e3, 1e6].into_iter().find(|it| largest / it < 1e11).unwrap_or(1e9);
        return all(&|cell| {
            Timestamp::from_millisecond((unix(cell)? / per_second * 1e3).round() as i64).ok()
        });
    }
    let [day_first, month_first] = [DAY_FIRST, MONTH_FIRST].map(|local| all(&|cell| written(cell, local)));
    match (day_first, month_first) {
        (Ok(one), Ok(other)) => match one.iter().zip(&other).position(|(a, b)| a != b) {
            None => Ok(one),
            Some(at) => Err((
                cells[at].0,
                format!(
                    "{} may have the day or the month first; write dates as 2026-01-31",
                    shown(cells[at].1)
                ),
            )),
        },
        (Ok(times), _) | (_, Ok(times)) => Ok(times),
        (Err(one), Err(other)) => Err(one.max(other)),
    }
}

/// `local` are the spellings of a date that depend on the country.
fn written(cell: &str, local: &[&str]) -> Option<Timestamp> {
    if let Ok(time) = cell.parse().or_else(|_| rfc2822::parse(cell).map(|it| it.timestamp())) {
        return Some(time);
    }
    let (date, rest) = DATES.iter().chain(local).find_map(|format| {
        let (parsed, length) = strtime::BrokenDownTime::parse_prefix(format, cell).ok()?;
        let date: Date = parsed.to_date().ok().filter(|it| it.year() >= 1970)?;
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
