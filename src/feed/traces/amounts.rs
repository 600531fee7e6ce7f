//! Parses a column of numbers, which may have a decimal point or a decimal comma, and thousands separators.

use super::CellError;
use crate::model::{Quantity, Resource, truncated};

/// Returns millicores or bytes. Each cell comes with its line number. `unit` is the number of millicores or bytes
/// in the column's unit, and `separator` is the file's field separator.
pub fn read(
    cells: &[(usize, &str)],
    resource: Resource,
    unit: f64,
    separator: u8,
) -> Result<Vec<i64>, CellError> {
    let read_with = |decimal| {
        let read = |&(line, cell): &(usize, &str)| {
            let amount = number(cell, decimal)
                .map(|number| (number * unit).round())
                .or_else(|| with_suffix(cell, resource))
                .or_else(|| with_unit(cell, resource, decimal));
            match amount {
                Some(amount) if (0.0..=MAX_AMOUNT[resource as usize]).contains(&amount) => Ok(amount as i64),
                Some(_) => Err(CellError::new(
                    line,
                    format!("{} is negative, or more than any machine has", quoted(cell)),
                )),
                None if cell.is_empty() => {
                    Err(CellError::new(line, "is missing, as if the row were cut short"))
                }
                None => Err(CellError::new(line, format!("{} is not a number", quoted(cell)))),
            }
        };
        cells.iter().map(read).collect::<Result<Vec<_>, _>>()
    };
    match (read_with('.'), read_with(',')) {
        (Ok(point), Ok(comma)) => {
            let Some(at) = point.iter().zip(&comma).position(|(a, b)| a != b) else { return Ok(point) };
            // Both readings parse but differ, as for `1,250`. Bytes are never fractional, nobody has thousands of
            // cores, and in a comma-separated file a point is a decimal point.
            let ((line, cell), is_cores) = (cells[at], resource == Resource::Cpu && unit > 1.0);
            match cell.contains(',') {
                has_comma if (resource, unit) == (Resource::Memory, 1.0) => {
                    Ok(if has_comma { point } else { comma })
                }
                false if separator == b',' || is_cores => Ok(point),
                true if separator == b';' && is_cores => Ok(comma),
                _ => Err(CellError::new(
                    line,
                    format!(
                        "{} may have decimals or thousands; write it with a decimal point and no thousands separator",
                        quoted(cell)
                    ),
                )),
            }
        }
        (Ok(amounts), _) | (_, Ok(amounts)) => Ok(amounts),
        // The reading that got further is more likely to be the right one, so report its error.
        (Err(point), Err(comma)) => Err(if comma.line > point.line { comma } else { point }),
    }
}

/// Parses a number with the given decimal mark. The digits before the mark may be grouped in threes.
pub fn number(cell: &str, decimal: char) -> Option<f64> {
    let (whole, fraction) = cell.split_once(decimal).unwrap_or((cell, ""));
    let mut groups = whole.split(['.', ',', ' ', '\'', '’', '\u{a0}', '\u{202f}']);
    let (first, rest) = (groups.next()?, Vec::from_iter(groups));
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.iter().all(|group| group.len() == 3);
    let fraction = if fraction.is_empty() { String::new() } else { format!(".{fraction}") };
    let plain = (rest.is_empty() || is_grouped).then(|| format!("{first}{}{fraction}", rest.concat()))?;
    plain.parse().ok().filter(|number: &f64| number.is_finite())
}

/// Parses a quantity with a unit suffix, as `kubectl top` writes them: `250m`, `512Mi`.
fn with_suffix(cell: &str, resource: Resource) -> Option<f64> {
    let has_unit =
        cell.ends_with(if resource == Resource::Cpu { &['n', 'u', 'm'][..] } else { &['i', 'k', 'M', 'G'] });
    cell.parse::<Quantity>().ok().filter(|_| has_unit).map(|quantity| resource.amount(quantity) as f64)
}

/// Parses a number with a unit, as a dashboard writes them: `0.41 cores`, `500 MiB`.
fn with_unit(cell: &str, resource: Resource, decimal: char) -> Option<f64> {
    let digits = cell.trim_end_matches(char::is_alphabetic);
    let factor = match (resource, &*cell[digits.len()..].to_lowercase().into_bytes()) {
        (Resource::Cpu, b"core" | b"cores" | b"cpu" | b"vcpu") => 1000.0,
        (Resource::Cpu, b"mcpu" | b"mcore" | b"mcores" | b"millicores") => 1.0,
        (Resource::Cpu, _) if cell[digits.len()..] == *"m" => 1.0,
        (Resource::Memory, b"b" | b"bytes") => 1.0,
        (Resource::Memory, [prefix, rest @ ..]) => {
            let base = match rest {
                b"ib" | b"i" => 1024_f64,
                b"b" => 1000.0,
                _ => return None,
            };
            base.powi(b"kmgt".iter().position(|it| it == prefix)? as i32 + 1)
        }
        _ => return None,
    };
    Some((number(digits.trim_end(), decimal)? * factor).round())
}

/// What dashboards and spreadsheets write where a series has no sample.
pub fn is_gap(cell: &str) -> bool {
    ["", "-", "undefined", "null", "none", "nan", "n/a", "#n/a", "na", "no data"]
        .iter()
        .any(|gap| cell.eq_ignore_ascii_case(gap))
}

/// A cell's text for an error message, shortened and in quotes.
pub fn quoted(cell: &str) -> String {
    format!("{:?}", truncated(cell, 40).to_owned())
}

/// The largest plausible usage, in millicores and in bytes.
const MAX_AMOUNT: [f64; 2] = [1e7, (1_u64 << 48) as f64];
