//! The requests and replies of the optional calls: a group's template node, its autoscaling options and its price.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::wire::{self, Count, Options};
use crate::{
    config::{NodeSettings, Period},
    model::{Declared, GroupOptions, Node, ResourceList, ResourceName, Taint, TaintEffect},
    providers::{GroupError, group_metadata::quantity},
};

pub fn declared(template: wire::Template) -> Result<Declared, GroupError> {
    let node =
        template.node.filter(|node| node.status.is_some()).or(template.node_before_1_35).unwrap_or_default();
    let (metadata, status) = (node.metadata.unwrap_or_default(), node.status.unwrap_or_default());
    // Servers invent a node name for each reply, so labels that hold the name are dropped.
    let holds_node_name =
        |key: &str, value: &str| key == Node::HOSTNAME || (!value.is_empty() && value == metadata.name);
    let labels = metadata.labels.iter().filter(|(key, value)| !holds_node_name(key, value));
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

/// Drops resources with an amount of 0, which is how servers list a device that the group does not have.
fn resources(listed: BTreeMap<String, wire::Quantity>) -> Result<ResourceList, GroupError> {
    let mut list = ResourceList::default();
    for (name, wire::Quantity { text }) in listed {
        let amount = quantity(&text).map_err(|_| GroupError::InvalidCapacity(name.clone()))?;
        list.set(ResourceName::named(&name), Some(amount).filter(|amount| amount.is_positive()));
    }
    Ok(list)
}

/// Asks what a new node of the group would cost for the next hour, as cluster-autoscaler does.
pub fn price_request(group: &str, declared: &Declared) -> wire::PriceRequest {
    let labels = declared.labels.iter().map(|(key, value)| (key.to_string(), value.to_string()));
    let node = wire::NamedNode {
        name: format!("template-node-for-{group}"),
        labels: labels.collect(),
        ..Default::default()
    };
    let now = Timestamp::now().as_second();
    let [start, end] = [now, now + 3600].map(|count| Some(Count { count }));
    wire::PriceRequest { node: Some(node), start_before_1_35: start, end_before_1_35: end, start, end }
}

/// The default options that are sent to the server, which may return them unchanged.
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

/// Converts the server's options. Each duration has two wire forms, and a server may echo the form that it does not
/// know, so the form that differs from `sent` is used. A duration that is set in neither form falls back to the
/// settings. Upstream would read it as zero, and remove nodes at once.
pub fn options(options: Options, sent: &Options) -> GroupOptions {
    let time = |seconds: Option<Count>, nanoseconds: Option<Count>, sent: Option<Count>| {
        let forms = [seconds.map(|time| time.count), nanoseconds.map(|time| time.count / NANOSECONDS)];
        let changed =
            forms.into_iter().flatten().find(|seconds| Some(*seconds) != sent.map(|time| time.count));
        changed.filter(|seconds| *seconds >= 0).map(SignedDuration::from_secs)
    };
    let fraction = |number: f64| Some(if number.is_nan() { 0.0 } else { number.clamp(0.0, 1.0) });
    GroupOptions {
        max_provision_time: time(
            options.provision_seconds,
            options.provision_nanoseconds,
            sent.provision_seconds,
        )
        .filter(|time| time.is_positive()),
        max_startup_time: None,
        utilization_threshold: fraction(options.utilization_threshold),
        gpu_utilization_threshold: fraction(options.gpu_utilization_threshold),
        unneeded_time: time(options.unneeded_seconds, options.unneeded_nanoseconds, sent.unneeded_seconds),
        unready_time: time(options.unready_seconds, options.unready_nanoseconds, sent.unready_seconds),
        ignore_daemon_sets: Some(options.ignore_daemon_sets),
    }
}

const NANOSECONDS: i64 = 1_000_000_000;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    #[test]
    fn a_duration_is_read_from_whichever_form_the_server_changed() {
        let sent = defaults(&Settings::default().nodes);
        let (hour, hour_in_nanoseconds) =
            (Some(Count { count: 3600 }), Some(Count { count: 3600 * NANOSECONDS }));
        for (reply, expected) in [
            (Options { unneeded_seconds: hour, ..sent }, Some(3600)),
            (Options { unneeded_nanoseconds: hour_in_nanoseconds, ..sent }, Some(3600)),
            (Options { unneeded_nanoseconds: hour_in_nanoseconds, ..Options::default() }, Some(3600)),
            (Options::default(), None),
        ] {
            assert_eq!(options(reply, &sent).unneeded_time.map(|it| it.as_secs()), expected);
        }
    }
}
