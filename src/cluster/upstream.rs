//! Whether the upstream VPA or cluster-autoscaler is active in the cluster.
//!
//! plimsoll stands by while they are active, and a tenant must not be able to cause that. So it accepts only
//! evidence that takes cluster-wide rights to create: a webhook configuration, an object in `kube-system`, or a pod
//! whose ServiceAccount has an autoscaler's rights.

use std::{collections::BTreeSet, fmt, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::Cluster;
use crate::{
    config::Settings,
    model::{AutoscalerStatus, Component, Key, Lease, Name, joined},
};

/// The objects that show that the upstream VPA is active. The list is never empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream(Vec<UpstreamObject>);

#[derive(Clone, Debug, PartialEq)]
pub enum UpstreamObject {
    Pod(Component, Key),
    Lease(Key),
    Webhook(Name),
    StatusConfigMap(Key),
}

/// Why plimsoll changes no node and no node group.
#[derive(Clone, Debug, PartialEq)]
pub enum StandBy {
    DryRun,
    ClusterAutoscaler(UpstreamObject),
}

impl Cluster {
    /// The evidence that the upstream VPA is active, if plimsoll should yield to it. A recommender with another
    /// name serves other VPAs, and does not count.
    pub fn upstream(&self, settings: &Settings, now: Timestamp) -> Option<Upstream> {
        let pods = self.trusted_upstream_pods().filter(|(component, _)| match component {
            Component::Recommender(name) => *name == settings.recommender.name,
            other => *other != &Component::ClusterAutoscaler,
        });
        let webhooks = self.plain.webhook_configurations.values().filter(|it| it.is_upstream_vpa());
        let lease = self.plain.leases.get(&Key::new(SYSTEM_NAMESPACE, Lease::ADMISSION_CONTROLLER));
        let lease = lease.filter(|lease| is_recent(lease.renewed, LEASE_MAX_AGE, now));
        let objects: Vec<_> = pods
            .map(|(component, pod)| UpstreamObject::Pod(component.clone(), pod.clone()))
            .chain(webhooks.map(|configuration| UpstreamObject::Webhook(configuration.key.name.clone())))
            .chain(lease.map(|lease| UpstreamObject::Lease(lease.key.clone())))
            .take(MAX_OBJECTS_LISTED)
            .collect();
        (settings.yield_to_upstream && !objects.is_empty()).then_some(Upstream(objects))
    }

    /// The evidence that cluster-autoscaler is active, if plimsoll should yield to it. Without a provider plimsoll
    /// changes no nodes, so the two cannot conflict.
    pub fn cluster_autoscaler(&self, settings: &Settings, now: Timestamp) -> Option<UpstreamObject> {
        if !(settings.nodes.has_provider() && settings.nodes.yield_to_cluster_autoscaler) {
            return None;
        }
        let pod =
            self.trusted_upstream_pods().find(|(component, _)| **component == Component::ClusterAutoscaler);
        let in_namespace = |namespace: &str| {
            let lease = self.plain.autoscaler_leases.get(&Key::new(namespace, Lease::CLUSTER_AUTOSCALER));
            let lease = lease.filter(|lease| is_recent(lease.renewed, LEASE_MAX_AGE, now));
            let status = self.plain.autoscaler_statuses.get(&Key::new(namespace, AutoscalerStatus::NAME));
            let status = status.filter(|status| is_recent(status.written_by_another, STATUS_MAX_AGE, now));
            lease
                .map(|lease| UpstreamObject::Lease(lease.key.clone()))
                .or(status.map(|status| UpstreamObject::StatusConfigMap(status.key.clone())))
        };
        pod.map(|(component, pod)| UpstreamObject::Pod(component.clone(), pod.clone())).or_else(|| {
            [SYSTEM_NAMESPACE, &settings.nodes.config_map_namespace].into_iter().find_map(in_namespace)
        })
    }

    pub fn reason_not_to_change_nodes(&self, settings: &Settings, now: Timestamp) -> Option<StandBy> {
        match settings.dry_run {
            true => Some(StandBy::DryRun),
            false => self.cluster_autoscaler(settings, now).map(StandBy::ClusterAutoscaler),
        }
    }

    /// The ServiceAccounts whose rights decide whether a pod that looks like an autoscaler counts.
    pub fn upstream_accounts(&self) -> BTreeSet<Key> {
        let pods = self.upstream_pods.values().filter(|pod| &*pod.key.namespace != SYSTEM_NAMESPACE);
        pods.filter_map(|pod| {
            Some(Key::new(pod.key.namespace.clone(), pod.spec.upstream.as_ref()?.service_account.clone()))
        })
        .collect()
    }

    /// A counter that rises each time a pod that looks like an autoscaler is seen running.
    pub fn upstream_pod_changes(&self) -> u64 {
        self.upstream_pod_changes
    }

    pub fn set_privileged_accounts(&mut self, accounts: BTreeSet<Key>) {
        self.privileged_accounts = Some(Arc::new(accounts));
    }

    /// Whether the rights of [`Self::upstream_accounts`] have been checked at least once.
    pub fn has_reviewed_accounts(&self) -> bool {
        self.privileged_accounts.is_some()
    }

    fn trusted_upstream_pods(&self) -> impl Iterator<Item = (&Component, &Key)> {
        self.upstream_pods.values().filter_map(|pod| {
            let program = pod.spec.upstream.as_ref()?;
            let account = Key::new(pod.key.namespace.clone(), program.service_account.clone());
            let is_trusted = &*pod.key.namespace == SYSTEM_NAMESPACE
                || self.privileged_accounts.as_ref().is_some_and(|accounts| accounts.contains(&account));
            is_trusted.then_some((&program.component, &pod.key))
        })
    }
}

fn is_recent(time: Option<Timestamp>, max_age: SignedDuration, now: Timestamp) -> bool {
    time.is_some_and(|time| (-CLOCK_SKEW..max_age).contains(&now.duration_since(time)))
}

impl StandBy {
    pub fn label(&self) -> &'static str {
        match self {
            Self::DryRun => "DryRun",
            Self::ClusterAutoscaler(_) => "ClusterAutoscalerActive",
        }
    }
}

impl fmt::Display for StandBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DryRun => f.write_str("dryRun is on"),
            Self::ClusterAutoscaler(object) => write!(f, "cluster-autoscaler is active ({object})"),
        }
    }
}

impl fmt::Display for UpstreamObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(Component::ClusterAutoscaler, pod) => write!(f, "it runs as pod {pod}"),
            Self::Pod(component, pod) => write!(f, "its {component} runs as pod {pod}"),
            Self::Lease(lease) => write!(f, "Lease {lease} is being renewed"),
            Self::Webhook(name) => write!(f, "its MutatingWebhookConfiguration {name} exists"),
            Self::StatusConfigMap(name) => write!(f, "it is writing the ConfigMap {name}"),
        }
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the upstream VPA is active ({}), so plimsoll writes no status or checkpoint and changes no pod; \
             delete upstream's Deployments and its webhook configuration to hand over",
            joined(&self.0, ", ")
        )
    }
}

const SYSTEM_NAMESPACE: &str = "kube-system";
const MAX_OBJECTS_LISTED: usize = 6;
/// This is long enough for three missed renewals.
const LEASE_MAX_AGE: SignedDuration = SignedDuration::from_secs(30);
/// cluster-autoscaler writes its status every 10 s, and less often when it is busy.
const STATUS_MAX_AGE: SignedDuration = SignedDuration::from_secs(60);
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::{
        Kind,
        fixture::{Draft, World, object, pod},
    };

    fn is_active(world: &World) -> bool {
        world.cluster.upstream(&world.settings, world.now).is_some()
    }

    fn running(name: &str, image: &str, arguments: &[&str]) -> Draft {
        let pod = pod(name).with("metadata.namespace", SYSTEM_NAMESPACE).running_on("a");
        pod.with("spec.containers.0.image", image).with("spec.containers.0.args", arguments)
    }

    #[test]
    fn upstream_is_recognised_by_its_image_or_default_name_unless_it_serves_other_vpas() {
        for (pod, expected) in [
            (running("p", "registry.k8s.io/autoscaling/vpa-updater:1.7.1", &[]), true),
            (running("p", "mirror:5000/vpa-recommender@sha256:00", &["--v", "4"]), true),
            (running("vpa-recommender-5d8f-x2", "release@sha256:00", &[]), true),
            (running("p", "vpa-recommender", &["--recommender-name", "frugal"]), false),
            (running("p", "vpa-updater", &[]).with("status.phase", "Failed"), false),
            (running("p", "vpa-updater", &[]).with("status.phase", "Pending"), false),
            (running("recommender", "shop/recommender", &[]), false),
            (running("p", "cluster-autoscaler:v1.34.0", &[]), false),
        ] {
            let mut world = World::default();
            assert_eq!(is_active(world.add(pod.clone())), expected, "{pod:?}");
            assert!(!is_active(world.configure("yieldToUpstream: false")));
        }
    }

    #[test]
    fn a_pod_outside_kube_system_counts_only_with_cluster_rights() {
        let mut world = World::default();
        let pod = running("p", "vpa-updater", &[]).with("metadata.namespace", "shop");
        assert!(!is_active(world.add(pod.with("spec.serviceAccountName", "updater"))));
        assert_eq!(world.cluster.upstream_accounts(), [Key::new("shop", "updater")].into());
        world.cluster.set_privileged_accounts(world.cluster.upstream_accounts());
        assert!(is_active(&world));
    }

    #[test]
    fn a_lease_counts_only_in_kube_system_and_while_it_is_being_renewed() {
        let mut world = World::default();
        let lease = object("coordination.k8s.io/v1", "Lease", Lease::ADMISSION_CONTROLLER);
        let lease = lease.with("spec.renewTime", world.now);
        assert!(!is_active(world.add(lease.clone())));
        let lease = lease.with("metadata.namespace", SYSTEM_NAMESPACE);
        assert!(is_active(world.add(lease.clone()).advance("29s")));
        assert!(!is_active(world.advance("1s")));
        assert!(!is_active(world.add(lease.with("spec.renewTime", "2099-01-01T00:00:00Z"))));
    }

    #[test]
    fn cluster_autoscaler_counts_unless_it_serves_another_cluster() {
        let is_seen = |pod: Draft| {
            let mut world = World::default();
            world.configure("nodes: {clusterApi: {enabled: true}}").add(pod);
            world.cluster.reason_not_to_change_nodes(&world.settings, world.now).is_some()
        };
        assert!(is_seen(running("p", "platform/acme-cluster-autoscaler:v1.33.0", &[])));
        assert!(!is_seen(running("p", "cluster-autoscaler", &["--kubeconfig=/workload/config"])));
        assert!(!is_seen(running("p", "cluster-autoscaler-operator", &[])));
        assert!(!is_seen(running("p", "cluster-autoscaler", &[]).with("metadata.namespace", "shop")));
    }

    #[test]
    fn the_status_config_map_counts_unless_plimsoll_wrote_it() {
        for (manager, expected) in [("cluster-autoscaler", true), ("plimsoll", false)] {
            let mut world = World::default();
            world.configure("nodes: {clusterApi: {enabled: true}}");
            let fields = json!([{"manager": manager, "time": world.now, "fieldsV1": {"f:data": {}}}]);
            let status = object("v1", "ConfigMap", AutoscalerStatus::NAME)
                .with("metadata.namespace", SYSTEM_NAMESPACE)
                .with("metadata.managedFields", fields);
            let kind = Kind::AutoscalerStatus;
            world.cluster.apply(kind, kind.decode(&status.0.to_string()).unwrap());
            assert_eq!(world.cluster.cluster_autoscaler(&world.settings, world.now).is_some(), expected);
            world.advance("1m");
            assert_eq!(world.cluster.cluster_autoscaler(&world.settings, world.now), None);
        }
    }
}
