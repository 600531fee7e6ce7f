//! A column of numbers, with a decimal point or a decimal comma, and perhaps grouped digits.

use super::Problem;
use crate::model::{Quantity, Resource, truncated};

/// `unit` is the millicores or bytes in one of the column's units.
pub fn read(
    cells: &[(usize, &str)],
    resource: Resource,
    unit: f64,
    separator: u8,
) -> Result<Vec<i64>, Problem> {
    let with = |decimal| {
        let read = |&(line, cell): &(usize, &str)| {
            let amount =
                number(cell, decimal).map(|it| (it * unit).round()).or_else(|| with_suffix(cell, resource));
            match amount {
                Some(amount) if (0.0..=LARGEST[resource as usize]).contains(&amount) => Ok(amount as i64),
                Some(_) => Err((line, format!("{} is negative, or more than any machine has", shown(cell)))),
                None if cell.is_empty() => Err((line, "is empty; fill it in, or delete the row".into())),
                None => Err((line, format!("{} is not a number", shown(cell)))),
            }
        };
        cells.iter().map(read).collect::<Result<Vec<_>, _>>()
    };
    match (with('.'), with(',')) {
        (Ok(point), Ok(comma)) => {
            let Some(at) = point.iter().zip(&comma).position(|(a, b)| a != b) else { return Ok(point) };
            // Nobody has a fraction of a byte, or thousands of cores. And where commas part the fields, a point is decimal.
            let ((line, cell), is_cores) = (cells[at], resource == Resource::Cpu && unit > 1.0);
            match cell.contains(',') {
                is_comma if (resource, unit) == (Resource::Memory, 1.0) => {
                    Ok(if is_comma { point } else { comma })
                }
                false if separator == b',' || is_cores => Ok(point),
                true if separator == b';' && is_cores => Ok(comma),
                _ => Err((
                    line,
                    format!(
                        "{} may have decimals or thousands; write it with a point and no grouping",
                        shown(cell)
                    ),
                )),
            }
        }
        (Ok(amounts), _) | (_, Ok(amounts)) => Ok(amounts),
        (Err(point), Err(comma)) => Err(if comma.0 > point.0 { comma } else { point }),
    }
}

/// The digits before the decimal mark may be grouped in threes.
pub fn number(cell: &str, decimal: char) -> Option<f64> {
    let (whole, fraction) = cell.split_once(decimal).unwrap_or((cell, ""));
    let mut groups = whole.split(['.', ',', ' ', '\'', '’', '\u{a0}', '\u{202f}']);
    let (first, rest) = (groups.next()?, Vec::from_iter(groups));
    let is_grouped =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && rest.iter().all(|it| it.len() == 3);
    let fraction = if fraction.is_empty() { String::new() } else { format!(".{fraction}") };
    let plain = (rest.is_empty() || is_grouped).then(|| format!("{first}{}{fraction}", rest.concat()))?;
    plain.parse().ok().filter(|it: &f64| it.is_finite())
}

/// As `kubectl top` writes them: `250m`, `512Mi`.
fn with_suffix(cell: &str, resource: Resource) -> Option<f64> {
    let has_unit =
        cell.ends_with(if resource == Resource::Cpu { &['n', 'u', 'm'][..] } else { &['i', 'k', 'M', 'G'] });
    cell.parse::<Quantity>().ok().filter(|_| has_unit).map(|it| resource.amount(it) as f64)
}

pub fn shown(cell: &str) -> String {
    format!("{:?}", truncated(cell, 40).to_owned())
}

const LARGEST: [f64; 2] = [1e7, (1_u64 << 48) as f64];
