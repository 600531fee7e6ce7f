//! The kinds of value that settings hold, valid by construction.

use std::{fmt, time::Duration};

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::Deserialize;
use serde_json::Value;

use crate::model::rough_duration;

/// A length of time from zero to ten years, written like `90s`, `1h30m` or `8d`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Period(pub SignedDuration);

impl TryFrom<Value> for Period {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        if written == 0 || written == "0" {
            return Ok(Self(SignedDuration::ZERO));
        }
        let span = written.as_str().and_then(|text| text.trim().parse::<Span>().ok());
        match span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()) {
            None => Err(format!("{written} is not a duration; write it like 90s, 12h or 8d")),
            Some(duration) if duration.is_negative() || duration.as_hours() > 24 * 3660 => {
                Err(format!("{written} must be from 0s to ten years"))
            }
            Some(duration) => Ok(Self(duration)),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&rough_duration(self.0))
    }
}

/// A [`Period`] of at least a second, so that it can pace a loop or divide a time.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Period")]
pub struct Interval(SignedDuration);

impl Interval {
    pub fn duration(self) -> Duration {
        self.0.unsigned_abs()
    }

    pub fn seconds(self) -> i64 {
        self.0.as_secs()
    }
}

impl TryFrom<Period> for Interval {
    type Error = &'static str;

    fn try_from(Period(duration): Period) -> Result<Self, Self::Error> {
        if duration.as_secs() >= 1 { Ok(Self(duration)) } else { Err("must be at least 1s") }
    }
}

/// A number from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "f64")]
pub struct Fraction(f64);

impl Fraction {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Fraction {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        if (0.0..=1.0).contains(&number) {
            Ok(Self(number))
        } else {
            Err(format!("{number} must be from 0 to 1"))
        }
    }
}
