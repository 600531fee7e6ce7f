//! The answers to the two optional calls: a group's template, and its options.

use std::collections::BTreeMap;

use jiff::SignedDuration;

use super::wire::{self, Count, Options};
use crate::{
    config::{NodeSettings, Period},
    model::{Declared, GroupOptions, Node, ResourceList, ResourceName, Taint, TaintEffect},
    providers::notes::quantity,
};

pub fn declared(template: wire::Template) -> Result<Declared, String> {
    let node =
        template.node.filter(|it| it.status.is_some()).or(template.node_before_1_35).unwrap_or_default();
    let (metadata, status) = (node.metadata.unwrap_or_default(), node.status.unwrap_or_default());
    // Servers make up a name for each answer.
    let is_its_name =
        |key: &str, value: &str| key == Node::HOSTNAME || (!value.is_empty() && value == metadata.name);
    let labels = metadata.labels.iter().filter(|(key, value)| !is_its_name(key, value));
    let taints = node.spec.unwrap_or_default().taints.into_iter().filter_map(|taint| {
        Some(Taint {
            effect: TaintEffect::named(&taint.effect)?,
            key: taint.key.into(),
            value: taint.value.into(),
        })
    });
    let (mut capacity, allocatable) = (resources(status.capacity)?, resources(status.allocatable)?);
    capacity.fill_from(&allocatable);
    Ok(Declared {
        capacity,
        allocatable,
        labels: labels.map(|(key, value)| (&**key, &**value)).collect(),
        taints: taints.collect(),
        ..Declared::default()
    })
}

/// Servers list a device that the group lacks with a count of 0.
fn resources(listed: BTreeMap<String, wire::Quantity>) -> Result<ResourceList, String> {
    let mut list = ResourceList::default();
    for (name, wire::Quantity { text }) in listed {
        let amount = quantity(&text).map_err(|problem| format!("its {name:.80} {problem}"))?;
        list.set(ResourceName::named(&name), Some(amount).filter(|it| it.is_positive()));
    }
    Ok(list)
}

/// What the server is told that it may return unchanged.
pub fn defaults(settings: &NodeSettings) -> Options {
    let down = &settings.scale_down;
    let seconds = |Period(time)| Some(Count { count: time.as_secs() });
    let nanoseconds = |Period(time)| Some(Count { count: time.as_secs().saturating_mul(NANOSECONDS) });
    Options {
        utilization_threshold: down.utilization_threshold.get(),
        gpu_utilization_threshold: down.gpu_utilization_threshold.get(),
        is_zero_or_max: false,
        ignore_daemon_sets: down.ignore_daemon_sets,
        unneeded_nanoseconds: nanoseconds(down.unneeded_time),
        unready_nanoseconds: nanoseconds(down.unready_time),
        provision_nanoseconds: nanoseconds(settings.max_provision_time),
        unneeded_seconds: seconds(down.unneeded_time),
        unready_seconds: seconds(down.unready_time),
        provision_seconds: seconds(settings.max_provision_time),
    }
}

/// A time that is given in neither form is the settings'. Upstream would take it for zero, and
/// remove nodes at once.
pub fn options(options: Options) -> GroupOptions {
    let time = |seconds: Option<Count>, nanoseconds: Option<Count>| {
        let seconds = seconds.map(|it| it.count).or(nanoseconds.map(|it| it.count / NANOSECONDS));
        seconds.filter(|it| *it >= 0).map(SignedDuration::from_secs)
    };
    let fraction = |number: f64| Some(if number.is_nan() { 0.0 } else { number.clamp(0.0, 1.0) });
    GroupOptions {
        max_provision_time: time(options.provision_seconds, options.provision_nanoseconds)
            .filter(|it| it.is_positive()),
        max_startup_time: None,
        utilization_threshold: fraction(options.utilization_threshold),
        gpu_utilization_threshold: fraction(options.gpu_utilization_threshold),
        unneeded_time: time(options.unneeded_seconds, options.unneeded_nanoseconds),
        unready_time: time(options.unready_seconds, options.unready_nanoseconds),
        ignore_daemon_sets: Some(options.ignore_daemon_sets),
    }
}

const NANOSECONDS: i64 = 1_000_000_000;
