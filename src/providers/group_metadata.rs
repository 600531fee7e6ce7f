//! Reads what people write on a group, in annotations or tags.

use jiff::SignedDuration;
use serde_json::Value;

use crate::{
    config::Period,
    model::{GroupOptions, Labels, Quantity, truncated},
};

#[derive(Clone, Copy)]
pub struct GroupMetadata<'a> {
    /// What the provider calls one.
    pub noun: &'static str,
    pub entries: &'a Labels,
}

/// What a text should have been, such as "a duration".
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

    /// cluster-autoscaler's options, with what keeps the group from shrinking: a faulty option for
    /// scale-down may have been meant to protect its nodes, and need not stop its growth.
    pub fn options(self, prefix: &str) -> Result<(GroupOptions, Option<String>), InvalidMetadata> {
        let key = |name: &str| format!("{prefix}{name}");
        let positive = |text| duration(text).ok().filter(|it| it.is_positive()).ok_or(Expected("a duration"));
        let growth = GroupOptions {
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
                ignore_daemon_sets: self.parsed(&key("ignoredaemonsetsutilization"), switch)?,
                ..growth
            })
        };
        Ok(all()
            .map_or_else(|fault| (growth, Some(format!("has a faulty option: {fault}"))), |all| (all, None)))
    }
}

pub fn quantity(text: &str) -> Result<Quantity, Expected> {
    text.parse().ok().filter(|it| *it >= Quantity::ZERO).ok_or(Expected("a quantity"))
}

fn duration(text: &str) -> Result<SignedDuration, Expected> {
    Period::try_from(Value::from(text)).map(|period| period.0).map_err(|_| Expected("a duration"))
}

fn fraction(text: &str) -> Result<f64, Expected> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or(Expected("a number from 0 to 1"))
}

fn switch(text: &str) -> Result<bool, Expected> {
    match &*text.to_lowercase() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(Expected("true or false")),
    }
}
