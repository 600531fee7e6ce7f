//! Reads what people write on a group, in annotations or tags.

use jiff::SignedDuration;
use serde_json::Value;

use crate::{
    config::Period,
    model::{GroupOptions, Labels, Quantity},
};

#[derive(Clone, Copy)]
pub struct Notes<'a> {
    /// What the provider calls one.
    pub noun: &'static str,
    pub entries: &'a Labels,
}

impl<'a> Notes<'a> {
    pub fn annotations(entries: &'a Labels) -> Self {
        Self { noun: "annotation", entries }
    }

    pub fn parsed<T>(
        self,
        key: &str,
        parse: impl Fn(&'a str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let describe = |text: &str, problem| {
            format!("its {} {key}, {:?}, {problem}", self.noun, &text[..text.floor_char_boundary(80)])
        };
        let text = self.entries.get(key);
        text.map(|text| parse(text.trim()).map_err(|problem| describe(text, problem))).transpose()
    }

    /// cluster-autoscaler's options, with what keeps the group from shrinking: a faulty option for
    /// scale-down may have been meant to protect its nodes, and need not stop its growth.
    pub fn options(self, prefix: &str) -> Result<(GroupOptions, Option<String>), String> {
        let key = |name: &str| format!("{prefix}{name}");
        let positive =
            |text| duration(text).ok().filter(|it| it.is_positive()).ok_or("is not a duration".into());
        let growth = GroupOptions {
            max_provision_time: self.parsed(&key("maxnodeprovisiontime"), positive)?,
            max_startup_time: self.parsed(&key("maxnodestartuptime"), positive)?,
            ..GroupOptions::default()
        };
        let all = || {
            Ok::<_, String>(GroupOptions {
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

pub fn quantity(text: &str) -> Result<Quantity, String> {
    text.parse().ok().filter(|it| *it >= Quantity::ZERO).ok_or("is not a quantity".into())
}

fn duration(text: &str) -> Result<SignedDuration, String> {
    Period::try_from(Value::from(text)).map(|period| period.0).map_err(|_| "is not a duration".into())
}

fn fraction(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or("is not a number from 0 to 1".into())
}

fn switch(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err("is neither true nor false".into()),
    }
}
