//! Whether two groups have the same kind of node apart from its location, within cluster-autoscaler's tolerances.

use crate::{
    config::NodeSettings,
    fit::Host,
    model::{Amounts, Name, ResourceName},
};

pub fn is_similar(a: &Host, b: &Host, settings: &NodeSettings) -> bool {
    let labels = |host: &Host| {
        host.node.labels.filtered(|key, value| {
            *value != host.node.name
                && !is_location_label(key)
                && !settings.balancing_ignored_labels.contains(key)
        })
    };
    is_within(&a.capacity_with_devices(), &b.capacity_with_devices(), |name| {
        if *name == ResourceName::Memory { 0.015 } else { 0.0 }
    }) && is_within(&a.node.allocatable, &b.node.allocatable, |_| 0.05)
        && is_within(&a.free(), &b.free(), |_| 0.05)
        && labels(a) == labels(b)
}

fn is_within(a: &Amounts, b: &Amounts, tolerance: impl Fn(&ResourceName) -> f64) -> bool {
    a.iter().chain(b.iter()).all(|(name, _)| {
        let (a, b) = (a.get(name), b.get(name));
        a.abs_diff(b) as f64 <= a.max(b) as f64 * tolerance(name)
    })
}

fn is_location_label(key: &Name) -> bool {
    let group_labels = [
        "beta.kubernetes.io/fluentd-ds-ready",
        "kops.k8s.io/instancegroup",
        "alpha.eksctl.io/instance-id",
        "alpha.eksctl.io/nodegroup-name",
        "eks.amazonaws.com/nodegroup",
        "eks.amazonaws.com/sourceLaunchTemplateId",
        "eks.amazonaws.com/sourceLaunchTemplateVersion",
        "k8s.amazonaws.com/eniConfig",
    ];
    ["/zone", "/zone-id", "/region"].iter().any(|end| key.ends_with(end)) || group_labels.contains(&&**key)
}
