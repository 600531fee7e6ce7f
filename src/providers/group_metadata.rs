//! Parses the annotations or tags that users put on a node group.

use jiff::SignedDuration;
use serde_json::Value;

use crate::{
    config::Period,
    model::{GroupOptions, Labels, Quantity, truncated},
};

#[derive(Clone, Copy)]
pub struct GroupMetadata<'a> {
    /// What the provider calls an entry, for error messages: "annotation" or "tag".
    pub noun: &'static str,
    pub entries: &'a Labels,
}

/// What an invalid value should have been, such as "a duration".
#[derive(Clone, Copy, Debug)]
pub struct Expected(pub &'static str);

#[derive(Clone, Debug, thiserror::Error)]
#[error("its {noun} {key}, {text:?}, is not {}", .expected.0)]
pub struct InvalidMetadata {
    noun: &'static str,
    key: String,
    text: String,
    expected: Expected,
}

impl<'a> GroupMetadata<'a> {
    pub fn annotations(entries: &'a Labels) -> Self {
        Self { noun: "annotation", entries }
    }

    /// Parses the value of `key`, or returns `None` if the group has no such entry.
    pub fn parsed<T>(
        self,
        key: &str,
        parse: impl Fn(&'a str) -> Result<T, Expected>,
    ) -> Result<Option<T>, InvalidMetadata> {
        let describe = |text: &str, expected| InvalidMetadata {
            noun: self.noun,
            key: key.into(),
            text: truncated(text, 80).into(),
            expected,
        };
        let text = self.entries.get(key);
        text.map(|text| parse(text.trim()).map_err(|problem| describe(text, problem))).transpose()
    }

    /// Parses cluster-autoscaler's per-group options. An invalid scale-down option is not an error, because it need
    /// not stop scale-up. It may have been meant to protect nodes, though, so it is returned as a reason not to
    /// shrink the group.
    pub fn options(self, prefix: &str) -> Result<(GroupOptions, Option<String>), InvalidMetadata> {
        let key = |name: &str| format!("{prefix}{name}");
        let positive =
            |text| duration(text).ok().filter(|time| time.is_positive()).ok_or(Expected("a duration"));
        let scale_up = GroupOptions {
            max_provision_time: self.parsed(&key("maxnodeprovisiontime"), positive)?,
            max_startup_time: self.parsed(&key("maxnodestartuptime"), positive)?,
            ..GroupOptions::default()
        };
        let all = || {
            Ok::<_, InvalidMetadata>(GroupOptions {
                utilization_threshold: self.parsed(&key("scaledownutilizationthreshold"), fraction)?,
                gpu_utilization_threshold: self.parsed(&key("scaledowngpuutilizationthreshold"), fraction)?,
                unneeded_time: self.parsed(&key("scaledownunneededtime"), duration)?,
                unready_time: self.parsed(&key("scaledownunreadytime"), duration)?,
                ignore_daemon_sets: self.parsed(&key("ignoredaemonsetsutilization"), boolean)?,
                ..scale_up
            })
        };
        Ok(all().map_or_else(
            |error| (scale_up, Some(format!("has an invalid option: {error}"))),
            |all| (all, None),
        ))
    }
}

pub fn quantity(text: &str) -> Result<Quantity, Expected> {
    text.parse().ok().filter(|quantity| *quantity >= Quantity::ZERO).ok_or(Expected("a quantity"))
}

fn duration(text: &str) -> Result<SignedDuration, Expected> {
    Period::try_from(Value::from(text)).map(|period| period.0).map_err(|_| Expected("a duration"))
}

fn fraction(text: &str) -> Result<f64, Expected> {
    text.parse().ok().filter(|number| (0.0..=1.0).contains(number)).ok_or(Expected("a number from 0 to 1"))
}

fn boolean(text: &str) -> Result<bool, Expected> {
    match &*text.to_lowercase() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(Expected("true or false")),
    }
}
