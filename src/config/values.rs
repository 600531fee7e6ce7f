//! Types for the values of settings. Each is validated when it is decoded.

use std::{fmt, time::Duration};

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::Deserialize;
use serde_json::Value;

use crate::model::rough_duration;

/// Why a value is invalid. A variant's field is the value as the user wrote it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ValueError {
    #[error("{0} is not a duration; write it like 90s, 12h or 8d")]
    NotADuration(Value),
    #[error("{0} must be from 0s to ten years")]
    DurationOutOfRange(Value),
    #[error("must be at least 1s")]
    IntervalTooShort,
    #[error("{0} must be from 0 to 1")]
    NotAFraction(f64),
    #[error("{0:?} is not a regular expression; .* matches anything")]
    NotAPattern(String),
    #[error("{0} is not a name; write one lower-case name for each item, in which * matches anything")]
    NotANamePattern(Value),
    #[error(
        "{0} is not a label selector; write it like {{matchLabels: {{tier: \"web\"}}}}, or with matchExpressions"
    )]
    NotASelector(Value),
    #[error("{0} is not a time of day; write it like \"22:30\"")]
    NotATimeOfDay(Value),
    #[error("{0:?} is not a time zone; write it like UTC or Europe/Berlin")]
    NotATimeZone(String),
}

/// A length of time from zero to ten years, written like `90s`, `1h30m` or `8d`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Period(pub SignedDuration);

impl TryFrom<Value> for Period {
    type Error = ValueError;

    fn try_from(written: Value) -> Result<Self, ValueError> {
        if written == 0 || written == "0" {
            return Ok(Self(SignedDuration::ZERO));
        }
        let span = written.as_str().and_then(|text| text.trim().parse::<Span>().ok());
        match span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()) {
            None => Err(ValueError::NotADuration(written)),
            Some(duration) if duration.is_negative() || duration.as_hours() > 24 * 3660 => {
                Err(ValueError::DurationOutOfRange(written))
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

/// A [`Period`] of at least a second, which is safe to use as a loop's interval or as a divisor.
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
    type Error = ValueError;

    fn try_from(Period(duration): Period) -> Result<Self, Self::Error> {
        if duration.as_secs() >= 1 { Ok(Self(duration)) } else { Err(ValueError::IntervalTooShort) }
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
    type Error = ValueError;

    fn try_from(number: f64) -> Result<Self, ValueError> {
        if (0.0..=1.0).contains(&number) { Ok(Self(number)) } else { Err(ValueError::NotAFraction(number)) }
    }
}
